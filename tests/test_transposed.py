"""Transposed convolution through the public names. tests/cpu holds each kernel to float64."""

import dataclasses
import weakref

import numpy as np
import pytest
from cases import assert_right, check, layouts, random_operands

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR
from kernelpick.kernels.operations import OPERATIONS, make_plan, problem_from_dict
from kernelpick.kernels.operations.operation import widened
from kernelpick.kernels.strides import layout_of

HOST = registry.backend("cpu").device()
OPERATION = OPERATIONS["conv_transpose2d"]
LAYER = kp.ConvTranspose2d((2, 12, 7, 8), (12, 10, 3, 3), 2, 1, 1, layout="nhwc")


def operands(problem):
    return random_operands(np.random.default_rng(0), problem, ["bias"])


def kernels_for(problem, **limits):
    return [registry.kernel(name) for name in kp.candidates(problem, max_error=1, **limits)]


@pytest.mark.parametrize("name", OPERATION.cases)
def test_the_reference_and_the_function_are_pytorchs(name):
    torch = pytest.importorskip("torch")
    p = dataclasses.replace(OPERATION.cases[name], dtype="float64")
    arrays = operands(p)
    tensors = [torch.from_numpy(array) for array in arrays.values()]
    whole = torch.conv_transpose2d(*tensors, p.stride, 0, p.output_padding, p.groups, p.dilation)
    (top, bottom), (left, right) = p.padding
    expected = torch.nn.functional.pad(whole, (-left, -right, -top, -bottom))
    np.testing.assert_allclose(OPERATION.reference(p, arrays), expected, atol=1e-12)
    geometry = p.stride, p.padding, p.output_padding, p.groups, p.dilation
    torch.testing.assert_close(kp.conv_transpose2d(*tensors, *geometry), expected)


def test_spellings_give_one_problem():
    spelled = kp.ConvTranspose2d(
        [2, 12, 7, 8], [12, 10, 3, 3], (2, 2), ((1, 1), 1), [1, 1], 1, 1, np.float32, "NHWC"
    )
    assert spelled == LAYER == problem_from_dict(LAYER.to_dict())
    assert (LAYER.output, LAYER.depth, LAYER.flops) == ((2, 10, 14, 16), 48, 241_920)
    words = "conv_transpose2d 2x12x7x8 * 12x10x3x3 stride 2 pad 1 output_padding 1 nhwc"
    assert OPERATION.label(LAYER) == words


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"input": (12, 7, 8)}, r"input must be 4 integers, \(N, C, H, W\)"),
        ({"weight": (10, 12, 3, 3)}, "its first size must be the 12 input channels"),
        ({"groups": 5}, "groups must divide 12 input channels"),
        ({"output_padding": (0, 2)}, "must be smaller than either stride or dilation"),
        ({"padding": "same"}, r"padding must be an int, \(h, w\) or"),
        ({"padding": -1}, "padding must be an integer from 0"),
        ({"padding": (8, 0)}, "must leave some of its 16 rows"),
        ({"stride": (2, 2**30)}, r"must have under 2\*\*31 on a side"),
        ({"stride": 2**24}, r"would exceed 2\*\*48 elements"),
    ],
)
def test_a_bad_field_is_named(fields, rule):
    with pytest.raises(kp.ProblemError, match=f"plan conv_transpose2d with .*{rule}") as caught:
        dataclasses.replace(LAYER, **fields)
    assert [caught.value.field] == list(fields)


@pytest.mark.parametrize("problem", layouts(LAYER), ids=lambda problem: problem.layout)
def test_the_function_keeps_the_layout(problem):
    arrays = operands(problem)
    y = kp.conv_transpose2d(**arrays, stride=2, padding=1, output_padding=1, activation="relu")
    np.testing.assert_allclose(y, OPERATION.reference(problem, widened(arrays), "relu"), atol=1e-3)
    assert layout_of(y) == problem.layout


@pytest.mark.parametrize(
    "problem",
    [
        kp.ConvTranspose2d((0, 3, 3, 3), (3, 2, 4, 4), 2),
        kp.ConvTranspose2d((1, 3, 1, 1), (3, 2, 4, 4), 2, ((3, 0), (0, 3))),
        kp.ConvTranspose2d((1, 3, 2, 3), (3, 2, 2, 2), 1, 0, 40, dilation=41),
        kp.ConvTranspose2d((1, 3, 3, 2), (3, 1, 2, 2), 50, 0, 49, 3),
        # Another type is converted some images at a time, and the last of them are fewer.
        kp.ConvTranspose2d((5, 1, 8, 1100), (1, 4, 4, 4), 2, 1, dtype="float16"),
    ],
    ids=OPERATION.label,
)
def test_awkward_geometry_on_every_kernel(problem):
    for kernel in kernels_for(problem):
        check(kernel, problem, HOST, activation="silu", residual=True)


@pytest.mark.parametrize("value", [np.nan, 1e10])
def test_a_value_stays_in_its_image_and_on_an_exact_kernel_under_its_taps(value):
    x, weight = np.zeros(LAYER.input, np.float32), operands(LAYER)["weight"]
    x[1, 3, 0, 4] = value
    reached = np.zeros(LAYER.output, bool)
    reached[1, :, :2, 7:10] = True
    for kernel in kernels_for(LAYER):
        y = kp.plan(LAYER, weight, kernel=kernel.name, max_error=1)(x)
        assert not y[0].any(), kernel.name
        if kernel.exact:
            np.testing.assert_array_equal(y != 0, reached, kernel.name)


@pytest.mark.parametrize(("taps", "stride"), [((4, 4), 2), ((3, 3), 1), ((1, 4), (1, 2))])
def test_equal_terms_keep_to_every_bound(taps, stride):
    problem = kp.ConvTranspose2d((1, 1100, 6, 6), (1100, 2, *taps), stride, (taps[0] - 1, 2))
    x = np.full(problem.input, 0.1, np.float32)
    weight = np.full(problem.weight, 0.7, np.float32)
    exact = float(x.flat[0]) * float(weight.flat[0]) * problem.depth
    for kernel in kernels_for(problem):
        wrong = kp.plan(problem, weight, kernel=kernel.name, max_error=1)(x) / np.float64(exact) - 1
        assert np.sqrt(np.mean(wrong**2)) <= kernel.error(problem), kernel.name


def test_plans_share_the_prepared_weights_unless_the_phases_differ():
    larger = dataclasses.replace(LAYER, input=(1, 12, 9, 30), padding=0, layout="nchw")
    dilated = dataclasses.replace(LAYER, dilation=2)
    weight, shared = operands(LAYER)["weight"], weakref.WeakValueDictionary()
    for kernel in kernels_for(LAYER):
        if kernel.family in ("winograd", "implicit_gemm"):
            taken = [
                p for p in (LAYER, larger, dilated) if not ANY_ERROR.exclusion(kernel, p, HOST)
            ]
            plans = [make_plan(kernel, p, HOST, weight, None, None, shared) for p in taken]
            assert plans[0].runner.spans == plans[1].runner.spans != []
            for problem, plan in zip(taken, plans, strict=True):
                x = operands(problem)["x"]
                assert_right(plan(x), kernel, problem, {"x": x, "weight": weight})


def test_a_huge_image_needs_little_workspace():
    huge = kp.ConvTranspose2d((1, 64, 8192, 8192), (64, 64, 4, 4), 2, 1, layout="nhwc")
    assert registry.kernel(kp.select(huge).kernel).workspace(huge, HOST) < HOST.threads * 2**24
    assert kp.select(huge, max_workspace=0).kernel == "cpu.direct.transposed"
