"""Every CPU kernel against float64, on every instruction set that this machine runs."""

import dataclasses
import itertools
import json
from pathlib import Path

import pytest
from cases import CONVOLUTIONS, check, in_dtype_of, layouts
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from strategies import convolutions, products, transposed_convolutions, volumes

from kernelpick import _native
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR, DEFAULT
from kernelpick.kernels.devices import Device
from kernelpick.kernels.dtypes import STORAGE
from kernelpick.kernels.kernel import ACTIVATIONS
from kernelpick.kernels.operations import OPERATIONS, Conv2d, Matmul

HOST = registry.backend("cpu").device()
KERNELS = [kernel for kernel in registry.backend("cpu").kernels() if not kernel.missing()]


def accepted_cases(kernel, device):
    cases = (in_dtype_of(kernel, case) for case in OPERATIONS[kernel.op].cases.values())
    return [case for case in cases if not ANY_ERROR.exclusion(kernel, case, device)]


def devices_for(kernel):
    """Each path through the kernel that this machine has. test_builds.py emulates the others."""
    if kernel.family == "vendor":
        devices = [HOST]
    else:
        choices = {HOST.capabilities, ()} if kernel.counterpart else {HOST.capabilities}
        devices = [
            dataclasses.replace(HOST, isa=isa, capabilities=capabilities)
            for isa in _native.HOST_INSTRUCTION_SETS
            for capabilities in sorted(choices)
        ]
    return [d for d in devices if not kernel.counterpart or accepted_cases(kernel, d)]


RUNS = [
    pytest.param(kernel, device, id="-".join([kernel.name, device.isa, *device.capabilities]))
    for kernel in KERNELS
    for device in devices_for(kernel)
]


def problems_for(kernel, device):
    """A specialist gets problems like the cases that it accepts, or it would decline nearly all."""
    cases = accepted_cases(kernel, device)
    if kernel.op == "matmul":
        return products(min(80, max(min(case.m, case.n, case.k) for case in cases)))
    if kernel.op == "conv3d":
        return st.sampled_from(cases).flatmap(volumes)
    if kernel.op == "conv_transpose2d":
        return st.sampled_from(cases).flatmap(transposed_convolutions)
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
            if not ANY_ERROR.exclusion(kernel, wide, device):
                check(kernel, wide, device)
        else:
            for form in layouts(problem):
                check(kernel, form, device)


@pytest.mark.parametrize(("kernel", "device"), RUNS)
def test_random_problems(kernel, device):
    checked = set()

    # The 3-D and transposed kernels run on 2-D ones, which have had their own 25.
    examples = 12 if kernel.op in ("conv3d", "conv_transpose2d") else 25

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def draw_and_check(data):
        problem = in_dtype_of(kernel, data.draw(problems_for(kernel, device)))
        residual = data.draw(st.booleans())
        if kernel.op == "conv2d" and not residual and min(problem.output[2:]) > 1:
            problem = dataclasses.replace(problem, max_pool=data.draw(st.booleans()))
        threaded = dataclasses.replace(device, threads=data.draw(st.sampled_from([1, 2, 2, 3, 4])))
        assume(not ANY_ERROR.exclusion(kernel, problem, threaded))
        activation = data.draw(st.sampled_from([None, "relu", *ACTIVATIONS]))
        plan = check(kernel, problem, threaded, data.draw(st.booleans()), activation, residual)
        assert getattr(plan.runner, "workspace", 0) <= kernel.workspace(problem, threaded)
        checked.add(problem)

    draw_and_check()
    assert len(checked) >= 5, "the strategy draws too few problems that the kernel accepts"


@pytest.mark.parametrize("isa", ["avx512", "avx2", "sse2", "neon"])
def test_every_problem_has_a_kernel_of_ours(isa):
    device = dataclasses.replace(HOST, isa=isa)
    last_resorts = ("cpu.direct", "cpu.gemm.wide_sums")
    ours = [k for k in KERNELS if k.family != "vendor" and k.name not in last_resorts]
    every = [case for operation in OPERATIONS.values() for case in operation.cases.values()]
    for case, dtype in itertools.product(every, STORAGE):
        # In another type, a block's layers run one by one.
        problem = case if case.op == "mobile_block" else dataclasses.replace(case, dtype=dtype)
        assert any(not DEFAULT.exclusion(kernel, problem, device) for kernel in ours), problem


def test_a_kernel_takes_only_the_dtypes_that_it_names():
    kernel, problem = registry.kernel("cpu.depthwise.runs"), CONVOLUTIONS["depthwise 3x3"]
    wide = dataclasses.replace(problem, dtype="float64")
    assert ANY_ERROR.exclusion(kernel, wide, HOST) == "it does not take float64"
    with pytest.raises(ValueError, match="does not take float64"):
        check(kernel, wide, HOST)


def test_capabilities_leave_a_devices_name_alone_and_are_never_assumed():
    assert set(HOST.capabilities) == set(_native.HOST_CAPABILITIES)
    flags = Path("/proc/cpuinfo").read_text().split()
    for name in ("avx_vnni", "avx512_vnni", "avx512_bf16"):
        assert (name in HOST.capabilities) == (name in flags)
        assert name not in HOST.name
        claimed = dataclasses.replace(HOST, capabilities=(name,))
        assert Device.from_dict(json.loads(json.dumps(claimed.to_dict()))) == claimed
        if name not in flags:
            with pytest.raises(ValueError, match="lacks the instructions"):
                check(registry.kernel("cpu.direct"), CONVOLUTIONS["uneven padding"], claimed)


def test_no_error_bound_is_below_the_least_that_a_select_assumes():
    one_term = [Matmul(64, 64, 1), Conv2d((1, 1, 9, 9), (16, 1, 1, 1), layout="nhwc")]
    ratios = [
        kernel.error(problem) / kernel.least_error
        for kernel in KERNELS
        for problem in (*one_term, *OPERATIONS[kernel.op].cases.values())
        if kernel.counterpart
        and kernel.least_error
        and problem.flops
        and not ANY_ERROR.exclusion(kernel, problem, HOST)
        # Where no input reaches any output, nothing is rounded.
        if kernel.error(problem) != registry.kernel(kernel.counterpart).error(problem)
    ]
    assert min(ratios) >= 1
