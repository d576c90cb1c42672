"""The problem of scaled dot-product attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .... import _native
from ... import dtypes
from ...fields import Fields
from ...problems import NativeProblem, Operand, Shape

LAYOUTS = ("bhld", "blhd")

_ATTENTION = Fields("plan attention")


@dataclass(frozen=True, init=False, eq=False)
class Attention(NativeProblem):
    """softmax(scale * q @ k.T + mask) @ v, as PyTorch's `scaled_dot_product_attention`.

    The shapes are always (batch, heads, tokens, width), and `value` is `key` unless it is given.
    Keys and values may have fewer heads, each of which serves a group of neighbouring query heads.
    `mask` says that calls pass one. With `causal`, query i sees keys 0 to i. `scale` is one over
    the square root of the width unless it is given. `layout` is memory order: `"blhd"` has the
    heads of a token side by side, as a linear layer leaves them.
    """

    op: ClassVar[str] = "attention"

    query: Shape
    key: Shape
    value: Shape
    mask: bool
    causal: bool
    scale: float
    dtype: str
    layout: str

    def __init__(
        self,
        query: Sequence[int],
        key: Sequence[int],
        value: Sequence[int] | None = None,
        mask: bool = False,
        causal: bool = False,
        scale: float | None = None,
        dtype: Any = "float32",
        layout: str = "bhld",
    ) -> None:
        given = (query, key, value, mask, causal, scale, dtypes.spelled(dtype), layout)
        _native.set_fields(self, _ATTENTION, "attention", given)

    @property
    def output(self) -> Shape:
        """(batch, heads, queries, the values' width)."""
        return *self.query[:3], self.value[3]

    @property
    def scores(self) -> Shape:
        """(batch, heads, queries, keys), to which a mask must broadcast."""
        return *self.query[:3], self.key[2]

    @property
    def depth(self) -> int:
        """The number of values summed into one output."""
        return self.key[2]

    @property
    def flops(self) -> int:
        """Of the two products, with no saving for hidden keys."""
        return 2 * math.prod(self.scores) * (self.query[3] + self.value[3])

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (
            self._tokens("q", self.query),
            self._tokens("k", self.key),
            self._tokens("v", self.value),
            Operand("mask", (1, 1, *self.scores[2:]), self.dtype, optional=not self.mask),
        )

    @property
    def result(self) -> Operand:
        return self._tokens("out", self.output)

    def _tokens(self, name: str, shape: Shape) -> Operand:
        return Operand(name, shape, self.dtype, (0, 2, 1, 3) if self.layout == "blhd" else None)
