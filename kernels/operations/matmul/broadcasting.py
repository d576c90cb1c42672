"""The shapes of `numpy.matmul`: vectors count as matrices, and leading axes broadcast."""

import functools
import itertools
import math
from typing import NamedTuple

from ...errors import OperandError
from ...problems import Shape


class Broadcast(NamedTuple):
    """Two arrays as a stack of products of (m, k) by (k, n) matrices."""

    m: int
    n: int
    k: int
    stack: Shape
    """The leading axes, to which those of both operands broadcast."""
    left: Shape
    right: Shape
    """What to reshape each operand to, so that it ends in a matrix."""
    output: Shape
    """The shape that `numpy.matmul` returns."""

    @property
    def batch(self) -> int:
        return math.prod(self.stack)

    @property
    def shares_b(self) -> bool:
        return math.prod(self.right[:-2]) == 1

    def folded(self) -> "Broadcast":
        """The products of a stack that `shares_b` as one tall product."""
        m, n, k = self.batch * self.m, self.n, self.k
        return Broadcast(m, n, k, (), (m, k), (k, n), self.output)

    @property
    def folds_a(self) -> bool:
        """Whether the stack shares `a`, and is quicker as one product: the columns of every `b` as
        the rows of a tall matrix, times `a` transposed.

        With more than one column each, `b` and the result must be transposed too. That pays only
        for a few columns and a large `a`, which every product would read anew.
        """
        if self.batch < 2 or math.prod(self.left[:-2]) > 1:
            return False
        return self.n == 1 or (0 < self.n <= 32 and min(self.m, self.k) >= 512)


@functools.lru_cache(256)
def broadcast(a: Shape, b: Shape) -> Broadcast:
    """Raises OperandError if arrays of these shapes cannot be multiplied."""

    def reject(rule: str) -> OperandError:
        return OperandError(f"cannot multiply shapes {a} and {b}: {rule}")

    if not a or not b:
        raise reject("each operand needs at least one axis")
    left, right = a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)
    (m, k), (depth, n) = left[-2:], right[-2:]
    if k != depth:
        raise reject(f"a has {k} columns, but b has {depth} rows")
    # NumPy's own function refuses shapes that are too large to allocate, and files may name such.
    pairs = list(itertools.zip_longest(left[-3::-1], right[-3::-1], fillvalue=1))[::-1]
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise reject("their leading axes do not broadcast")
    stack = tuple(of_b if of_a == 1 else of_a for of_a, of_b in pairs)
    return Broadcast(
        m, n, k, stack, left, right, (*stack, *[m] * (len(a) > 1), *[n] * (len(b) > 1))
    )
