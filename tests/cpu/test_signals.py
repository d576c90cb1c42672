"""The kernels for 1-D and planar layers, at lengths that the shared cases do not reach."""

import dataclasses
import itertools

import numpy as np
import pytest
from cases import check

import kernelpick as kp
from kernelpick import _native
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR
from kernelpick.kernels.operations import OPERATIONS

HOST = registry.backend("cpu").device()
SEGMENTED = [name for name in registry.kernels("cpu", "conv2d") if ".segments." in name]
each_isa = pytest.mark.parametrize("isa", _native.HOST_INSTRUCTION_SETS)


def signal(n, c, length, k, taps, dilation=1, padding="same", groups=1):
    shapes = (n, c, 1, length), (k, c // groups, 1, taps)
    padding = padding if isinstance(padding, str) else (0, padding)
    return kp.Conv2d(*shapes, 1, padding, (1, dilation), groups, layout="nhwc")


@each_isa
@pytest.mark.parametrize("name", SEGMENTED)
def test_filters_of_any_length_and_dilation(name, isa):
    kernel, device = registry.kernel(name), dataclasses.replace(HOST, isa=isa, threads=2)
    problems = [
        *(signal(2, 20, 333, 35, *each) for each in itertools.product((3, 7, 11), (1, 3, 5))),
        *(signal(1, 5, 50, 3, taps, 2, (2 * taps - 2, 0)) for taps in (4, 5, 6, 8, 9, 12, 13, 31)),
        *(signal(2, 9, 77, 18, 2, dilation) for dilation in (1, 2, 3, 16)),
        signal(3, 17, 4, 70, 7, 9),
        signal(1, 3, 700, 4, 3, 512),
        signal(1, 270, 40, 80, 7, padding="valid"),
        signal(2, 38, 90, 46, 7, 3, groups=2),
    ]
    accepted = [problem for problem in problems if not ANY_ERROR.exclusion(kernel, problem, device)]
    assert len(accepted) >= 4
    for problem, activation in zip(accepted, itertools.cycle(["relu", None, "silu"])):
        check(kernel, problem, device, activation=activation, residual=activation != "relu")


@pytest.mark.parametrize("name", [name for name in SEGMENTED if ".tiles" in name])
@pytest.mark.parametrize("channels", [1, 32, 512])
@pytest.mark.parametrize("spread", [0, 0.1])
def test_the_error_bound_covers_nearly_equal_terms(name, channels, spread):
    kernel, rng = registry.kernel(name), np.random.default_rng(0)
    problems = (signal(1, channels, 120, 16, taps) for taps in (11, 7, 3))
    problem = next(each for each in problems if not ANY_ERROR.exclusion(kernel, each, HOST))
    x, weight = (
        np.float32(0.1 + 0.1 * spread * rng.standard_normal(shape))
        for shape in (problem.input, problem.weight)
    )
    expected = OPERATIONS["conv2d"].reference(problem, {"x": x, "weight": weight})
    y = kp.plan(problem, weight, kernel=name, max_error=1)(x)
    assert np.linalg.norm(y - expected) <= kernel.error(problem) * np.linalg.norm(expected)


@each_isa
@pytest.mark.parametrize(
    "problem",
    [
        kp.Conv2d((2, 3, 1, 5000), (3, 1, 1, 4), padding=(0, (3, 0)), groups=3),
        kp.Conv2d((1, 2, 40, 611), (4, 1, 3, 5), (3, 2), (1, 2), groups=2),
        kp.Conv2d((1, 2, 9, 1700), (2, 1, 2, 12), (1, 5), (0, 7), (2, 3), groups=2),
        kp.Conv2d((1, 2, 3, 2), (2, 1, 1, 1), 2, (30, 300), groups=2),
    ],
    ids=OPERATIONS["conv2d"].label,
)
def test_planes_of_many_patches(problem, isa):
    device = dataclasses.replace(HOST, isa=isa, threads=3)
    check(registry.kernel("cpu.depthwise.planar"), problem, device, True, "gelu", True)
