"""Launches gemm.cu, for products and for convolutions."""

import dataclasses
import functools
from typing import Any, NamedTuple

from ..devices import Device
from ..dtypes import ITEMSIZE, accumulator
from ..operations import Matmul
from . import costs
from .arrays import GpuArray, chunk, empty, quad
from .base import exceeds
from .costs import ceil_div, round_up
from .elementwise import NO_EPILOGUE, Epilogue, finish, finish_ms
from .maths import MMA, SIMT, TF32, TF32X3, Math
from .programs import CTYPE, Divisor, Int, Long, Pointer, Program, Word, divisor, instance

_MIN_STEPS_PER_PART = 4
_MAX_PARTS = 128
LONGEST_PART = 2**16
"""A split sum has no longer part, which keeps float32 in the default budget at any depth."""


class Matrices(NamedTuple):
    data: Pointer
    batch_stride: Long
    line_stride: Long
    outer_size: Word


class Partition(NamedTuple):
    rows: Word
    columns: Word
    depth: Word
    row_tiles: Word
    column_tiles: Word
    batches: Word
    part_depth: Word


class Destination(NamedTuple):
    data: Pointer
    part_stride: Long
    batch_stride: Long
    row_stride: Long
    plane_stride: Long
    plane: Divisor
    bias_stride: Int
    bias_by_row: Int
    aligned: Int
    raw: Int


class Source(NamedTuple):
    """A Source of tile.cuh: its C++ type, and the record that it reads."""

    type: str
    record: Any
    depth_major: bool
    aligned: bool = False


class Extent(NamedTuple):
    """The sizes of a batch of products."""

    batch: int
    rows: int
    columns: int
    depth: int
    dtype: str

    @classmethod
    def of(cls, problem: Matmul) -> "Extent":
        return cls(problem.batch, problem.m, problem.n, problem.k, problem.dtype)

    @property
    def outputs(self) -> int:
        return self.batch * self.rows * self.columns


class Target(NamedTuple):
    """Where products go: `result`, dense in some order, seen as (batch, row, planes, plane)."""

    result: GpuArray
    channel_axis: int
    view: GpuArray
    bias_stride: int = 0
    bias_by_row: bool = False


def matrix_source(dtype: str, depth_major: bool, aligned: bool) -> Source:
    kind = instance("MatrixSource", CTYPE[dtype], depth_major, aligned)
    return Source(kind, Matrices, depth_major, aligned)


def matrices(operand: GpuArray, depth_major: bool) -> Matrices:
    """`operand` is (batch, outer, depth)."""
    batch, outer, depth = operand.steps
    return Matrices(operand.address, batch, outer if depth_major else depth, operand.shape[1])


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block's tile of the result, its warps' tiles, and the ring of operand tiles."""

    math: Math
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    depth_bytes: int
    stages: int
    resident: int = 1
    """The blocks that share a multiprocessor, if no operand has to pass through registers."""

    @property
    def variant(self) -> tuple[str, str]:
        return self.math.name, f"{self.rows}x{self.columns}"

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @functools.cached_property
    def transposed(self) -> "Tiling":
        return dataclasses.replace(self, rows=self.columns, columns=self.rows)

    def depth(self, dtype: str) -> int:
        return self.depth_bytes // ITEMSIZE[dtype]

    def shared_bytes(self, dtype: str, a_depth_major: bool, b_depth_major: bool) -> int:
        def tile(outer: int, depth_major: bool) -> int:
            if depth_major:
                return outer * (self.depth_bytes + 16)
            return self.depth(dtype) * (
                outer * ITEMSIZE[dtype] + (32 if dtype == "float32" else 16)
            )

        ring = self.stages * (tile(self.rows, a_depth_major) + tile(self.columns, b_depth_major))
        return max(ring, self.warp_rows * (self.columns + 8) * ITEMSIZE[accumulator(dtype)])

    def tiles(self, extent: Extent) -> int:
        across = ceil_div(extent.columns, self.columns)
        return extent.batch * ceil_div(extent.rows, self.rows) * across

    def parts(self, extent: Extent, device: Device) -> int:
        """Into how many parts to split the depth, to give each multiprocessor two blocks."""
        steps = ceil_div(extent.depth, self.depth(extent.dtype))
        wanted = 2 * device.threads // max(1, self.tiles(extent))
        parts = min(wanted, steps // _MIN_STEPS_PER_PART, _MAX_PARTS)
        parts = max(parts, ceil_div(extent.depth, LONGEST_PART))
        return 1 if parts < 2 else ceil_div(steps, ceil_div(steps, parts))

    def declines(
        self, extent: Extent, device: Device, depth_major: tuple[bool, bool], split: bool = False
    ) -> str | None:
        if reason := self.math.declines(extent.dtype, device):
            return reason
        if extent.dtype == "float64" and self.warp_columns > 32 and self.threads < 256:
            return "in float64, a thread's sums and operands would not fit its registers"
        parts = self.parts(extent, device) if split else 1
        if split and parts == 1:
            return "it is for a long sum with too few tiles to fill the GPU"
        shared_bytes = self.shared_bytes(extent.dtype, *depth_major)
        return exceeds(device, shared_bytes, self.tiles(extent) * parts)

    def error(self, dtype: str, depth: int, split: bool = False) -> float:
        if split and depth > LONGEST_PART:
            depth = LONGEST_PART + ceil_div(depth, LONGEST_PART)
        return self.math.error(dtype, depth)

    def estimate_ms(self, extent: Extent, device: Device, nbytes: int, parts: int = 1) -> float:
        depth = round_up(ceil_div(extent.depth, parts), self.depth(extent.dtype))
        area = self.rows * self.columns
        flops = 2 * costs.whole_waves(device, self.tiles(extent) * parts) * area * depth
        share = self.math.share * min(1.0, area / 128**2) ** 0.25
        products = costs.roofline_ms(device, flops, self.math.unit(extent.dtype), share, nbytes)
        return products + finish_ms(device, parts, extent.outputs)

    def launch(
        self,
        program: Program,
        operands: tuple[Any, Any],
        extent: Extent,
        target: Target,
        epilogue: Epilogue,
        parts: int = 1,
    ) -> None:
        """Sums are stored unfinished if they are parts, or if the result has the type of sums."""
        result, view, step = target.result, target.view, self.depth(extent.dtype)
        sums = result if parts == 1 else empty((parts, result.size), accumulator(extent.dtype))
        raw = parts > 1 or result.dtype != extent.dtype
        width = quad(extent.dtype)
        aligned = view.in_vectors(width) and epilogue.residual % (width * view.itemsize) == 0
        batch_stride, row_stride, plane_stride, _ = view.steps
        destination = Destination(
            sums.address, result.size, batch_stride, row_stride, plane_stride,
            divisor(view.shape[3]), target.bias_stride, target.bias_by_row, aligned, raw,
        )  # fmt: skip
        partition = Partition(
            extent.rows, extent.columns, extent.depth, ceil_div(extent.rows, self.rows),
            ceil_div(extent.columns, self.columns), extent.batch,
            round_up(ceil_div(extent.depth, parts), step),
        )  # fmt: skip
        fused = NO_EPILOGUE if raw else epilogue
        program.launch(self.tiles(extent) * parts, *operands, partition, destination, fused)
        if parts > 1:
            finish(result, sums, epilogue, target.channel_axis)

    def matrix_program(self, dtype: str, trans_a: bool, trans_b: bool, aligned: bool) -> Program:
        a, b = (matrix_source(dtype, major, aligned) for major in (not trans_a, trans_b))
        return gemm_program(self, dtype, a, b)

    def multiply(
        self,
        a: GpuArray,
        b: GpuArray,
        c: GpuArray,
        epilogue: Epilogue,
        trans: tuple[bool, bool] = (False, False),
        parts: int = 1,
    ) -> None:
        """c = epilogue(a b), for stacks of matrices as a Runner gets them."""
        trans_a, trans_b = trans
        width = chunk(a.dtype)
        aligned = a.in_vectors(width, 2 - trans_a) and b.in_vectors(width, 2 - trans_b)
        self.launch(
            self.matrix_program(a.dtype, trans_a, trans_b, aligned),
            (matrices(a, not trans_a), matrices(b.swapaxes(1, 2), trans_b)),
            Extent(c.shape[0], c.shape[1], c.shape[2], a.shape[2], a.dtype),
            Target(c, 2, c[:, :, None]),
            epilogue,
            parts,
        )


@functools.cache
def gemm_program(t: Tiling, dtype: str, a: Source, b: Source, file: str = "gemm.cu") -> Program:
    sizes = (t.rows, t.columns, t.depth(dtype), t.warp_rows, t.warp_columns, t.stages)
    return Program(
        file,
        instance("Gemm", CTYPE[dtype], t.math.product, *sizes, a.type, b.type),
        (a.record, b.record, Partition, Destination, Epilogue),
        t.threads,
        t.shared_bytes(dtype, a.depth_major, b.depth_major),
        resident=t.resident if a.aligned and b.aligned else 1,
    )


def parts_bytes(parts: int, elements: int, dtype: str) -> int:
    """The workspace of a sum that is split into parts."""
    return 0 if parts == 1 else parts * elements * ITEMSIZE[accumulator(dtype)]


SIMT_128 = Tiling(SIMT, 128, 128, 32, 64, 64, 2)
SIMT_128_64 = Tiling(SIMT, 128, 64, 32, 64, 64, 2)
SIMT_64 = Tiling(SIMT, 64, 64, 32, 32, 64, 3)
SIMT_32 = Tiling(SIMT, 32, 32, 16, 32, 64, 3)
MMA_256 = Tiling(MMA, 128, 256, 64, 64, 64, 3)
MMA_128 = Tiling(MMA, 128, 128, 64, 32, 64, 3, resident=2)
MMA_128_64 = Tiling(MMA, 128, 64, 64, 32, 64, 3)
MMA_64 = Tiling(MMA, 64, 64, 32, 32, 128, 3)
MMA_32 = Tiling(MMA, 32, 32, 16, 32, 64, 2)
TF32_128 = Tiling(TF32, 128, 128, 64, 32, 64, 4, resident=2)
TF32_64 = Tiling(TF32, 64, 64, 32, 32, 128, 3)
TF32X3_128 = Tiling(TF32X3, 128, 128, 64, 32, 64, 4)
TF32X3_128_64 = Tiling(TF32X3, 128, 64, 64, 32, 64, 3)
TF32X3_64 = Tiling(TF32X3, 64, 64, 32, 32, 128, 3)
