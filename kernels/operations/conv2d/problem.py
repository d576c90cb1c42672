"""The problem of a 2-D convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .... import _native
from ... import dtypes
from ...fields import Fields
from ...problems import NativeProblem, Operand, PaddingLike, Pair, PairLike, Shape

_CONV = Fields("plan conv2d")


@dataclass(frozen=True, init=False, eq=False)
class Conv2d(NativeProblem):
    """A 2-D convolution (cross-correlation, as in PyTorch).

    `input` is always (N, C, H, W) and `weight` (K, C/groups, R, S); `layout` is memory order.
    `padding` is an int, `(h, w)`, `((top, bottom), (left, right))`, `"same"` or `"valid"`.
    With `max_pool`, 2x2 max pooling of stride 2 follows the activation.
    """

    op: ClassVar[str] = "conv2d"

    input: Shape
    weight: Shape
    stride: Pair
    padding: tuple[Pair, Pair]
    dilation: Pair
    groups: int
    dtype: str
    layout: str
    max_pool: bool

    def __init__(
        self,
        input: Sequence[int],
        weight: Sequence[int],
        stride: PairLike = 1,
        padding: PaddingLike = 0,
        dilation: PairLike = 1,
        groups: int = 1,
        dtype: Any = "float32",
        layout: str = "nchw",
        *,
        max_pool: bool = False,
    ) -> None:
        dtype = dtypes.spelled(dtype)
        given = (input, weight, stride, padding, dilation, groups, dtype, layout, max_pool)
        _native.set_fields(self, _CONV, "conv2d", given)

    @property
    def unpooled(self) -> Shape:
        """(N, K, H, W) of the convolution itself, before any pooling."""
        shape: Shape = self._unpooled  # type: ignore[attr-defined]
        return shape

    @property
    def output(self) -> Shape:
        """(N, K, H, W) of the result."""
        n, k, height, width = shape = self.unpooled
        return (n, k, height // 2, width // 2) if self.max_pool else shape

    @property
    def depth(self) -> int:
        """The number of products summed into one output."""
        return self.weight[1] * self.weight[2] * self.weight[3]

    @property
    def flops(self) -> int:
        """Multiplications and additions of the direct algorithm."""
        return 2 * math.prod(self.unpooled) * self.depth

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (
            Operand("x", self.input, self.dtype, self._order),
            Operand("weight", self.weight, self.dtype, constant=True),
            Operand("bias", self.weight[:1], self.dtype, constant=True, optional=True),
            Operand("residual", self.unpooled, self.dtype, self._order, optional=True),
        )

    @property
    def result(self) -> Operand:
        return Operand("out", self.output, self.dtype, self._order)

    @property
    def _order(self) -> Shape | None:
        return (0, 2, 3, 1) if self.layout == "nhwc" else None
