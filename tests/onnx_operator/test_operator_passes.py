"""The passes that depend on a tensor's shape and layout, at sizes on both sides of each choice."""

import numpy as np
import pytest
from onnx_operator.hand_built import assert_close, normal, ours, spelled, theirs

# Narrow and wide rows, a line that is cut into pieces, and a volume.
SHAPES = (2, 3, 21, 70), (1, 20, 19, 47), (2, 1, 9001), (1, 2, 13, 14, 40)


def in_each_layout(line, x):
    """The line's results, for an operand with its channels first and for one with them last."""
    for order in ([*range(x.ndim)], [0, *range(2, x.ndim), 1]):
        back = spelled(perm=np.argsort(order).tolist())
        yield ours(f"transpose %0 {back}; {line}", np.ascontiguousarray(x.transpose(order)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("window", "stride"), [(3, 2), (2, 19), (7, 1), (13, 1)])
@pytest.mark.parametrize(("line", "op"), [("max_pool", "MaxPool"), ("average_pool", "AveragePool")])
def test_pooling(shape, window, stride, line, op):
    x, axes = normal(*shape), len(shape) - 2
    options = {"kernel_shape": [window] * axes, "strides": [stride] * axes}
    options["pads"] = [window // 2] * axes + [0] * axes
    for got in in_each_layout(f"{line} %1 {spelled(**options)}", x):
        assert_close(got, theirs(op, x, **options))


@pytest.mark.parametrize("shape", SHAPES[:2])
@pytest.mark.parametrize("scale", [0.06, 0.7, 2, 3.5])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing(shape, scale, mode):
    x, scales = normal(*shape), [1, 1, 2, scale]
    for got in in_each_layout(f"resize %1 {spelled(scales=scales, mode=mode)}", x):
        assert_close(got, theirs("Resize", x, None, np.float32(scales), mode=mode))


@pytest.mark.parametrize("line", ["max_pool", "average_pool"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(line, value):
    x = normal(1, 3, 6, 70)
    x[0, 1, 2, 33] = value
    for got in in_each_layout(f"{line} %1 kernel_shape=2,2 strides=2,2", x):
        assert np.argwhere(~np.isfinite(got)).tolist() == [[0, 1, 1, 16]]


@pytest.mark.parametrize("width", [2, 3, 4, 5, 8, 16, 17])
@pytest.mark.parametrize("rows", [15, 131, 9001])
def test_short_rows(width, rows):
    x = 10 * normal(rows, width)
    x[3, 1], x[7, 0] = np.nan, -np.inf
    weights = np.exp(x - x.max(1, keepdims=True))
    assert_close(ours("softmax %0", x), weights / weights.sum(1, keepdims=True))
    assert_close(ours("sum %0 axes=1", x), x.sum(1, keepdims=True))
    planes = np.stack([x.T, -x.T, 2 * x.T])
    assert_close(ours("mean %0 axes=1", planes), planes.mean(1, keepdims=True))
