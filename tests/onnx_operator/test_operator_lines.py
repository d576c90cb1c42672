"""Each line of a program gives what ONNX Runtime's own operator gives, on empty tensors too."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from onnx_operator.hand_built import (
    Fixed,
    assert_close,
    normal,
    ours,
    spelled,
    theirs,
)
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

CASES = 40
LARGEST = 2**63 - 1


def integers(values):
    return np.array(values, np.int64)


def shape_of(draw, least=1, most=4):
    return [draw.choice([0, 1, 1, 2, 3, 3, 4, 5, 9, 17]) for _ in range(draw.randint(least, most))]


def broadcastable(draw, shape):
    return [draw.choice([1, size, size]) for size in shape[draw.randint(0, len(shape)) :]]


def windows(draw, axes, dilates=True):
    taps = [draw.choice([1, 2, 3, 3, 5]) for _ in range(axes)]
    options = {"strides": [draw.choice([1, 1, 2]) for _ in taps]}
    if dilates and draw.random() < 0.3:
        return taps, options | {"auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    options["dilations"] = [draw.choice([1, 1, 2]) for _ in taps]
    return taps, options | {"pads": [draw.randrange(size) for size in taps * 2]}


def image(draw, channels, axes):
    sides = [draw.randint(9, 14) for _ in range(axes)]
    return normal(draw.choice([0, 1, 1, 1, 2, 3]), channels, *sides)


# Each gives a line and its inputs, and then the operator, its inputs and its attributes.


def conv(draw, transposed=False):
    axes, groups = draw.randint(1, 3 - transposed), draw.choice([1, 1, 2, 8])
    (taps, options), c, k = (
        windows(draw, axes, not transposed),
        *draw.choices([1, 3, 8, 17], k=2),
    )
    options["group"] = groups
    if transposed:
        options["output_padding"] = [draw.randrange(stride) for stride in options["strides"]]
    weight = normal(c * groups, k, *taps) if transposed else normal(k * groups, c, *taps)
    held = [weight, normal(k * groups)][: draw.randint(1, 2)]
    inputs = [image(draw, c * groups, axes), *(draw.choice([Fixed, np.array])(a) for a in held)]
    operands = " ".join(f"%{place}" for place in range(len(inputs)))
    name, op = ("conv_transpose", "ConvTranspose") if transposed else ("conv", "Conv")
    return f"{name} {operands} {spelled(**options)}", inputs, op, inputs, options


def conv_transpose(draw):
    return conv(draw, transposed=True)


def matmul(draw):
    stack, (m, k, n) = shape_of(draw, 0, 2), shape_of(draw, 3, 3)
    a = normal(*draw.choice([[k], *[[*broadcastable(draw, stack), m, k]] * 5]))
    b = normal(*draw.choice([[k], [k, n], *[[*broadcastable(draw, stack), k, n]] * 3]), seed=1)
    turned = [each.ndim > 1 and draw.random() < 0.4 for each in (a, b)]
    stored = [x.swapaxes(-1, -2).copy() if t else x for x, t in zip((a, b), turned, strict=True)]
    line = f"matmul %0 %1 transpose_a={turned[0]:d} transpose_b={turned[1]:d}"
    # ONNX Runtime leaves a product over no terms unwritten in some versions.
    return (
        line,
        [stored[0], draw.choice([Fixed, np.array])(stored[1])],
        "Identity",
        [np.asarray(a @ b)],
        {},
    )


def pool(draw):
    axes = draw.randint(1, 3)
    taps, options = windows(draw, axes)
    options |= {"kernel_shape": taps, "ceil_mode": int("pads" in options and draw.random() < 0.5)}
    name, op = draw.choice([("max_pool", "MaxPool"), ("average_pool", "AveragePool")])
    if name == "average_pool":
        options["count_include_pad"] = draw.randint(0, 1)
    inputs = [image(draw, draw.choice([1, 5, 40]), axes)]
    return f"{name} %0 {spelled(**options)}", inputs, op, inputs, options


def resize(draw):
    x = image(draw, draw.choice([1, 5, 40]), draw.randint(2, 3))
    options = {
        "mode": draw.choice(["nearest", "linear"]),
        "nearest_mode": draw.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "coordinate_transformation_mode": draw.choice(
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        ),
    }
    if draw.random() < 0.5:
        sizes = [*x.shape[:2], *(draw.randint(1, 30) for _ in x.shape[2:])]
        own, given = {"sizes": sizes}, [None, integers(sizes)]
    else:
        scales = [1, 1, *(draw.choice([0.5, 0.6, 1, 1.5, 2, 3]) for _ in x.shape[2:])]
        own, given = {"scales": scales}, [np.array(scales, np.float32)]
    return f"resize %0 {spelled(**options, **own)}", [x], "Resize", [x, None, *given], options


def reshape(draw):
    x = normal(*shape_of(draw))
    shape = draw.sample(x.shape, x.ndim)
    shape = [
        draw.choice([size, 0]) if size == own else size
        for size, own in zip(shape, x.shape, strict=True)
    ]
    shape[draw.randrange(x.ndim)] = -1
    return f"reshape %0 {spelled(shape=shape)}", [x], "Reshape", [x, integers(shape)], {}


def squeeze(draw):
    x = normal(*shape_of(draw))
    axes = [axis - x.ndim for axis in range(x.ndim) if x.shape[axis] == 1 and draw.random() < 0.7]
    return (
        f"squeeze %0 {spelled(axes=axes)}",
        [x],
        "Squeeze",
        [x, integers(axes)][: 1 + bool(axes)],
        {},
    )


def unsqueeze(draw):
    x = normal(*shape_of(draw, 0))
    axes = draw.sample(range(-x.ndim - 2, 0), 2)
    return f"unsqueeze %0 {spelled(axes=axes)}", [x], "Unsqueeze", [x, integers(axes)], {}


def expand(draw):
    whole = shape_of(draw)
    x, shape = normal(*broadcastable(draw, whole)), broadcastable(draw, whole)
    return f"expand %0 {spelled(shape=shape)}", [x], "Expand", [x, integers(shape)], {}


def transpose(draw):
    x = normal(*shape_of(draw))
    options = draw.choice([{}, {"perm": draw.sample(range(x.ndim), x.ndim)}])
    return f"transpose %0 {spelled(**options)}".strip(), [x], "Transpose", [x], options


def slice_(draw):
    x = normal(*shape_of(draw))
    axis, step = draw.randrange(-x.ndim, x.ndim), draw.choice([1, 1, 2, -1, -1, -3, 40])
    start, end = (
        draw.choice([*range(-6, 7), LARGEST, -LARGEST] + [e] * 9)
        for e in (0, LARGEST)[:: 1 if step > 0 else -1]
    )
    line = f"slice %0 {spelled(axis=axis, start=start, end=end, step=step)}"
    return line, [x], "Slice", [x, *(integers([each]) for each in (start, end, axis, step))], {}


def concat(draw):
    shape = shape_of(draw)
    axis = draw.randrange(len(shape))
    parts = [normal(*shape[:axis], size, *shape[axis + 1 :]) for size in shape_of(draw, 3, 3)]
    return f"concat %0 %1 %2 axis={axis}", parts, "Concat", parts, {"axis": axis}


def pad(draw):
    x, mode = normal(*shape_of(draw)), draw.choice(["constant", "reflect", "edge"])
    pads = [
        draw.randint(-(size > 8), min(3, max(size - 1, mode == "constant"))) for size in x.shape * 2
    ]
    line = f"pad %0 {spelled(pads=pads, mode=mode, value=1.5)}"
    return line, [x], "Pad", [x, integers(pads), np.array(1.5, np.float32)], {"mode": mode}


def reduce(draw):
    x, options = normal(*shape_of(draw)), {"keepdims": draw.randint(0, 1)}
    axes = draw.sample(range(x.ndim), draw.randint(0, x.ndim))
    name, op = draw.choice([("sum", "ReduceSum"), ("mean", "ReduceMean")])
    return f"{name} %0 {spelled(axes=axes, **options)}", [x], op, [x, integers(axes)], options


def softmax(draw):
    x = normal(*shape_of(draw))
    options = {"axis": draw.randrange(-x.ndim, x.ndim)}
    name, op = draw.choice([("softmax", "Softmax"), ("log_softmax", "LogSoftmax")])
    return f"{name} %0 {spelled(**options)}", [x], op, [x], options


def layer_norm(draw):
    x = normal(*shape_of(draw, 2))
    options = {"axis": draw.randrange(-x.ndim, 0), "epsilon": 0.1}
    row = x.shape[options["axis"] :]
    inputs = [x, *(normal(*draw.choice([row, row, row[-1:]]), seed=seed) for seed in (1, 2))]
    return (
        f"layer_norm %0 %1 %2 {spelled(**options)}",
        inputs,
        "LayerNormalization",
        inputs,
        options,
    )


def instance_norm(draw):
    channels = draw.choice([1, 5, 24])
    inputs = [image(draw, channels, draw.randint(1, 3)), normal(channels), normal(channels, seed=1)]
    return f"group_norm %0 %1 %2 num_groups={channels}", inputs, "InstanceNormalization", inputs, {}


def binary(draw):
    shape = shape_of(draw)
    inputs = [normal(*broadcastable(draw, shape), seed=seed) for seed in (0, 1)]
    names = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max"}
    name, op = draw.choice([*names.items(), ("minimum", "Min")])
    return f"{name} %0 %1", inputs, op, inputs, {}


def where(draw):
    shape = shape_of(draw)
    mask, a, b = (normal(*broadcastable(draw, shape), seed=seed) for seed in range(3))
    inputs = [np.asarray(mask > 0), np.where(a > 1, np.float32(np.inf), a), b]
    return "where %0 %1 %2", inputs, "Where", inputs, {}


FAMILIES = [
    conv,
    conv_transpose,
    matmul,
    pool,
    resize,
    reshape,
    squeeze,
    unsqueeze,
    expand,
    transpose,
    slice_,
    concat,
    pad,
    reduce,
    softmax,
    layer_norm,
    instance_norm,
    binary,
    where,
]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_line_gives_what_onnx_runtime_gives(family):
    compared = 0
    for seed in range(CASES):
        line, inputs, op, their_inputs, attributes = family(random.Random(seed))
        try:
            expected = theirs(op, *their_inputs, **attributes)
        except (Fail, InvalidArgument, RuntimeException):
            continue
        shapes = [getattr(each, "array", each).shape for each in inputs]
        assert_close(ours(line, *inputs), expected, note=(seed, line, shapes))
        compared += 1
    assert compared >= CASES // 2


@pytest.mark.parametrize("name", ["sin", "cos", "log", "nan_to_zero"])
@pytest.mark.parametrize("reach", [1e-41, 1e-3, 4, 8000, 1e9])
def test_functions_hold_their_precision_at_any_size(name, reach):
    x = np.append(np.linspace(-reach, reach, 3001), [0, 1, np.nan]).astype(np.float32)
    x = np.append(x, np.float32([np.inf, -np.inf] if reach > 1e8 else []))
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        expected = np.where(x == x, x, 0) if name == "nan_to_zero" else getattr(np, name)(wide)
    floor = 3e-7 if name in ("sin", "cos") and reach > 1 else 0
    np.testing.assert_allclose(ours(f"{name} %0", x), expected, rtol=3e-7, atol=floor)


def attend(q, k, v, mask, scale, causal):
    k, v = (np.repeat(x, max(1, q.shape[1] // x.shape[1]), 1) for x in (k, v))
    scores = scale * q.astype(np.float64) @ k.swapaxes(2, 3) + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
    return weights / weights.sum(3, keepdims=True) @ v


@pytest.mark.parametrize("seed", range(16))
def test_attention_broadcasts_and_reads_any_layout(seed):
    draw = random.Random(seed)
    batch, heads, queries, keys = draw.choice([1, 2]), 4, *draw.choices([0, 1, 7, 7, 33, 33], k=2)
    cached = draw.choice([1, batch]), draw.choice([1, 2, 4]), keys
    q, k, v = normal(batch, heads, queries, 8), normal(*cached, 8, seed=1), normal(*cached, 12)
    mask, causal = normal(*broadcastable(draw, [batch, heads, queries, keys])), seed % 3 == 0
    orders = [draw.choice([[0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 3, 2]]) for _ in range(3)]
    lines = [f"transpose %{place} {spelled(perm=order)}" for place, order in enumerate(orders)]
    lines.append(f"attention %4 %5 %6 %3 scale=0.25 causal={causal:d}")
    stored = [x.transpose(order).copy() for x, order in zip((q, k, v), orders, strict=True)]
    assert_close(ours(";".join(lines), *stored, mask), attend(q, k, v, mask, 0.25, causal))


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "gelu": lambda x: theirs("Gelu", x),
    "gelu_tanh": lambda x: theirs("Gelu", x, approximate="tanh"),
    "leaky_relu alpha=-0.2": lambda x: np.where(x > 0, x, -0.2 * x),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_layer_adds_its_bias_and_residual_and_then_activates(activation):
    x, weight, bias = normal(2, 8, 9, 10), Fixed(normal(16, 8, 3, 3) / 4), Fixed(normal(16))
    plain, activate = theirs("Conv", x, weight, bias), ACTIVATIONS[activation]
    conv = f"conv %0 %1 %2 activation={activation}"
    for residual in (normal(*plain.shape), normal(16, 1, 1)):
        got = ours(f"{conv} residual=%3", x, weight, bias, residual)
        assert_close(got, activate(plain + residual))
    pooling = {"kernel_shape": [2, 2], "strides": [2, 2]}
    got = ours(f"{conv}; max_pool %3 {spelled(**pooling)}", x, weight, bias)
    assert_close(got, theirs("MaxPool", activate(plain), **pooling))
    for depth, held in [(10, Fixed), (10, np.array), (0, Fixed)]:
        a, b = normal(2, 5, depth), normal(depth, 16)
        got = ours(f"matmul %0 %1 %2 activation={activation}", a, held(b), bias)
        assert_close(got, activate(a @ b + bias.array))


def test_a_convolution_of_no_channels_gives_its_bias():
    got = ours("conv %0 %1 %2", normal(1, 0, 4), Fixed(normal(3, 0, 2)), Fixed(normal(3)))
    assert_close(got, np.broadcast_to(normal(3)[:, None], (1, 3, 3)))


@pytest.mark.parametrize(
    ("lines", "size"),
    [
        ("dim %0 axis=-1", 7),
        ("element %1 index=-2", 3),
        ("size_subtract 9 4; size_multiply %2 %2; size_add %3 1", 26),
        ("size_divide -7 2; size_multiply %2 -1", 3),
        ("size_modulo -7 4", 1),
        ("size_minimum 3 5; size_maximum %2 4", 4),
        ("size_equal 2 2; size_less 2 2; size_where %2 6 9; size_where %3 1 %4", 6),
        ("size_scale 7 by=1.5", 10),
        (f"size_add {LARGEST} {LARGEST}; size_add %2 4", 2),
    ],
)
def test_sizes(lines, size):
    last = 2 + lines.count(";")
    got = ours(f"{lines}; constant value=2 shape=%{last}", normal(2, 7), np.int32([3, 4]))
    assert got.tolist() == [2] * size


def test_a_stored_program_of_the_first_version_gives_what_it_gave():
    folder = Path(__file__).parent
    stored = json.loads((folder / "program-1.json").read_text())
    inputs = [
        np.array(each["values"], each["dtype"]).reshape(each["shape"]) for each in stored["inputs"]
    ]
    lines = (folder / "program-1.txt").read_text().splitlines()[len(inputs) :]
    for got, expected in zip(ours(";".join(lines), *inputs), stored["outputs"], strict=True):
        assert_close(got, np.array(expected), 1e-4)


def test_a_long_line_of_moves_does_not_overflow_the_stack():
    lines = [f"reshape %{i} shape={'2,-1' if i % 2 else '-1'}; " for i in range(60_000)]
    x = normal(2, 3)
    assert_close(ours("abs %0; " + "".join(lines[1:])[:-2], x), np.abs(x))


def test_a_mask_of_the_lowest_number_may_hide_every_key():
    """As BERT's does in a row of padding, where ONNX Runtime averages the values."""
    q, k, v = (normal(2, 2, 9, 16, seed=seed) for seed in range(3))
    mask = np.zeros((2, 1, 1, 9), np.float32)
    mask[0, ..., 5:] = mask[1] = np.finfo(np.float32).min
    assert_close(ours("attention %0 %1 %2 %3", q, k, v, mask), attend(q, k, v, mask, 0.25, False))
