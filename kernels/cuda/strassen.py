"""Strassen's algorithm and Winograd's form of it, depth first over cuBLAS.

A level halves m, n and k, and keeps three temporaries: X and Y for sums of A's and of B's quarters,
and P for a product. What does not divide evenly is peeled off and left to cuBLAS.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

from ..devices import Device
from ..dtypes import ITEMSIZE, varied_sum_error
from ..operations import Matmul
from . import costs, cublas
from .arrays import GpuArray, chunk, empty
from .base import MatmulKernel, Multiply
from .elementwise import Block, Epilogue, block_of, finish
from .programs import CTYPE, Int, Long, Program, instance
from .tiling import Extent

_MAX_TERMS, _MAX_TOTALS = 5, 3
_LEAST_LEAF = 16

# A step is one product, or one pass whose sums, between commas, all read the old values.
_SCHEDULES = {
    "classic": """
        X = A11 + A22; Y = B11 + B22; C11 = X * Y
        X = A21 + A22; C21 = X * B11
        Y = B12 - B22; C12 = A11 * Y
        X = A21 - A11; Y = B11 + B12; C22 = X * Y
        Y = B21 - B11; P = A22 * Y
        C22 = C11 - C21 + C12 + C22, C11 = C11 + P, C21 = C21 + P
        X = A11 + A12; P = X * B22; C11 = C11 - P, C12 = C12 + P
        X = A12 - A22; Y = B21 + B22; P = X * Y; C11 = C11 + P
    """,
    "winograd": """
        X = A11 - A21; Y = B22 - B12; C21 = X * Y
        X = A21 + A22; Y = B12 - B11; C22 = X * Y
        X = X - A11; Y = B22 - Y; C12 = X * Y
        X = A12 - X; C11 = X * B22
        P = A11 * B11
        C12 = P + C12 + C22 + C11, C21 = P + C12 + C21, C22 = P + C12 + C21 + C22
        Y = Y - B21; C11 = A22 * Y; C21 = C21 - C11
        C11 = A12 * B21; C11 = C11 + P
    """,
}

# How much a level multiplies the error of the products below it.
_AMPLIFICATION = {"classic": 2.2, "winograd": 3.2}


class Combination(NamedTuple):
    terms: Annotated[Sequence[Block], _MAX_TERMS]
    totals: Annotated[Sequence[Block], _MAX_TOTALS]
    signs: Annotated[Sequence[Int], _MAX_TOTALS * _MAX_TERMS]
    term_count: Int
    total_count: Int
    batch: Long
    rows: Long
    columns: Long


class Step(NamedTuple):
    totals: list[str]
    terms: list[str]
    signs: list[int] | None
    """None for a product."""


def _step(text: str) -> Step:
    totals, sums = zip(*(part.strip().split(" = ") for part in text.split(",")), strict=True)
    if "*" in text:
        return Step(list(totals), sums[0].split(" * "), None)
    signed = [re.findall(r"([+-]) (\w+)", f"+ {terms}") for terms in sums]
    terms = list(dict.fromkeys(name for row in signed for _, name in row))
    signs = [0] * (_MAX_TOTALS * _MAX_TERMS)
    for i, row in enumerate(signed):
        for sign, name in row:
            signs[i * _MAX_TERMS + terms.index(name)] = int(f"{sign}1")
    return Step(list(totals), terms, signs)


@functools.cache
def _steps(form: str) -> list[Step]:
    return [_step(text) for text in re.split(r"[;\n]", _SCHEDULES[form].strip())]


@functools.cache
def _combine_program(dtype: str, width: int) -> Program:
    return Program("elementwise.cu", instance("Combine", CTYPE[dtype], width), (Combination,))


def _combine(step: Step, signs: list[int], stored: Mapping[str, GpuArray]) -> None:
    def blocks(names: list[str], length: int) -> list[Block]:
        found = [block_of(stored[name]) for name in names]
        return found + [Block(0, 0, 0)] * (length - len(names))

    first = stored[step.totals[0]]
    width = chunk(first.dtype)
    if not all(stored[name].in_vectors(width) for name in step.totals + step.terms):
        width = 1
    operands = blocks(step.terms, _MAX_TERMS), blocks(step.totals, _MAX_TOTALS)
    batch, rows, columns = first.shape
    counts = len(step.terms), len(step.totals)
    combination = Combination(*operands, signs, *counts, batch, rows, columns)
    _combine_program(first.dtype, width).cover(first.size // width, combination)


class Strassen(MatmulKernel):
    family = "strassen"
    replays = False
    exact = False

    def __init__(self, form: str, levels: int) -> None:
        super().__init__(form, f"l{levels}")
        self._form, self._levels = form, levels

    def _halved(self, problem: Matmul, level: int) -> Extent:
        """The products at `level`. Those at the last are whole chunks wide, which cuBLAS likes."""
        unit = chunk(problem.dtype) << self._levels
        m, n, k = (size // unit * unit >> level for size in (problem.m, problem.n, problem.k))
        return Extent(problem.batch, m, n, k, problem.dtype)

    def _temporaries(self, problem: Matmul, level: int) -> dict[str, int]:
        batch, m, n, k, dtype = self._halved(problem, level)
        areas = {"X": m * k, "Y": k * n, "P": m * n}
        return {name: batch * area * ITEMSIZE[dtype] for name, area in areas.items()}

    def declines(self, problem: Matmul, device: Device) -> str | None:
        if problem.dtype not in ("float32", "float64"):
            return f"sums of {problem.dtype} operands would be rounded too coarsely"
        if min(problem.m, problem.n, problem.k) < (least := _LEAST_LEAF << self._levels):
            return f"m, n and k must be at least {least}"
        return None

    def workspace(self, problem: Matmul, device: Device) -> int:
        levels = range(1, self._levels + 1)
        temporaries = sum(sum(self._temporaries(problem, level).values()) for level in levels)
        return temporaries + cublas.workspace_bytes(device)

    def error(self, problem: Matmul) -> float:
        amplification = _AMPLIFICATION[self._form] ** self._levels
        return varied_sum_error(problem.dtype, problem.k >> self._levels, amplification)

    def estimate_ms(self, problem: Matmul, device: Device) -> float:
        total: float = 7**self._levels * cublas.gemm_ms(device, self._halved(problem, self._levels))
        for level in range(1, self._levels + 1):
            nbytes = self._temporaries(problem, level)
            for totals, terms, signs in _steps(self._form):
                if signs is not None:
                    moved = len(totals + terms) * nbytes.get(totals[0], nbytes["P"])
                    total += 7 ** (level - 1) * costs.pass_ms(device, moved)
        core = self._halved(problem, 0)
        edges = sum(a != b for a, b in zip(core, Extent.of(problem), strict=True))
        return total + edges * costs.pass_ms(device, problem.nbytes)

    def multiplier(self, problem: Matmul, device: Device) -> Multiply:
        cublas.load()
        _combine_program(problem.dtype, chunk(problem.dtype)).load()
        _, m, n, k, _ = self._halved(problem, 0)
        trans = (problem.trans_a, problem.trans_b)

        def multiply(a: GpuArray, b: GpuArray, c: GpuArray, epilogue: Epilogue) -> None:
            self._recurse(a[:, :m, :k], b[:, :k, :n], c[:, :m, :n], trans, self._levels)
            if k < problem.k:
                cublas.gemm(a[:, :m, k:], b[:, k:, :n], c[:, :m, :n], trans, accumulate=True)
            if n < problem.n:
                cublas.gemm(a[:, :m], b[:, :, n:], c[:, :m, n:], trans)
            if m < problem.m:
                cublas.gemm(a[:, m:], b, c[:, m:], trans)
            finish(c, c, epilogue, 2)

        return multiply

    def _recurse(
        self, a: GpuArray, b: GpuArray, c: GpuArray, trans: tuple[bool, bool], levels: int
    ) -> None:
        if levels == 0:
            cublas.gemm(a, b, c, trans)
            return
        # Sums walk each matrix as it is stored, so a temporary is transposed if its operand is.
        logical: dict[str, GpuArray] = {}
        stored: dict[str, GpuArray] = {}
        for names, whole, transposed in zip(
            ("AX", "BY", "CP"), (a, b, c), (*trans, 0), strict=True
        ):
            rows, columns, axis = whole.shape[1] // 2, whole.shape[2] // 2, 1 + transposed
            for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
                name = f"{names[0]}{i + 1}{j + 1}"
                logical[name] = whole[:, i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
                stored[name] = logical[name].swapaxes(1, axis)
            stored[names[1]] = empty(stored[name].shape, whole.dtype)
            logical[names[1]] = stored[names[1]].swapaxes(1, axis)
        for step in _steps(self._form):
            if step.signs is None:
                left, right, product = (logical[name] for name in step.terms + step.totals)
                self._recurse(left, right, product, trans, levels - 1)
            else:
                _combine(step, step.signs, stored)


KERNELS = tuple(Strassen(form, levels) for form in _SCHEDULES for levels in (1, 2))
