"""Problems that every kernel must get right, and the comparison with float64."""

import numpy as np

from kernelpick.kernels import dtypes, registry
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.kernels.operations.conv2d.reference import conv2d_reference
from kernelpick.kernels.operations.matmul.reference import matmul_reference
from kernelpick.kernels.plans import make_plan
from kernelpick.kernels.strides import dense_strides, has_strides

# The first six have each broken another library.
CONVOLUTIONS = {
    "padding beyond the filter": Conv2d((16, 3, 10, 10), (5, 3, 1, 1), padding=1),
    "uneven padding": Conv2d((1, 1, 6, 6), (1, 1, 3, 3), 2, ((0, 1), (0, 1))),
    "same with two dilations": Conv2d((1, 3, 28, 31), (8, 3, 3, 5), 1, "same", (2, 3)),
    "dilated depthwise": Conv2d((1, 4, 5, 5), (4, 1, 3, 3), 1, 2, 2, groups=4),
    "depthwise multiplier": Conv2d((1, 4, 4, 4), (8, 1, 2, 2), groups=4),
    "one input channel": Conv2d((1, 1, 100, 100), (64, 1, 3, 3), padding=1),
    "3x3 padded beyond the filter": Conv2d((2, 5, 4, 3), (7, 5, 3, 3), 1, ((4, 3), (0, 5))),
    "3x3 on one pixel": Conv2d((3, 17, 1, 1), (33, 17, 3, 3), padding=1),
    "3x3 on three channels": Conv2d((1, 3, 16, 16), (8, 3, 3, 3), padding=1),
    "3x3 in whole vectors": Conv2d((2, 32, 12, 12), (64, 32, 3, 3), padding=1),
    "3x3 past every tile": Conv2d((3, 67, 13, 19), (131, 67, 3, 3), padding=1),
    "3x3 deep": Conv2d((1, 520, 7, 7), (80, 520, 3, 3), padding=1),
    "3x3 strided": Conv2d((2, 24, 17, 20), (40, 24, 3, 3), 2, 1),
    "3x3 dilated": Conv2d((2, 20, 15, 14), (24, 20, 3, 3), 1, (2, 3), (2, 3)),
    "3x3 pooled": Conv2d((2, 19, 13, 14), (21, 19, 3, 3), padding=1, max_pool=True),
    "5x5": Conv2d((2, 18, 11, 13), (35, 18, 5, 5), padding=2),
    "5x5 strided": Conv2d((2, 18, 21, 13), (35, 18, 5, 5), 2, 2),
    "1x3": Conv2d((2, 18, 8, 15), (20, 18, 1, 3), padding=(0, 1)),
    "3x1": Conv2d((2, 18, 15, 8), (20, 18, 3, 1), padding=(1, 0)),
    "1x7": Conv2d((2, 18, 9, 17), (20, 18, 1, 7), padding=(0, 3)),
    "7x1": Conv2d((2, 18, 17, 9), (20, 18, 7, 1), padding=(3, 0)),
    "7x7 stem": Conv2d((2, 3, 33, 38), (64, 3, 7, 7), 2, 3),
    "patches": Conv2d((1, 3, 32, 48), (24, 3, 16, 16), 16),
    "1x1": Conv2d((2, 70, 9, 11), (83, 70, 1, 1)),
    "1x1 strided": Conv2d((2, 48, 9, 10), (96, 48, 1, 1), 2),
    "1x1 deep": Conv2d((1, 2100, 3, 3), (20, 2100, 1, 1)),
    "depthwise 3x3": Conv2d((2, 37, 15, 23), (37, 1, 3, 3), 1, 1, groups=37),
    "depthwise 5x5 strided": Conv2d((2, 48, 15, 22), (48, 1, 5, 5), 2, 2, groups=48),
    "depthwise 7x7": Conv2d((1, 32, 14, 7), (32, 1, 7, 7), 1, 3, groups=32),
    "groups of four": Conv2d((2, 40, 9, 15), (40, 4, 3, 3), 1, 1, groups=10),
    "groups of eight strided": Conv2d((1, 64, 12, 13), (64, 8, 3, 3), 2, 1, groups=8),
    "groups of two": Conv2d((1, 22, 6, 31), (22, 2, 3, 3), 1, 1, groups=11),
    "groups of sixteen": Conv2d((2, 48, 5, 27), (48, 16, 3, 3), 1, 1, groups=3),
    "groups of sixteen strided": Conv2d((1, 32, 6, 15), (32, 16, 2, 3), 2, 1, groups=2),
    "two wide groups": Conv2d((2, 38, 9, 9), (46, 19, 3, 3), 1, 1, groups=2),
}

PRODUCTS = {
    "one by one": Matmul(1, 1, 1),
    "dot product": Matmul(1, 1, 3000),
    "row by matrix": Matmul(1, 203, 131),
    "row by transposed matrix": Matmul(1, 203, 131, trans_b=True),
    "matrix by column": Matmul(203, 1, 131),
    "outer product": Matmul(37, 70, 1),
    "skinny": Matmul(13, 300, 150, trans_b=True),
    "few rows by a wide matrix": Matmul(5, 701, 43, 2, trans_a=True),
    "few rows, fewer terms": Matmul(3, 420, 3),
    "tiny batch": Matmul(2, 2, 2, 131),
    "rows of half a vector": Matmul(9, 2, 2, 21, trans_a=True),
    "a matrix to a vector": Matmul(4, 3, 4, 50, trans_b=True),
    "odd tiny batch": Matmul(3, 5, 7, 67),
    "small batch": Matmul(16, 16, 16, 9),
    "odd small batch": Matmul(17, 31, 23, 5, trans_a=True, trans_b=True),
    "whole tiles": Matmul(192, 128, 64),
    "past every tile": Matmul(131, 259, 67, 2),
    "transposed a": Matmul(70, 45, 83, 2, trans_a=True),
    "deep": Matmul(20, 24, 2500),
    "constant": Matmul(29, 150, 90, constant_b=True),
    "constant transposed batch": Matmul(7, 70, 600, 3, trans_b=True, constant_b=True),
    "no terms": Matmul(1, 7, 0, 10),
    "no rows": Matmul(0, 4, 3),
}


def random_array(rng, shape, dtype, layout="nchw"):
    order = (0, 2, 3, 1) if layout == "nhwc" else tuple(range(len(shape)))
    values = rng.standard_normal([shape[axis] for axis in order])
    return dtypes.narrow(values, dtype).transpose(np.argsort(order))


def random_matrices(rng, batch, rows, columns, dtype, transposed):
    if transposed:
        return random_array(rng, (batch, columns, rows), dtype).swapaxes(1, 2)
    return random_array(rng, (batch, rows, columns), dtype)


def assert_close(actual, expected, error, scale, tail=15):
    """Holds the whole to `error`, and each element to `tail` times that.

    `scale` is the size that a sum has unless it cancels, which a few outputs can do by chance.
    """
    assert actual.shape == expected.shape
    if expected.size == 0:
        return
    wrong = np.abs(dtypes.widen(actual) - expected)
    typical = max(scale, np.sqrt(np.mean(expected**2)))
    assert np.all(wrong <= error * (tail * typical + 2 * np.abs(expected))), wrong.max()
    assert np.sqrt(np.mean(wrong**2)) <= error * typical * (1 + 8 / np.sqrt(expected.size))


def check(kernel, problem, device, bias=True, activation=None, residual=False, seed=0):
    """Runs `kernel` on random data into a NaN-filled result, and compares it with float64."""
    backend, rng, dtype = (
        registry.backend(kernel.backend),
        np.random.default_rng(seed),
        problem.dtype,
    )

    def upload(array):
        return None if array is None else backend.upload(array)

    conv = isinstance(problem, Conv2d)
    layout = problem.layout if conv else "nchw"
    offsets = random_array(rng, (problem.output[1 if conv else 2],), dtype) if bias else None
    nans = np.full_like(dtypes.widen(random_array(rng, problem.output, dtype, layout)), np.nan)
    out = upload(dtypes.narrow(nans, dtype))
    if conv:
        x = random_array(rng, problem.input, dtype, layout)
        weight = random_array(rng, problem.weight, dtype)
        added = random_array(rng, problem.output, dtype, layout) if residual else None
        expected = conv2d_reference(problem, x, weight, offsets, activation, added)
        plan = make_plan(kernel, problem, device, upload(weight), upload(offsets), activation)
        plan(upload(x), out, residual=upload(added))
    else:
        a = random_matrices(rng, problem.batch, problem.m, problem.k, dtype, problem.trans_a)
        b = random_matrices(rng, problem.batch, problem.k, problem.n, dtype, problem.trans_b)
        expected = matmul_reference(a, b, offsets, activation)
        weight, right = (upload(b), None) if problem.constant_b else (None, upload(b))
        plan = make_plan(kernel, problem, device, weight, upload(offsets), activation)
        plan(upload(a), right, out)
    result = backend.download(out)
    assert result.size == 0 or has_strides(
        result, dense_strides(problem.output, result.itemsize, layout)
    )
    tail = 15 if kernel.exact else 40  # Winograd's error gathers in the corners of its tiles.
    assert_close(result, expected, kernel.error(problem), np.sqrt(problem.depth), tail)
    return plan
