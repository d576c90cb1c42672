"""Convolution as a tiled product that gathers its windows straight from the input."""

import dataclasses
import math

from ..devices import Device
from ..operations import Conv2d
from . import tiling
from .arrays import GpuArray
from .convolution import ConvKernel, Convolve, is_planar
from .elementwise import Epilogue
from .programs import Program
from .snapshots import Weights
from .tiling import Extent, Target, Tiling, gemm_program, matrices, matrix_source
from .windows import Sliding, extent_of, grouped

_MAX_STEM_CHANNELS = 4
_GATHER_COST = 1.25  # What estimates assume for loading by elements, against whole chunks.


@dataclasses.dataclass(frozen=True)
class WindowProduct:
    """Windows by filters, or for a planar result filters by windows: its rows are contiguous."""

    tile: Tiling
    sliding: Sliding
    planar: bool

    @property
    def _turned(self) -> Tiling:
        return self.tile.transposed if self.planar else self.tile

    def program(self, address: int = 0) -> Program:
        dtype = self.sliding.dtype
        sources = (self.sliding.source(address), matrix_source(dtype, True, True))
        a, b = sources[::-1] if self.planar else sources
        return gemm_program(self._turned, dtype, a, b, "implicit_gemm.cu")

    def run(
        self, x: GpuArray, filters: GpuArray, y: GpuArray, epilogue: Epilogue, parts: int = 1
    ) -> None:
        """`x` is grouped, and `filters` is a filter matrix."""
        windows, (groups, width, _) = self.sliding.over(x), filters.shape
        images, channels, height, row = y.shape
        plane, size = height * row, y.itemsize
        operands, sizes = (windows, matrices(filters, True)), (windows.count, width)
        if self.planar:
            operands, sizes = operands[::-1], sizes[::-1]  # type: ignore[assignment]
            axes = [(groups, width * plane), (width, plane), (images, channels * plane), (plane, 1)]
        else:
            axes = [(groups, width), (windows.count, channels), (1, 0), (width, 1)]
        view = y.view([(count, step * size) for count, step in axes])
        extent = Extent(groups, *sizes, self.sliding.depth, y.dtype)
        target = Target(y, 1, view, width, self.planar)
        self._turned.launch(self.program(x.address), operands, extent, target, epilogue, parts)


class ImplicitGemm(ConvKernel):
    """Its name gives the tile as pixels by filters."""

    family = "implicit_gemm"
    _split = False
    _dense = False

    def __init__(self, tile: Tiling, *form: str) -> None:
        super().__init__(*form, *tile.variant)
        self._tiling, self.exact = tile, tile.math.exact

    def _extent(self, problem: Conv2d) -> Extent:
        return extent_of(problem, Sliding.of(problem, self._dense).depth)

    def _parts(self, problem: Conv2d, device: Device) -> int:
        return self._tiling.parts(self._extent(problem), device) if self._split else 1

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        return self._tiling.declines(self._extent(problem), device, (True, True), self._split)

    def scratch(self, problem: Conv2d, device: Device) -> int:
        outputs = math.prod(problem.unpooled)
        return tiling.parts_bytes(self._parts(problem, device), outputs, problem.dtype)

    def arithmetic(self, problem: Conv2d) -> str:
        return self._tiling.math.arithmetic(problem.dtype)

    def error(self, problem: Conv2d) -> float:
        return self._tiling.error(problem.dtype, self._extent(problem).depth, self._split)

    def convolution_ms(self, problem: Conv2d, device: Device) -> float:
        extent, parts = self._extent(problem), self._parts(problem, device)
        gathering = 1.0 if Sliding.of(problem).is_aligned() else _GATHER_COST
        return gathering * self._tiling.estimate_ms(extent, device, problem.nbytes, parts)

    def convolver(self, problem: Conv2d, device: Device, weights: Weights) -> Convolve:
        sliding, groups = Sliding.of(problem, self._dense), problem.groups
        product = WindowProduct(self._tiling, sliding, is_planar(problem))
        product.program().load()
        filters, parts = sliding.filter_matrix(weights, groups), self._parts(problem, device)
        return lambda x, y, epilogue: product.run(grouped(x, groups), filters, y, epilogue, parts)


class SplitK(ImplicitGemm):
    """For small batches and deep layers, whose few tiles leave most of the GPU idle."""

    _split = True

    def __init__(self, tile: Tiling) -> None:
        super().__init__(tile, "split_k")


class Stem(ImplicitGemm):
    """For a network's first layer. Its taps are packed, since their channels fill no chunk."""

    _dense = True

    def __init__(self, tile: Tiling) -> None:
        super().__init__(tile, "stem")

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        if problem.input[1] > _MAX_STEM_CHANNELS:
            return f"it is for inputs of at most {_MAX_STEM_CHANNELS} channels"
        return super().refuses(problem, device)


KERNELS = (
    ImplicitGemm(tiling.SIMT_128),
    ImplicitGemm(tiling.SIMT_128_64),
    ImplicitGemm(tiling.MMA_128),
    ImplicitGemm(tiling.MMA_128_64),
    ImplicitGemm(tiling.TF32_128),
    ImplicitGemm(tiling.TF32X3_128),
    ImplicitGemm(tiling.TF32X3_128_64),
    SplitK(tiling.SIMT_64),
    SplitK(tiling.MMA_64),
    SplitK(tiling.TF32X3_64),
    Stem(tiling.SIMT_128_64),
    Stem(tiling.MMA_128_64),
    Stem(tiling.TF32X3_128_64),
)
