"""Tiled matrix products: many blocks to a matrix, with the depth whole or split."""

from ..devices import Device
from ..operations import Matmul
from . import tiling
from .arrays import chunk
from .base import MatmulKernel, Multiply
from .tiling import Extent, Tiling


class Gemm(MatmulKernel):
    family = "gemm"
    _split = False

    def __init__(self, tile: Tiling, *form: str) -> None:
        super().__init__(*form, *tile.variant)
        self._tiling, self.exact = tile, tile.math.exact

    def _parts(self, problem: Matmul, device: Device) -> int:
        return self._tiling.parts(Extent.of(problem), device) if self._split else 1

    def declines(self, problem: Matmul, device: Device) -> str | None:
        depth_major = (not problem.trans_a, problem.trans_b)
        return self._tiling.declines(Extent.of(problem), device, depth_major, self._split)

    def workspace(self, problem: Matmul, device: Device) -> int:
        parts = self._parts(problem, device)
        return tiling.parts_bytes(parts, Extent.of(problem).outputs, problem.dtype)

    def arithmetic(self, problem: Matmul) -> str:
        return self._tiling.math.arithmetic(problem.dtype)

    def error(self, problem: Matmul) -> float:
        return self._tiling.error(problem.dtype, problem.k, self._split)

    def estimate_ms(self, problem: Matmul, device: Device) -> float:
        parts = self._parts(problem, device)
        return self._tiling.estimate_ms(Extent.of(problem), device, problem.nbytes, parts)

    def multiplier(self, problem: Matmul, device: Device) -> Multiply:
        tile, parts = self._tiling, self._parts(problem, device)
        trans = (problem.trans_a, problem.trans_b)
        lines = (problem.m if trans[0] else problem.k, problem.k if trans[1] else problem.n)
        aligned = all(length % chunk(problem.dtype) == 0 for length in lines)
        tile.matrix_program(problem.dtype, *trans, aligned).load()
        return lambda a, b, c, epilogue: tile.multiply(a, b, c, epilogue, trans, parts)


class Grid(Gemm):
    """Small tiles, which waste little on a batch of middling matrices."""

    family = "batched"

    def __init__(self, tile: Tiling) -> None:
        super().__init__(tile, "grid")


class SplitK(Gemm):
    """For few tiles and a long depth: blocks sum parts of it, and a second pass adds them up."""

    family = "batched"
    _split = True

    def __init__(self, tile: Tiling) -> None:
        super().__init__(tile, "split_k")


KERNELS = (
    Gemm(tiling.SIMT_128),
    Gemm(tiling.SIMT_64),
    Gemm(tiling.MMA_256),
    Gemm(tiling.MMA_128),
    Gemm(tiling.MMA_64),
    Gemm(tiling.TF32_128),
    Gemm(tiling.TF32_64),
    Gemm(tiling.TF32X3_128),
    Gemm(tiling.TF32X3_64),
    Grid(tiling.SIMT_32),
    Grid(tiling.MMA_32),
    SplitK(tiling.SIMT_32),
    SplitK(tiling.MMA_64),
    SplitK(tiling.TF32X3_64),
)
