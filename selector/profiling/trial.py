"""Random operands for a problem, and a check of every element of a result."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.dtypes import narrow, sum_error, widen
from ...kernels.operations import Conv2d
from ...kernels.operations.conv2d.reference import conv2d_reference
from ...kernels.operations.matmul.reference import matmul_reference
from ...kernels.problems import Problem, Shape

Values = NDArray[Any]

_PROJECTIONS = 2
_OUTLIER = 40  # No projected element may be off by more than this many times the error bound.


@functools.cache
def _pool(dtype: str) -> Values:
    """Operands repeat a prime number of random values, since drawing more costs more than most
    kernels do."""
    return narrow(np.random.default_rng(0).standard_normal(1_000_003), dtype)


def _random(shape: Shape, dtype: str, order: Shape, start: int) -> Values:
    """`order` lists the axes from the outermost in memory."""
    size, pool = math.prod(shape), _pool(dtype)
    values = pool[start : start + size]
    if len(values) < size:
        values = np.resize(np.roll(pool, -start), size)
    return values.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


class Trial:
    """A full float64 reference would cost more than the timing. As in Freivalds's test, results
    are compared after projecting their channels (or columns) on random signs: the reference then
    has only a few filters, and every element still takes part.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, dtype = problem, problem.dtype
        self.weight: Values | None = None
        self.bias: Values | None = None
        if isinstance(problem, Conv2d):
            order = (0, 2, 3, 1) if problem.layout == "nhwc" else (0, 1, 2, 3)
            self.operands = [_random(problem.input, dtype, order, 0)]
            self.weight = _random(problem.weight, dtype, (0, 1, 2, 3), 333_331)
            self.bias = _random(problem.weight[:1], dtype, (0,), 777_767)
            self._expected = self._project_conv(problem, self.weight, self.bias)
            return
        batch, m, n = problem.output
        a_order, b_order = (
            (0, 2, 1) if t else (0, 1, 2) for t in (problem.trans_a, problem.trans_b)
        )
        a = _random((batch, m, problem.k), dtype, a_order, 0)
        b = _random((batch, problem.k, n), dtype, b_order, 333_331)
        self.operands = [a] if problem.constant_b else [a, b]
        self.weight = b if problem.constant_b else None
        self._signs = _signs(n, min(n, _PROJECTIONS))
        self._expected = matmul_reference(a, widen(b) @ self._signs)

    def _project_conv(self, problem: Conv2d, weight: Values, bias: Values) -> Values:
        if problem.max_pool:  # Not linear, so there is no short cut.
            return conv2d_reference(problem, self.operands[0], weight, bias)
        groups, width = problem.groups, problem.weight[0] // problem.groups
        self._signs = _signs(width, min(width, _PROJECTIONS))
        filters, offsets = (
            (self._signs.T @ widen(array).reshape(groups, width, -1)).reshape(-1, *array.shape[1:])
            for array in (weight, bias)
        )
        fewer = dataclasses.replace(problem, weight=filters.shape)
        return conv2d_reference(fewer, self.operands[0], filters, offsets)

    def nan(self) -> Values:
        """To fill a result with beforehand, so that an element that a kernel leaves out shows."""
        return narrow(np.array([np.nan]), self.problem.dtype)

    def _project(self, result: Values) -> Values:
        problem, values = self.problem, widen(result)
        if not isinstance(problem, Conv2d):
            return np.asarray(values @ self._signs)
        if problem.max_pool:
            return values
        n, _, height, width = values.shape
        if len(self._signs) == 1:
            return np.asarray(values * self._signs[0, 0])
        grouped = values.reshape(n, problem.groups, -1, height * width)
        return np.asarray(self._signs.T @ grouped).reshape(n, -1, height, width)

    def error(self, result: Values) -> tuple[float, float]:
        """The relative L2 error, and the largest error of an element on the same scale."""
        with np.errstate(all="ignore"):
            wrong = np.abs(self._project(result) - self._expected)
            return math.sqrt(np.mean(wrong**2)) / self._scale, float(wrong.max()) / self._scale

    @functools.cached_property
    def _scale(self) -> float:
        """A handful of outputs may all cancel by chance, so their expected size is the least."""
        size = math.sqrt(np.mean(self._expected**2))
        if self._expected.size > 1000:
            return size
        width = 1 if getattr(self.problem, "max_pool", False) else len(self._signs)
        return max(size, math.sqrt(self.problem.depth * width))

    def verdict(self, result: Values, bound: float) -> tuple[float | None, str | None]:
        """The error, and what is wrong with the result if it breaks the kernel's own bound."""
        error, largest = self.error(result)
        # In float64 the check's own sums round as much as the kernel's do.
        bound += sum_error("float64", self.problem.depth + max(self.problem.output[1:3]))
        if not math.isfinite(error):
            return None, "wrong result: it holds NaN or infinity"
        if error > bound * (2 + 8 / math.sqrt(self._expected.size)):
            return error, f"wrong result: error {error:.1e}, against a bound of {bound:.1e}"
        if largest > 2 * _OUTLIER * bound:
            return error, f"wrong result: an element is off by {largest:.1e}"
        return error, None


def _signs(rows: int, columns: int) -> Values:
    return np.random.default_rng(1).choice([-1.0, 1.0], (rows, columns))
