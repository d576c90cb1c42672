"""oneDNN's bfloat16 as a candidate for float32 problems, on any machine."""

import dataclasses

import numpy as np
import pytest
from cases import assert_close, layouts, planned, random_operands

from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR, DEFAULT, Constraints
from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import OPERATIONS, Conv2d, Matmul
from kernelpick.kernels.operations.operation import widened

torch = pytest.importorskip("torch")

PLAIN = Device("plain", "cpu", "Plain", "avx512", 2)
DOTS = dataclasses.replace(PLAIN, capabilities=("avx512_bf16",))
AMX = dataclasses.replace(PLAIN, capabilities=("avx512_bf16", "amx_bf16"))
DEEP = {
    "cpu.vendor.onednn.bfloat16": Conv2d((1, 512, 14, 14), (64, 512, 3, 3), layout="nhwc"),
    "cpu.vendor.torch.bfloat16": Matmul(96, 128, 4608, trans_b=True, constant_b=True),
}
each_kernel = pytest.mark.parametrize("kernel", [registry.kernel(name) for name in DEEP], ids=repr)


@pytest.fixture(autouse=True)
def packed_convolution(monkeypatch):
    """Where oneDNN refuses bfloat16, float32's packed convolution stands in for its own."""
    onednn = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    if onednn._is_mkldnn_bf16_supported():
        return
    pack, convolve = onednn._reorder_convolution_weight, onednn._convolution_pointwise.default

    def widened_pack(weight, *geometry):
        assert weight.dtype == torch.bfloat16
        return pack(weight.float(), *geometry)

    def widened_convolve(x, packed, bias, *rest):
        assert x.dtype == torch.bfloat16
        return convolve(x.float(), packed, None if bias is None else bias.float(), *rest).bfloat16()

    monkeypatch.setattr(onednn, "_reorder_convolution_weight", widened_pack)
    monkeypatch.setattr(onednn._convolution_pointwise, "default", widened_convolve)


def computed(kernel, problem, arrays, activation=None):
    plan, given = planned(kernel, problem, DOTS, arrays, activation)
    return plan(**given), OPERATIONS[problem.op].reference(problem, widened(arrays), activation)


@each_kernel
def test_results(kernel):
    operation, rng = OPERATIONS[kernel.op], np.random.default_rng(0)
    forms = [form for case in operation.cases.values() for form in layouts(case)]
    problems = [problem for problem in forms if not ANY_ERROR.exclusion(kernel, problem, DOTS)]
    assert len(problems) > 10
    for number, problem in enumerate(problems):
        pools = getattr(problem, "max_pool", False)
        options = ("bias",) if pools or number % 3 else ("residual",)
        activation = (None, "relu", "gelu", "silu")[number % 4]
        got, wanted = computed(kernel, problem, random_operands(rng, problem, options), activation)
        assert got.dtype == np.float32
        assert_close(got, wanted, kernel.error(problem) / 2, operation.typical_size(problem))


@each_kernel
def test_the_bound_covers_equal_terms_that_round_badly(kernel):
    problem, errors = DEEP[kernel.name], []
    for value in (1, 1 + 2**-8 - 1e-6, 1 + 2**-8 + 1e-6, 1 + 3 * 2**-8 + 1e-6, 1.3):
        needed = (each for each in problem.operands if not each.optional)
        arrays = {each.name: np.full(each.shape, value, np.float32) for each in needed}
        got, wanted = computed(kernel, problem, arrays)
        errors.append(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
    assert kernel.error(problem) / 2 < max(errors) <= kernel.error(problem)


@each_kernel
def test_it_needs_the_instructions_and_the_budget(kernel):
    problem, wide = DEEP[kernel.name], Constraints(max_error=2e-2)
    assert "avx512_bf16" in wide.exclusion(kernel, problem, PLAIN)
    assert not any(wide.exclusion(kernel, problem, device) for device in (DOTS, AMX))
    for limits in (DEFAULT, Constraints(max_error=2e-3)):
        assert "exceeds max_error" in limits.exclusion(kernel, problem, AMX)


@each_kernel
def test_estimates_follow_the_instructions(kernel):
    problem, counterpart = DEEP[kernel.name], registry.kernel(kernel.counterpart)
    half = dataclasses.replace(problem, dtype="bfloat16")
    for estimated, of in ((kernel, problem), (counterpart, half)):
        plain, dots, amx = (estimated.estimate_ms(of, device) for device in (PLAIN, DOTS, AMX))
        assert plain > 1.5 * dots > 1.5**2 * amx
    assert counterpart.estimate_ms(problem, AMX) == counterpart.estimate_ms(problem, PLAIN)
