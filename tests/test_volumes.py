"""3-D convolution: its meaning, its functions, and inputs that broke other libraries.

tests/cpu/test_kernels.py holds each kernel to the operation's cases and to random problems.
"""

import dataclasses
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import assert_right, check, layouts, random_operands

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR
from kernelpick.kernels.operations import OPERATIONS, make_plan
from kernelpick.kernels.operations.operation import widened
from kernelpick.kernels.strides import layout_of

HOST = registry.backend("cpu").device()
OPERATION = OPERATIONS["conv3d"]
LAYER = kp.Conv3d((2, 16, 6, 7, 8), (16, 16, 3, 3, 3), padding=1, layout="ndhwc")


def operands(problem):
    return random_operands(np.random.default_rng(0), problem, ["bias"])


def kernels_for(problem, **limits):
    return [registry.kernel(name) for name in kp.candidates(problem, **({"max_error": 1} | limits))]


@pytest.mark.parametrize("name", OPERATION.cases)
def test_the_reference_is_pytorchs(name):
    torch = pytest.importorskip("torch")
    problem = OPERATION.cases[name]
    arrays = widened(operands(problem))
    x, weight, bias = map(torch.from_numpy, arrays.values())
    x = torch.nn.functional.pad(x, [side for sides in problem.padding[::-1] for side in sides])
    expected = torch.conv3d(x, weight, bias, problem.stride, 0, problem.dilation, problem.groups)
    np.testing.assert_allclose(OPERATION.reference(problem, arrays), expected, atol=1e-11)


def test_spellings_are_equal():
    shapes = (1, 2, 5, 6, 7), (4, 2, 3, 1, 2)
    same = kp.Conv3d(*shapes, padding="same", stride=[1, 1, 1], layout="NCDHW")
    assert same == kp.Conv3d(*shapes, 1, (1, 0, (0, 1)), np.int8(1), dtype=np.float32)
    assert (same.padding, same.output) == (((1, 1), (0, 0), (0, 1)), (1, 4, 5, 6, 7))
    assert kp.Conv3d(*shapes, padding="valid").output == (1, 4, 3, 6, 6)


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"input": (2, 16, 7, 8)}, r"input must be 5 integers, \(N, C, D, H, W\)"),
        ({"stride": (2, 2)}, r"stride must be 3 integers, \(d, h, w\)"),
        ({"dilation": 0}, "dilation must be an integer from 1"),
        ({"padding": (1, 1)}, r"padding must be an int, \(d, h, w\), \(\(front, back\)"),
        ({"padding": ((0, -1), 1, 1)}, r"in \(front, back\), -1 must be"),
        ({"groups": 3}, "groups must divide 16 input channels"),
        ({"weight": (16, 16, 9, 3, 3)}, r"\(9x3x3\) must fit in the padded input \(8x9x10\)"),
        ({"input": (1, 16, 2**20, 2**20, 2**20)}, r"would exceed 2\*\*48 elements"),
        ({"layout": "nhwc"}, "layout must be one of ncdhw, ndhwc"),
    ],
)
def test_a_bad_field_is_named(fields, rule):
    with pytest.raises(kp.ProblemError, match=f"cannot plan conv3d with .*{rule}") as caught:
        dataclasses.replace(LAYER, **fields)
    assert [caught.value.field] == list(fields)


@pytest.mark.parametrize("problem", layouts(LAYER), ids=lambda problem: problem.layout)
def test_the_function_keeps_the_layout_and_sees_new_weights(problem):
    arrays = operands(problem)
    for _ in range(2):
        y = kp.conv3d(**arrays, padding="same", activation="relu")
        expected = OPERATION.reference(problem, widened(arrays), "relu")
        np.testing.assert_allclose(y, expected, atol=1e-3)
        assert layout_of(y) == problem.layout
        arrays["weight"][...] = arrays["weight"][::-1] * 2


def test_the_function_takes_tensors():
    torch = pytest.importorskip("torch")
    x, weight = torch.randn(1, 4, 5, 6, 7), torch.randn(6, 2, 2, 3, 1)
    geometry = (2, 1, 1), (1, 0, 2), (1, 2, 1), 2
    y = kp.conv3d(x, weight, None, *geometry)
    torch.testing.assert_close(y, torch.conv3d(x, weight, None, *geometry), atol=1e-4, rtol=0)
    with pytest.raises(kp.ProblemError, match="input must be 5 integers"):
        kp.conv3d(x[0], weight)


@pytest.mark.parametrize(
    "problem",
    [
        kp.Conv3d((4, 3, 4, 5, 5), (5, 3, 1, 1, 1), padding=1),
        kp.Conv3d((1, 1, 6, 6, 6), (1, 1, 3, 3, 3), 2, ((0, 1),) * 3),
        kp.Conv3d((1, 3, 9, 14, 15), (8, 3, 3, 3, 5), 1, "same", (4, 2, 3)),
        kp.Conv3d((1, 4, 5, 5, 5), (4, 1, 3, 3, 3), 1, 2, 2, 4),
        kp.Conv3d((1, 4, 4, 4, 4), (8, 1, 2, 2, 2), groups=4),
        kp.Conv3d((1, 1, 1, 30, 1), (64, 1, 3, 3, 3), padding=1),
        kp.Conv3d((1, 3, 8, 8, 8), (8, 3, 3, 3, 3), padding=1, dtype="float16"),
        kp.Conv3d((0, 3, 3, 3, 3), (2, 3, 3, 3, 3)),
    ],
    ids=OPERATION.label,
)
def test_awkward_geometry_on_every_kernel(problem):
    for form in layouts(problem):
        for kernel in kernels_for(form):
            check(kernel, form, HOST, residual=True)


def test_strided_read_only_and_overlapping_arrays():
    arrays = operands(LAYER)
    x, weight, bias = arrays.values()
    views = {
        "x": np.flip(np.flip(x, 2).copy(), 2),
        "weight": np.broadcast_to(weight, weight.shape),
        "bias": np.repeat(bias, 2)[::2],
    }
    for kernel in kernels_for(LAYER):
        plan = kp.plan(LAYER, views["weight"], views["bias"], kernel.name, max_error=1)
        assert_right(plan(views["x"]), kernel, LAYER, arrays)
        overwritten = x.copy("K")
        assert_right(plan(overwritten, overwritten), kernel, LAYER, arrays)


@pytest.mark.parametrize("value", [np.nan, 1e10])
def test_an_exact_kernel_keeps_a_value_to_its_windows(value):
    x, weight = np.zeros(LAYER.input, np.float32), operands(LAYER)["weight"]
    x[1, 3, 2, 3, 4] = value
    reached = np.zeros(LAYER.output, bool)
    reached[1, :, 1:4, 2:5, 3:6] = True
    for kernel in kernels_for(LAYER, exact=True):
        y = kp.plan(LAYER, weight, kernel=kernel.name, max_error=1)(x)
        np.testing.assert_array_equal(y != 0, reached, kernel.name)


def test_a_huge_volume_needs_little_workspace_and_no_vendor():
    huge = kp.Conv3d((1, 32, 512, 512, 512), (32, 32, 3, 3, 3), padding=1)
    kernel = registry.kernel(kp.select(huge).kernel)
    assert kernel.family == "winograd"
    assert kernel.workspace(huge, HOST) < HOST.threads * 2**25
    assert "2**31" in ANY_ERROR.exclusion(registry.kernel("cpu.vendor.onednn.3d"), huge, HOST)


def test_threads_share_a_plan():
    x, weight, bias = operands(LAYER).values()
    plan, inputs = kp.plan(LAYER, weight, bias), [x * scale for scale in range(10)]
    with ThreadPoolExecutor(10) as pool:
        np.testing.assert_array_equal(list(pool.map(plan, inputs)), list(map(plan, inputs)))


def test_plans_for_other_sizes_share_the_transformed_weights():
    larger = dataclasses.replace(LAYER, input=(1, 16, 5, 30, 41), layout="ncdhw")
    weight, x = operands(LAYER)["weight"], operands(larger)["x"]
    shared, plans = weakref.WeakValueDictionary(), []
    for kernel in kernels_for(LAYER):
        if kernel.family in ("winograd", "implicit_gemm"):
            plans += [
                make_plan(kernel, p, HOST, weight, None, None, shared) for p in (LAYER, larger)
            ]
            assert plans[-1].runner.spans == plans[-2].runner.spans != []
            assert_right(plans[-1](x), kernel, larger, {"x": x, "weight": weight})
