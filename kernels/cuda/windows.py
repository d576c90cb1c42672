"""The host's side of image.cuh and lower.cu: a convolution as a product of windows by filters."""

import functools
import math
from typing import NamedTuple

from ..operations import Conv2d
from ..problems import Pair
from .arrays import GpuArray, chunk, empty, zeros
from .costs import ceil_div, round_up
from .elementwise import Epilogue, copy
from .programs import CTYPE, Divisor, Int, Long, Pointer, Program, Word, divisor, instance
from .snapshots import Weights
from .tiling import Extent, Source


class Windows(NamedTuple):
    data: Pointer
    group_stride: Long
    image_stride: Long
    channel_stride: Int
    row_stride: Int
    column_stride: Int
    channels: Int
    height: Int
    width: Int
    stride_h: Int
    stride_w: Int
    pad_top: Int
    pad_left: Int
    dilation_h: Int
    dilation_w: Int
    down: Divisor
    across: Divisor
    filter_width: Divisor
    tap_channels: Divisor
    count: Word  # type: ignore[assignment]


class Images(NamedTuple):
    data: Pointer
    image_stride: Long
    channel_stride: Int
    row_stride: Int
    column_stride: Int
    count: Int  # type: ignore[assignment]
    channels: Int
    height: Int
    width: Int
    aligned: Int


class Lowered(NamedTuple):
    data: Pointer
    threads: Long
    chunk_runs: Divisor
    window_runs: Divisor
    chunks: Word
    depth: Word


class Sliding(NamedTuple):
    """How windows slide over the images of each group, and how their depth is laid out."""

    dtype: str
    planar: bool
    channels: int
    taps: Pair
    stride: Pair
    dilation: Pair
    padding: Pair
    """At the top and on the left."""
    counts: Pair
    """Windows down and across an image."""
    dense: bool = False
    """Whether to leave out the zeros that fill each tap's channels up to whole chunks."""

    @classmethod
    def of(cls, p: Conv2d, dense: bool = False) -> "Sliding":
        _, channels, r, s = p.weight
        corner, counts = (p.padding[0][0], p.padding[1][0]), (p.unpooled[2], p.unpooled[3])
        planar, dense = p.layout == "nchw", dense and channels % chunk(p.dtype) != 0
        return cls(p.dtype, planar, channels, (r, s), p.stride, p.dilation, corner, counts, dense)

    @property
    def tap_channels(self) -> int:
        return self.channels if self.dense else round_up(self.channels, chunk(self.dtype))

    @property
    def depth(self) -> int:
        return math.prod(self.taps) * self.tap_channels

    @property
    def padded_depth(self) -> int:
        return round_up(self.depth, chunk(self.dtype))

    def is_aligned(self, address: int = 0) -> bool:
        """Whether dense images at `address` can be read in whole chunks."""
        return not self.planar and self.channels % chunk(self.dtype) == 0 and address % 16 == 0

    def source(self, address: int = 0) -> Source:
        kind, aligned = CTYPE[self.dtype], self.is_aligned(address)
        if self.dense:
            return Source(instance("DenseWindowSource", kind, self.planar), Windows, True)
        return Source(instance("WindowSource", kind, self.planar, aligned), Windows, True, aligned)

    def over(self, x: GpuArray) -> Windows:
        """`x` is (group, image, channel, row, column)."""
        _, images, *sizes = x.shape
        radices = (*self.counts, self.taps[1], self.tap_channels)
        moves = (*self.stride, *self.padding, *self.dilation)
        count = images * math.prod(self.counts)
        return Windows._make((x.address, *x.steps, *sizes, *moves, *map(divisor, radices), count))

    def lower_program(self, address: int = 0) -> Program:
        return _lower_program(self.dtype, self.source(address))

    def lower(self, x: GpuArray) -> GpuArray:
        """The windows of grouped images, as a (group, window, padded depth) matrix."""
        windows, chunks = self.over(x), self.padded_depth // chunk(self.dtype)
        matrix = empty((x.shape[0], windows.count, self.padded_depth), self.dtype)
        run = (2, 16) if self.planar else (1, 1)
        runs = ceil_div(chunks, run[0]), ceil_div(windows.count, run[1])
        threads = x.shape[0] * math.prod(runs) * math.prod(run)
        to = Lowered(
            matrix.address, threads, divisor(runs[0]), divisor(runs[1]), chunks, self.depth
        )
        self.lower_program(x.address).cover(threads, windows, to)
        return matrix

    def filter_matrix(self, weights: Weights, groups: int) -> GpuArray:
        """A copy of the weights as (group, filter, padded depth)."""
        tap = self.tap_channels
        return filter_matrix(weights, groups, self.padded_depth, self.taps[1] * tap, tap)


@functools.cache
def _lower_program(dtype: str, source: Source) -> Program:
    return Program("lower.cu", instance("Lower", CTYPE[dtype], source.type), (Windows, Lowered))


def filter_matrix(weights: Weights, groups: int, depth: int, row: int, column: int) -> GpuArray:
    """(group, filter, depth), with taps `row` and `column` elements apart and zeros between."""

    def spread(weight: GpuArray) -> GpuArray:
        shape = (groups, weight.shape[0] // groups, depth)
        gaps = math.prod(shape) > weight.size
        matrix = (zeros if gaps else empty)(shape, weight.dtype)
        strides = (step * weight.itemsize for step in (depth, 1, row, column))
        copy(matrix.view(list(zip(weight.shape, strides, strict=True))), weight)
        return matrix

    return weights.formed(("filter matrix", groups, depth, row, column), spread)


def grouped(images: GpuArray, groups: int) -> GpuArray:
    """(N, C, H, W) as (group, N, C / groups, H, W)."""
    batch, (channels, stride), *plane = images.axes()
    each = channels // groups
    return images.view([(groups, each * stride), batch, (each, stride), *plane])


def images_of(y: GpuArray, problem: Conv2d, epilogue: Epilogue, width: int = 1) -> Images:
    """`width` is that of the vectors that a kernel would store along the contiguous axis."""
    axis = 3 if problem.layout == "nchw" else 1
    aligned = y.in_vectors(width, axis) and epilogue.residual % (width * y.itemsize) == 0
    return Images._make((y.address, *y.steps, y.shape[0], *problem.unpooled[1:], aligned))


def extent_of(problem: Conv2d, depth: int, images: int | None = None) -> Extent:
    """Windows by filters, for each group."""
    n, k, height, width = problem.unpooled
    windows = (n if images is None else images) * height * width
    return Extent(problem.groups, windows, k // problem.groups, depth, problem.dtype)
