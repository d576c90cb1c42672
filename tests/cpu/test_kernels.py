"""Every CPU kernel against float64, on every instruction set that this machine runs."""

import dataclasses
import itertools

import pytest
from cases import CONVOLUTIONS, PRODUCTS, check
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import convolutions, products

from kernelpick.kernels import registry
from kernelpick.kernels.constraints import DEFAULT
from kernelpick.kernels.cpu import _native
from kernelpick.kernels.dtypes import STORAGE
from kernelpick.kernels.kernel import ACTIVATIONS
from kernelpick.kernels.problems import LAYOUTS

HOST = registry.backend("cpu").device()
KERNELS = [kernel for kernel in registry.backend("cpu").kernels() if not kernel.missing()]
RUNS = [
    pytest.param(kernel, dataclasses.replace(HOST, isa=isa), id=f"{kernel.name}-{isa}")
    for kernel in KERNELS
    for isa in ([HOST.isa] if kernel.family == "vendor" else _native.instruction_sets())
]


def accepted_cases(kernel, device):
    cases = CONVOLUTIONS if kernel.op == "conv2d" else PRODUCTS
    return [problem for problem in cases.values() if not kernel.declines(problem, device)]


@pytest.mark.parametrize(("kernel", "device"), RUNS)
def test_cases(kernel, device):
    problems = accepted_cases(kernel, device)
    assert problems
    for problem in problems:
        if kernel.op == "matmul":
            check(kernel, problem, device, bias=False)
            check(kernel, dataclasses.replace(problem, dtype="float64"), device)
        else:
            for layout in LAYOUTS:
                check(kernel, dataclasses.replace(problem, layout=layout), device)


@pytest.mark.parametrize(("kernel", "device"), RUNS)
@settings(max_examples=25)
@given(data=st.data())
def test_random_problems(kernel, device, data):
    if kernel.family == "winograd":
        model = accepted_cases(kernel, device)[0]
        problem = data.draw(convolutions(model.weight[2:], model.stride))
    else:
        problem = data.draw(convolutions() if kernel.op == "conv2d" else products())
    residual = data.draw(st.booleans())
    if kernel.op == "conv2d" and not residual and min(problem.output[2:]) > 1:
        problem = dataclasses.replace(problem, max_pool=data.draw(st.booleans()))
    device = dataclasses.replace(device, threads=data.draw(st.sampled_from([1, 2, 2, 3, 4])))
    activation = data.draw(st.sampled_from([None, "relu", *ACTIVATIONS]))
    if not kernel.declines(problem, device):
        check(kernel, problem, device, data.draw(st.booleans()), activation, residual)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "sse2", "neon"])
def test_every_problem_has_a_kernel_of_ours(isa):
    device = dataclasses.replace(HOST, isa=isa)
    ours = [kernel for kernel in KERNELS if kernel.family not in ("vendor", "direct")]
    for case, dtype in itertools.product([*CONVOLUTIONS.values(), *PRODUCTS.values()], STORAGE):
        problem = dataclasses.replace(case, dtype=dtype)
        assert any(not DEFAULT.exclusion(kernel, problem, device) for kernel in ours), problem
