"""Plans of every operation give the float64 reference's results."""

import dataclasses
import random
from ctypes import byref, c_size_t

import numpy as np
import pytest
from c_interface import abi, calls
from c_interface.calls import Failure, Plan, lib
from cases import assert_right, layouts, random_array, random_operands

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.operations import OPERATIONS

HERE = calls.context(threads=2, bundle=b"")
RNG = np.random.default_rng(0)
CONV = kp.Conv2d((2, 8, 12, 12), (16, 8, 3, 3), padding=1)


def planned(problem, arrays, activation=None, **options):
    """A plan that holds the constant ones of `arrays`, and its inputs."""
    given = [each for each in problem.operands if each.name in arrays and each.name != "bias"]
    weight = next((arrays[each.name] for each in given if each.constant), None)
    plan = Plan(HERE, problem, weight, arrays.get("bias"), activation, **options)
    return plan, [arrays[each.name] for each in given if not each.constant]


def check(problem, arrays, activation=None, **options):
    plan, inputs = planned(problem, arrays, activation, **options)
    assert_right(plan(*inputs), registry.kernel(plan.kernel), problem, arrays, activation)
    return plan


def test_every_built_in_operation_has_a_struct():
    native = {kernel.op for kernel in registry.backend("cpu").kernels() if kernel.native}
    assert native == set(abi.OPERATIONS)


@pytest.mark.parametrize("op", abi.OPERATIONS)
def test_cases(op):
    rng, ran = random.Random(op), 0
    for case in OPERATIONS[op].cases.values():
        if case.flops > 2e7:
            continue
        problem = dataclasses.replace(rng.choice(layouts(case)), dtype=rng.choice(abi.DTYPES))
        if op == "mobile_block":
            problem = case
        options = [name for name in ("bias", "residual") if rng.random() < 0.6]
        if getattr(problem, "max_pool", False):
            options = ["bias"]
        activation = None if op == "attention" else rng.choice(abi.ACTIVATIONS)
        arrays = random_operands(RNG, problem, options)
        check(problem, arrays, activation, strided=rng.random() < 0.5)
        handle, axes = calls.problem_of(problem), c_size_t()
        shape = lib.kp_problem_output_shape(handle, byref(axes))
        assert tuple(shape[: axes.value]) == problem.output
        assert lib.kp_problem_output_bytes(handle) == problem.result.nbytes
        ran += 1
    assert ran >= 3


@pytest.mark.parametrize("dtype", abi.DTYPES)
@pytest.mark.parametrize(
    "problem",
    [
        kp.Conv2d((0, 3, 8, 8), (4, 3, 3, 3)),
        kp.Conv3d((0, 3, 4, 4, 4), (4, 3, 3, 3, 3)),
        kp.ConvTranspose2d((0, 3, 8, 8), (3, 4, 2, 2)),
        kp.Matmul(0, 4, 5, constant_b=True),
        kp.Matmul(3, 0, 5, constant_b=True),
        kp.Matmul(3, 4, 5, batch=0),
        kp.Matmul(7, 19, 0, batch=2, trans_a=True, trans_b=True),
        kp.Matmul(1, 4, 0, constant_b=True),
        kp.Attention((1, 2, 3, 4), (1, 2, 0, 4), mask=True),
        kp.Attention((1, 2, 0, 4), (1, 2, 5, 4)),
    ],
    ids=str,
)
def test_empty_problems(problem, dtype):
    problem = dataclasses.replace(problem, dtype=dtype)
    activation = None if problem.op == "attention" else "relu"
    check(problem, random_operands(RNG, problem, ["bias"]), activation)


def test_every_kernel_of_a_ranking_plans_by_name_in_the_scratch_that_it_asks_for():
    arrays = random_operands(RNG, CONV, ["bias"])
    names = [choice.kernel.decode() for choice in calls.rank(HERE, CONV, max_error=2e-3)]
    assert any(name.endswith(".int16") for name in names)
    for offset, name in enumerate(names, 1):
        plan, inputs = planned(CONV, arrays, kernel=name, max_error=2e-3)
        memory = np.full(offset + plan.scratch_bytes + 64, 0xFF, np.uint8)
        result = plan(*inputs, scratch=memory[offset:-64])
        assert plan.kernel == name
        assert (memory[:offset] == 0xFF).all() and (memory[-64:] == 0xFF).all()
        assert_right(result, registry.kernel(name), CONV, arrays)


def test_a_workspace_limit_bounds_the_scratch():
    arrays = random_operands(RNG, CONV)
    free = check(CONV, arrays)
    limit = free.scratch_bytes - 64
    assert check(CONV, arrays, max_workspace=limit).scratch_bytes <= limit + 63


def test_a_weight_may_have_any_strides():
    arrays = random_operands(RNG, CONV)
    arrays["weight"] = random_array(RNG, (3, 3, 8, 32), "float32").transpose(3, 2, 0, 1)[::2]
    check(CONV, arrays)


@pytest.mark.parametrize("constant_b", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_matrices_may_have_gaps_and_be_shared(constant_b, transposed):
    problem = kp.Matmul(9, 20, 13, 3, transposed, transposed, constant_b=constant_b)
    a, b = (random_array(RNG, (count, 30, 30), "float32") for count in (6, 1))
    if transposed:
        a, b = a.swapaxes(1, 2), b.swapaxes(1, 2)
    check(problem, {"a": a[::2, :9, :13], "b": np.broadcast_to(b[:, :13, :20], (3, 13, 20))})


@pytest.mark.parametrize("matrices", [1, 3])
def test_a_constant_b_may_have_the_other_order(matrices):
    problem = kp.Matmul(9, 20, 13, 3, constant_b=True)
    b = np.broadcast_to(random_array(RNG, (matrices, 20, 13), "float32"), (3, 20, 13))
    check(problem, random_operands(RNG, problem) | {"b": b.swapaxes(1, 2)})


def test_attention_reads_a_fused_projection_and_a_mask_for_each_batch():
    problem = kp.Attention((2, 3, 10, 8), (2, 3, 10, 8), mask=True)
    q, k, v = random_array(RNG, (2, 10, 3, 3, 8), "float32").transpose(2, 0, 3, 1, 4)
    mask = np.broadcast_to(random_array(RNG, (2, 1, 1, 10), "float32"), problem.scores)
    check(problem, {"q": q, "k": k, "v": v, "mask": mask})


def test_a_plan_needs_neither_its_context_nor_its_weight():
    arrays, where = random_operands(RNG, CONV, ["bias"]), calls.context(threads=2)
    weight, bias = arrays["weight"].copy(), arrays["bias"].copy()
    plan = Plan(where, CONV, weight, bias)
    where.destroy()
    weight[...] = bias[...] = np.nan
    assert_right(plan(arrays["x"]), registry.kernel(plan.kernel), CONV, arrays)


def test_a_named_kernel_keeps_to_the_limits():
    arrays = random_operands(RNG, CONV)
    names = (choice.kernel.decode() for choice in calls.rank(HERE, CONV, max_error=2e-3))
    with pytest.raises(Failure, match=r"NO_KERNEL: .* exceeds max_error=2e-05"):
        planned(CONV, arrays, kernel=next(name for name in names if name.endswith(".int16")))
