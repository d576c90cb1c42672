"""Spells an einsum of two operands as a stack of matrix products."""

import itertools
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._calls import example, hints

_TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
_TWO_TERMS = re.compile(f"{_TERM},{_TERM}->{_TERM}")
_UNNAMED = "0123456789"  # Labels for the axes of an ellipsis, which are aligned at the right.


def as_product(equation: str, a: Tensor, b: Tensor) -> Callable[[Any, Any], Any] | None:
    """A function of two proxies that gives the einsum's values in its layout, if there is one."""
    if not (terms := _labels(equation, a.ndim, b.ndim)):
        return None
    left, right, result = terms
    shared = set(left) & set(right)
    stack = [label for label in result if label in shared]
    summed = [label for label in left if label in shared and label not in result]
    free = [label for label in result if label not in shared]
    sides = [list(side) for _, side in itertools.groupby(free, left.__contains__)]
    if not summed or len(sides) != 2:
        return None
    # PyTorch takes first the operand whose axes come first, which decides the result's layout.
    if swapped := free[0] in right:
        a, b, left, right = b, a, right, left
    rows, columns = sides
    if [sorted(stack + side + summed) for side in sides] != [sorted(left), sorted(right)]:
        return None
    for label in shared:
        sizes = hints((a.shape[left.index(label)], b.shape[right.index(label)]))
        if 1 in sizes and (label in summed or sizes[0] != sizes[1]):  # An einsum broadcasts it.
            return None

    def product(a: Any, b: Any) -> Any:
        a, b = (b, a) if swapped else (a, b)
        y = _matrices(a, left, stack, rows, summed) @ _matrices(b, right, stack, summed, columns)
        if len(rows + columns) > 2:
            sizes = _sizes(a, left, stack + rows) + _sizes(b, right, columns)
            y = y.reshape(sizes)
        return y.permute(*map((stack + free).index, result))

    return product


def _labels(equation: str, *ranks: int) -> list[str] | None:
    """One for each axis of the operands and of the result."""
    if not (match := _TWO_TERMS.fullmatch(equation.replace(" ", ""))):
        return None
    terms = match.groups()
    unnamed = [
        rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=False)
    ]
    if max(unnamed) > len(_UNNAMED):
        return None
    counts = zip(terms, (*unnamed, max(unnamed)), strict=True)
    return [term.replace("...", _UNNAMED[:count][::-1]) for term, count in counts]


def _matrices(x: Any, labels: str, stack: list[str], rows: list[str], columns: list[str]) -> Any:
    x = x.permute(*map(labels.index, stack + rows + columns))
    if len(columns) > 1:
        x = x.flatten(-len(columns))
    return x.flatten(len(stack), -2) if len(rows) > 1 else x


def _sizes(x: Any, labels: str, wanted: list[str]) -> list[Any]:
    shape = example(x.node).shape
    axes = map(labels.index, wanted)
    return [shape[axis] if type(shape[axis]) is int else x.size(axis) for axis in axes]
