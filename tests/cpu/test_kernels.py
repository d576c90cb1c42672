"""Every CPU kernel against float64, on every instruction set that this machine runs."""

import dataclasses
import itertools

import pytest
from cases import CONVOLUTIONS, check, layouts
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import convolutions, products

from kernelpick.kernels import registry
from kernelpick.kernels.constraints import DEFAULT
from kernelpick.kernels.cpu import _native
from kernelpick.kernels.dtypes import STORAGE
from kernelpick.kernels.kernel import ACTIVATIONS
from kernelpick.kernels.operations import OPERATIONS

HOST = registry.backend("cpu").device()
KERNELS = [kernel for kernel in registry.backend("cpu").kernels() if not kernel.missing()]
RUNS = [
    pytest.param(kernel, dataclasses.replace(HOST, isa=isa), id=f"{kernel.name}-{isa}")
    for kernel in KERNELS
    for isa in ([HOST.isa] if kernel.family == "vendor" else _native.instruction_sets())
]


def accepted_cases(kernel, device):
    cases = OPERATIONS[kernel.op].cases
    return [problem for problem in cases.values() if not kernel.declines(problem, device)]


def problems_for(kernel, device):
    """A specialist gets problems like the cases that it accepts, or it would decline nearly all."""
    cases = accepted_cases(kernel, device)
    if kernel.op == "matmul":
        return products(min(80, max(min(case.m, case.n, case.k) for case in cases)))
    if kernel.op != "conv2d":
        return st.sampled_from(cases)
    if 2 * len(cases) > len(CONVOLUTIONS):
        return convolutions()
    if kernel.family == "winograd":
        return convolutions(cases[0].weight[2:], cases[0].stride)
    return st.sampled_from(cases).flatmap(
        lambda case: convolutions(case.weight[2:], None, case.weight[1])
    )


@pytest.mark.parametrize(("kernel", "device"), RUNS)
def test_cases(kernel, device):
    problems = accepted_cases(kernel, device)
    assert problems
    for problem in problems:
        if kernel.op == "matmul":
            check(kernel, problem, device, bias=False)
            wide = dataclasses.replace(problem, dtype="float64")
            if not kernel.declines(wide, device):
                check(kernel, wide, device)
        else:
            for form in layouts(problem):
                check(kernel, form, device)


@pytest.mark.parametrize(("kernel", "device"), RUNS)
@settings(max_examples=25)
@given(data=st.data())
def test_random_problems(kernel, device, data):
    problem = data.draw(problems_for(kernel, device))
    residual = data.draw(st.booleans())
    if kernel.op == "conv2d" and not residual and min(problem.output[2:]) > 1:
        problem = dataclasses.replace(problem, max_pool=data.draw(st.booleans()))
    device = dataclasses.replace(device, threads=data.draw(st.sampled_from([1, 2, 2, 3, 4])))
    activation = data.draw(st.sampled_from([None, "relu", *ACTIVATIONS]))
    if not kernel.declines(problem, device):
        plan = check(kernel, problem, device, data.draw(st.booleans()), activation, residual)
        assert getattr(plan.runner, "workspace", 0) <= kernel.workspace(problem, device)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "sse2", "neon"])
def test_every_problem_has_a_kernel_of_ours(isa):
    device = dataclasses.replace(HOST, isa=isa)
    ours = [kernel for kernel in KERNELS if kernel.family not in ("vendor", "direct")]
    every = [case for operation in OPERATIONS.values() for case in operation.cases.values()]
    for case, dtype in itertools.product(every, STORAGE):
        problem = dataclasses.replace(case, dtype=dtype)
        assert any(not DEFAULT.exclusion(kernel, problem, device) for kernel in ours), problem
