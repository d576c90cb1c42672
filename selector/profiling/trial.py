"""Random operands for a problem, and a check of every element of a result."""

import functools
import math

import numpy as np

from ...kernels.dtypes import narrow, varied_sum_error, widen
from ...kernels.operations import OPERATIONS
from ...kernels.problems import Operand, Problem, Values

_APART = 333_331  # Between the places in the pool where operands start.
_OUTLIER = 40  # No projected element may be off by more than this many times the error bound.


@functools.cache
def _pool(dtype: str) -> Values:
    """Operands repeat a prime number of random values, since drawing more costs more than most
    kernels do."""
    return narrow(np.random.default_rng(0).standard_normal(1_000_003), dtype)


def _random(operand: Operand, index: int) -> Values:
    shape, pool = operand.shape, _pool(operand.dtype)
    order = operand.order or range(len(shape))
    size, start = math.prod(shape), index * _APART % len(pool)
    values = pool[start : start + size]
    if len(values) < size:
        values = np.resize(np.roll(pool, -start), size)
    return values.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


class Trial:
    def __init__(self, problem: Problem) -> None:
        self.problem, operation = problem, OPERATIONS[problem.op]
        used = [o for o in problem.operands if not o.optional or o.name in operation.timed_options]
        arrays = {operand.name: _random(operand, index) for index, operand in enumerate(used)}
        self._expected, self._project, width = operation.projection(problem, arrays)
        self._typical = operation.typical_size(problem) * math.sqrt(width)
        self.bias = arrays.get("bias")
        weights = (arrays[o.name] for o in used if o.constant and o.name != "bias")
        self.weight = next(weights, None)
        self.operands = [arrays[operand.name] for operand in used if not operand.constant]
        """What a call of the plan takes, in order."""

    def nan(self) -> Values:
        """To fill a result with beforehand, so that an element that a kernel leaves out shows."""
        return narrow(np.array([np.nan]), self.problem.result.dtype)

    def error(self, result: Values) -> tuple[float, float]:
        """The relative L2 error, and the largest error of an element on the same scale."""
        with np.errstate(all="ignore"):
            wrong = np.abs(self._project(widen(result)) - self._expected)
            return math.sqrt(np.mean(wrong**2)) / self._scale, float(wrong.max()) / self._scale

    @functools.cached_property
    def _scale(self) -> float:
        """A handful of outputs may all cancel by chance, so their expected size is the least."""
        size = math.sqrt(np.mean(self._expected**2))
        return size if self._expected.size > 1000 else max(size, self._typical)

    def verdict(self, result: Values, bound: float) -> tuple[float | None, str | None]:
        """The error, and what is wrong with the result if it breaks the kernel's own bound."""
        error, largest = self.error(result)
        # In float64 the check's own sums round as much as the kernel's do.
        bound += varied_sum_error(
            "float64", self.problem.depth + max(self.problem.output[1:], default=0)
        )
        if not math.isfinite(error):
            return None, "wrong result: it holds NaN or infinity"
        if error > bound * (2 + 8 / math.sqrt(self._expected.size)):
            return error, f"wrong result: error {error:.1e}, against a bound of {bound:.1e}"
        if largest > 2 * _OUTLIER * bound:
            return error, f"wrong result: an element is off by {largest:.1e}"
        return error, None
