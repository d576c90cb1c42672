"""Hypothesis strategies for problems."""

from hypothesis import strategies as st

from kernelpick.kernels import dtypes
from kernelpick.kernels.operations import Conv2d, Conv3d, ConvTranspose2d, Matmul


@st.composite
def convolutions(draw, filters=None, strides=None, group_width=None):
    """Small convolutions of every kind. Kernels for one filter, stride or group pass theirs."""
    r, s = filters or draw(st.tuples(st.integers(1, 5), st.integers(1, 5)))
    stride = strides or draw(st.tuples(st.integers(1, 3), st.integers(1, 3)))
    dilation = draw(st.sampled_from([(1, 1), (1, 1), (1, 1), (2, 2), (1, 3)]))
    groups = draw(st.sampled_from([1, 1, 1, 2, 5, 19]))
    widths = st.integers(1, 70) if groups == 1 else st.sampled_from([1, 1, 2, 3, 4, 8, 17])
    c = draw(widths)
    k = draw(st.just(c) | widths)
    if group_width:
        groups, c, k = draw(st.integers(1, 40)), group_width, group_width
    sides = st.tuples(st.integers(0, 4), st.integers(0, 4))
    padding = draw(st.tuples(sides, sides))
    h, w = (
        max(1, (taps - 1) * d + 1 - sum(pads)) + draw(st.integers(0, 40 if group_width else 16))
        for taps, d, pads in zip((r, s), dilation, padding, strict=True)
    )
    return Conv2d(
        (draw(st.integers(1, 3)), c * groups, h, w),
        (k * groups, c, r, s),
        stride,
        padding,
        dilation,
        groups,
        draw(st.sampled_from(["float32", "float32", *dtypes.STORAGE])),
        draw(st.sampled_from(["nchw", "nhwc"])),
    )


@st.composite
def volumes(draw, like):
    """3-D convolutions with the filter and the stride of another, and depthwise if it is."""
    depthwise = like.weight[:2] == (like.groups, 1)
    groups = draw(st.integers(1, 20) if depthwise else st.sampled_from([1, 1, 1, 2, 5]))
    c, k = (1, 1) if depthwise else (draw(st.integers(1, 36 // groups)) for _ in "ck")
    dilation = draw(st.sampled_from([(1, 1, 1)] * 4 + [(2, 1, 1), (1, 3, 2)]))
    padding = [draw(st.tuples(st.integers(0, 3), st.integers(0, 3))) for _ in "dhw"]
    axes = zip(like.weight[2:], dilation, padding, draw(st.permutations([3, 6, 20])), strict=True)
    extents = [
        max(1, (taps - 1) * gap + 1 - sum(sides)) + draw(st.integers(0, most))
        for taps, gap, sides, most in axes
    ]
    return Conv3d(
        (draw(st.integers(1, 2)), c * groups, *extents),
        (k * groups, c, *like.weight[2:]),
        like.stride,
        padding,
        dilation,
        groups,
        draw(st.sampled_from(["float32", *dtypes.STORAGE])),
        draw(st.sampled_from(["ncdhw", "ndhwc"])),
    )


@st.composite
def transposed_convolutions(draw, like):
    """With the filter and the stride of another, and depthwise if it is."""
    depthwise = (like.input[1], like.output[1]) == (like.groups, like.groups)
    groups = draw(st.integers(1, 70) if depthwise else st.sampled_from([1, 1, 1, 2, 5]))
    c, k = (1, 1) if depthwise else (draw(st.integers(1, 36 // groups)) for _ in "ck")
    dilation = draw(st.sampled_from([like.dilation] * 4 + [(2, 1), (1, 3), (5, 2)]))
    extents, padding, output_padding = [], [], []
    for taps, step, gap in zip(like.weight[2:], like.stride, dilation, strict=True):
        size, extra = draw(st.integers(1, 14)), draw(st.integers(0, max(step, gap) - 1))
        spare = (size - 1) * step + (taps - 1) * gap + extra
        before = draw(st.integers(0, min(5, spare // 2)))
        after = draw(st.just(before) | st.integers(0, min(5, spare - before)))
        extents.append(size), padding.append((before, after)), output_padding.append(extra)
    return ConvTranspose2d(
        (draw(st.integers(1, 3)), c * groups, *extents),
        (c * groups, k, *like.weight[2:]),
        like.stride,
        padding,
        output_padding,
        groups,
        dilation,
        draw(st.sampled_from(["float32", *dtypes.STORAGE])),
        draw(st.sampled_from(["nchw", "nhwc"])),
    )


def products(largest=80):
    size = st.integers(1, min(9, largest)) | st.integers(1, largest)
    flag, dtype = st.booleans(), st.sampled_from(["float32", *dtypes.STORAGE])
    batch = st.sampled_from([1, 1, 2, 5, 35])
    return st.builds(Matmul, size, size, size, batch, flag, flag, dtype, constant_b=flag)
