"""float32 as three TF32 products by cuBLAS, which has tensor-core instructions beyond `mma.sync`.

One pass over each operand writes its TF32 heads and its tails. Tail by tail is dropped.
"""

import functools
from typing import NamedTuple

from ..devices import Device
from ..operations import Matmul
from . import costs, cublas
from .arrays import GpuArray, chunk, empty
from .base import MatmulKernel, Multiply
from .costs import ceil_div, round_up
from .elementwise import Block, Epilogue, block_of, finish
from .maths import TF32_ROUNDOFF, TF32X3, truncation
from .programs import Long, Program, instance
from .tiling import Extent

# Tensor cores truncate their sums. So heads are multiplied this much of the depth at a time, and
# the additions to the result, which round, join the parts.
PART_DEPTH = 1024
_LEAST_SIZE = 32
_WIDTH = chunk("float32")


class Splitting(NamedTuple):
    whole: Block
    heads: Block
    tails: Block
    batch: Long
    rows: Long
    columns: Long


@functools.cache
def _split_program(width: int) -> Program:
    return Program("elementwise.cu", instance("Split", width), (Splitting,))


def _split(matrices: GpuArray, transposed: bool) -> tuple[GpuArray, GpuArray]:
    """Heads and tails in the operand's order, with the aligned lines that cuBLAS is fastest on."""
    axis = 1 + transposed
    stored = matrices.swapaxes(1, axis)
    batch, rows, columns = stored.shape
    both = empty((2, batch, rows, round_up(columns, _WIDTH)), "float32")[..., :columns]
    heads, tails = both[0], both[1]
    width = _WIDTH if stored.in_vectors(_WIDTH) else 1
    splitting = Splitting(block_of(stored), block_of(heads), block_of(tails), batch, rows, columns)
    _split_program(width).cover(stored.size // width, splitting)
    return heads.swapaxes(1, axis), tails.swapaxes(1, axis)


def _split_bytes(p: Matmul) -> int:
    stored = ((p.k, p.m) if p.trans_a else (p.m, p.k), (p.n, p.k) if p.trans_b else (p.k, p.n))
    return 2 * 4 * p.batch * sum(rows * round_up(columns, _WIDTH) for rows, columns in stored)


class SplitPrecision(MatmulKernel):
    family = "gemm"
    replays = False
    exact = TF32X3.exact

    def declines(self, problem: Matmul, device: Device) -> str | None:
        if min(problem.m, problem.n, problem.k) < _LEAST_SIZE:
            return f"m, n and k must be at least {_LEAST_SIZE}"
        return TF32X3.declines(problem.dtype, device)

    def workspace(self, problem: Matmul, device: Device) -> int:
        return _split_bytes(problem) + cublas.workspace_bytes(device)

    def arithmetic(self, problem: Matmul) -> str:
        return TF32X3.arithmetic(problem.dtype)

    def error(self, problem: Matmul) -> float:
        part, parts = min(problem.k, PART_DEPTH), ceil_div(problem.k, PART_DEPTH)
        in_tails = 2 * TF32_ROUNDOFF * truncation("tf32", problem.k)
        return TF32X3.error("float32", part + parts) + truncation("tf32", part) + in_tails

    def estimate_ms(self, problem: Matmul, device: Device) -> float:
        extent, parts = Extent.of(problem), ceil_div(problem.k, PART_DEPTH)
        splitting = 2 * costs.pass_ms(device, 0.75 * _split_bytes(problem))
        joining = (parts + 1) * costs.pass_ms(device, 8 * extent.outputs)
        return splitting + 3 * cublas.gemm_ms(device, extent, tf32=True) + joining

    def multiplier(self, problem: Matmul, device: Device) -> Multiply:
        cublas.load()
        _split_program(_WIDTH).load()
        trans = (problem.trans_a, problem.trans_b)

        def multiply(a: GpuArray, b: GpuArray, c: GpuArray, epilogue: Epilogue) -> None:
            (a_heads, a_tails), (b_heads, b_tails) = _split(a, trans[0]), _split(b, trans[1])
            cublas.gemm(a_tails, b_heads, c, trans, tf32=True)
            cublas.gemm(a_heads, b_tails, c, trans, tf32=True, accumulate=True)
            for first in range(0, problem.k, PART_DEPTH):
                part = slice(first, first + PART_DEPTH)
                left, right = a_heads[:, :, part], b_heads[:, part]
                cublas.gemm(left, right, c, trans, tf32=True, accumulate=True)
            finish(c, c, epilogue, 2)

        return multiply


KERNELS = (SplitPrecision(TF32X3.name, "cublas"),)
