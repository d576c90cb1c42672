"""im2win, after Lu et al. (2023), with the channels innermost.

For each output row, the window tensor interleaves the input rows that it needs. A window is then
consecutive values, and neighbouring windows overlap. Building the tensor is part of every call.
"""

import functools
from typing import NamedTuple

from ..devices import Device
from ..dtypes import ITEMSIZE, accumulator
from ..operations import Conv2d
from . import costs, tiling
from .arrays import GpuArray
from .convolution import ConvKernel, Convolve, in_passes, is_planar
from .costs import ceil_div
from .elementwise import Epilogue
from .im2col import lowered_bytes, pass_images, too_large
from .implicit_gemm import WindowProduct
from .programs import CTYPE, Divisor, Program, Word, divisor, instance
from .snapshots import Weights
from .tiling import Extent, Matrices, Source, Tiling, matrices
from .windows import Images, Sliding, Windows, extent_of, filter_matrix, grouped, images_of

_MARGIN = 16


class Overlap(NamedTuple):
    taps: Word
    depth: Word
    padded_depth: Word
    fresh: Word
    filter_tiles: Divisor
    line_tiles: Divisor


def _columns(problem: Conv2d, stride: int, count: int) -> Sliding:
    """Windows one column wide, `count` to an output row."""
    whole = Sliding.of(problem, dense=True)
    return whole._replace(
        taps=(whole.taps[0], 1), stride=(whole.stride[0], stride), counts=(whole.counts[0], count)
    )


class Im2win(ConvKernel):
    family = "im2win"

    def __init__(self, form: str, tile: Tiling) -> None:
        super().__init__(form, *tile.variant)
        self._tiling, self.exact = tile, tile.math.exact

    def _extent(self, problem: Conv2d) -> Extent:
        return extent_of(problem, problem.weight[3] * _columns(problem, 1, 1).padded_depth)

    def _filters(self, problem: Conv2d, weights: Weights) -> GpuArray:
        line = _columns(problem, 1, 1)
        depth = self._extent(problem).depth
        return filter_matrix(weights, problem.groups, depth, line.channels, line.padded_depth)

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        if problem.weight[3] <= problem.stride[1] or problem.dilation[1] > 1:
            return "windows must overlap along a row, with no dilation there"
        return self._tiling.declines(self._extent(problem), device, (True, True))

    def arithmetic(self, problem: Conv2d) -> str:
        return self._tiling.math.arithmetic(problem.dtype)

    def error(self, problem: Conv2d) -> float:
        return self._tiling.error(problem.dtype, self._extent(problem).depth)


class InGlobalMemory(Im2win):
    """The paper's form: one pass writes the tensor, and the tiled product reads it in vectors."""

    replays = False

    def __init__(self, tile: Tiling) -> None:
        super().__init__("global", tile)

    def _tensor(self, problem: Conv2d) -> Sliding:
        width = (problem.unpooled[3] - 1) * problem.stride[1] + problem.weight[3]
        return _columns(problem, 1, width)

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        return super().refuses(problem, device) or too_large(problem, self._tensor(problem))

    def scratch(self, problem: Conv2d, device: Device) -> int:
        return pass_images(problem) * lowered_bytes(problem, self._tensor(problem))

    def convolution_ms(self, problem: Conv2d, device: Device) -> float:
        nbytes = problem.input[0] * lowered_bytes(problem, self._tensor(problem))
        product = self._tiling.estimate_ms(self._extent(problem), device, problem.nbytes + nbytes)
        return costs.pass_ms(device, nbytes) + product

    def convolver(self, problem: Conv2d, device: Device, weights: Weights) -> Convolve:
        tensor, groups = self._tensor(problem), problem.groups
        # The tensor is a channels-last image in its own right, under a filter of one row.
        sliding = Sliding(
            problem.dtype, False, tensor.padded_depth, (1, problem.weight[3]),
            (1, problem.stride[1]), (1, 1), (0, 0), Sliding.of(problem).counts,
        )  # fmt: skip
        product = WindowProduct(self._tiling, sliding, is_planar(problem))
        tensor.lower_program().load()
        product.program().load()
        filters = self._filters(problem, weights)

        def convolve(x: GpuArray, y: GpuArray, epilogue: Epilogue) -> None:
            lines = tensor.lower(grouped(x, groups)).reshape(groups, x.shape[0], *tensor.counts, -1)
            product.run(lines.transpose(0, 1, 4, 2, 3), filters, y, epilogue)

        return in_passes(convolve, pass_images(problem))


@functools.cache
def _shared_program(t: Tiling, dtype: str, source: Source, planar: bool) -> Program:
    sizes = (t.rows, t.columns, t.depth(dtype), t.warp_rows, t.warp_columns)
    operands = 2 * (t.rows + _MARGIN + t.columns) * (t.depth_bytes + 16)
    sums = t.columns * (t.rows + 4) if planar else t.rows * (t.columns + 8)
    return Program(
        "im2win.cu",
        instance("SharedWindows", CTYPE[dtype], t.math.product, *sizes, source.type),
        (Windows, Matrices, Overlap, Images, Epilogue),
        t.threads,
        max(operands, sums * ITEMSIZE[accumulator(dtype)]),
    )


class InSharedMemory(Im2win):
    """Each block builds its own piece of the tensor, so there is no workspace."""

    def __init__(self, tile: Tiling) -> None:
        super().__init__("shared", tile)

    def _reach(self, problem: Conv2d) -> int:
        """How many lines past its first a window reads."""
        return (problem.weight[3] - 1) // problem.stride[1]

    def _lines(self, problem: Conv2d) -> Sliding:
        return _columns(problem, problem.stride[1], problem.unpooled[3] + self._reach(problem))

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        if self._reach(problem) > _MARGIN:
            return f"a filter must be at most {_MARGIN + 1} strides wide"
        return super().refuses(problem, device)

    def convolution_ms(self, problem: Conv2d, device: Device) -> float:
        lines, tile = self._lines(problem), self._tiling
        count = problem.input[0] * lines.counts[0] * lines.counts[1]
        rows = ceil_div(count, tile.rows - self._reach(problem)) * tile.rows
        depth = problem.weight[3] * costs.round_up(lines.depth, tile.depth(problem.dtype))
        extent = self._extent(problem)._replace(rows=rows, depth=depth)
        return tile.estimate_ms(extent, device, problem.nbytes)

    def convolver(self, problem: Conv2d, device: Device, weights: Weights) -> Convolve:
        lines, tile, groups = self._lines(problem), self._tiling, problem.groups
        _shared_program(tile, problem.dtype, lines.source(), lines.planar).load()
        filters, fresh = self._filters(problem, weights), tile.rows - self._reach(problem)
        filter_tiles = ceil_div(filters.shape[1], tile.columns)
        line_tiles = ceil_div(problem.input[0] * lines.counts[0] * lines.counts[1], fresh)
        depths, tiles = (lines.depth, lines.padded_depth), (filter_tiles, line_tiles)
        overlap = Overlap._make((problem.weight[3], *depths, fresh, *map(divisor, tiles)))

        def convolve(x: GpuArray, y: GpuArray, epilogue: Epilogue) -> None:
            operands = lines.over(grouped(x, groups)), matrices(filters, True)
            _shared_program(tile, x.dtype, lines.source(x.address), lines.planar).launch(
                groups * filter_tiles * line_tiles,
                *(*operands, overlap, images_of(y, problem, epilogue), epilogue),
            )

        return convolve


KERNELS = tuple(
    form(tile)
    for form in (InGlobalMemory, InSharedMemory)
    for tile in (tiling.SIMT_128_64, tiling.MMA_128_64, tiling.TF32X3_128_64)
)
