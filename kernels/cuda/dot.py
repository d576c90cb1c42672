"""Products of a matrix by a few vectors, for which any tile would be mostly padding."""

import functools
from typing import NamedTuple

from ..devices import Device
from ..dtypes import accumulator, varied_sum_error
from ..operations import Matmul
from . import costs
from .arrays import GpuArray, chunk
from .base import MatmulKernel, Multiply, exceeds
from .costs import ceil_div
from .elementwise import Epilogue
from .programs import CTYPE, Int, Long, Pointer, Program, Word, instance

_MAX_VECTORS = 4
_WARPS = 8


class Vectors(NamedTuple):
    data: Pointer
    batch_stride: Long
    stride: Long
    step: Long


class Pairs(NamedTuple):
    few: Vectors
    many: Vectors
    result: Pointer
    outputs: Long
    few_count: Long
    many_count: Long
    depth: Word
    few_are_rows: Int


@functools.cache
def _program(dtype: str, width: int) -> Program:
    return Program("dot.cu", instance("Dots", CTYPE[dtype], width), (Pairs, Epilogue), 32 * _WARPS)


def _multiply(a: GpuArray, b: GpuArray, c: GpuArray, epilogue: Epilogue) -> None:
    few_are_rows = c.shape[1] <= c.shape[2]
    both = (a, b.swapaxes(1, 2))[:: 1 if few_are_rows else -1]
    width = chunk(c.dtype)
    if not all(stack.steps[2] == 1 and stack.in_vectors(width) for stack in both):
        width = 1
    few, many = (Vectors(stack.address, *stack.steps) for stack in both)
    counts = both[0].shape[1], both[1].shape[1]
    pairs = Pairs(few, many, c.address, c.size, *counts, a.shape[2], few_are_rows)
    _program(c.dtype, width).launch(ceil_div(c.size, _WARPS), pairs, epilogue)


class Dot(MatmulKernel):
    family = "gemm"

    def declines(self, problem: Matmul, device: Device) -> str | None:
        m, n = problem.m, problem.n
        if min(m, n) > _MAX_VECTORS:
            return f"m or n must be at most {_MAX_VECTORS}"
        if max(m, n) > _MAX_VECTORS and not (problem.trans_b if m <= n else not problem.trans_a):
            return "the larger operand must be contiguous along k"
        return exceeds(device, blocks=ceil_div(problem.batch * m * n, _WARPS))

    def workspace(self, problem: Matmul, device: Device) -> int:
        return 0

    def error(self, problem: Matmul) -> float:
        return varied_sum_error(problem.dtype, problem.k / 32 + chunk(problem.dtype))

    def estimate_ms(self, problem: Matmul, device: Device) -> float:
        # It takes about 32 warps on every multiprocessor to keep memory busy.
        warps = max(problem.batch * problem.m * problem.n, 32 * device.threads)
        flops = 2 * warps * costs.round_up(problem.k + 1, 32 * chunk(problem.dtype))
        return costs.roofline_ms(device, flops, accumulator(problem.dtype), 0.08, problem.nbytes)

    def multiplier(self, problem: Matmul, device: Device) -> Multiply:
        width = chunk(problem.dtype)
        _program(problem.dtype, 1 if problem.k % width else width).load()
        return _multiply


KERNELS = (Dot("dot"),)
