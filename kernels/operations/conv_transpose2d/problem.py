"""The problem of a transposed convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .... import _native
from ... import dtypes
from ...fields import Fields
from ...problems import NativeProblem, Operand, Pair, PairLike, Shape

CropLike = int | Sequence[int | Sequence[int]]

_TRANSPOSED = Fields("plan conv_transpose2d")


@dataclass(frozen=True, init=False, eq=False)
class ConvTranspose2d(NativeProblem):
    """A 2-D transposed convolution, as in PyTorch. A 1-D one has height 1.

    `input` is always (N, C, H, W) and `weight` (C, K/groups, R, S); `layout` is memory order.
    `padding` crops the result, and is an int, `(h, w)` or `((top, bottom), (left, right))`.
    `output_padding` extends it at the bottom and the right.
    """

    op: ClassVar[str] = "conv_transpose2d"

    input: Shape
    weight: Shape
    stride: Pair
    padding: tuple[Pair, Pair]
    output_padding: Pair
    groups: int
    dilation: Pair
    dtype: str
    layout: str

    def __init__(
        self,
        input: Sequence[int],
        weight: Sequence[int],
        stride: PairLike = 1,
        padding: CropLike = 0,
        output_padding: PairLike = 0,
        groups: int = 1,
        dilation: PairLike = 1,
        dtype: Any = "float32",
        layout: str = "nchw",
    ) -> None:
        geometry = (stride, padding, output_padding, groups, dilation)
        given = (input, weight, *geometry, dtypes.spelled(dtype), layout)
        _native.set_fields(self, _TRANSPOSED, "conv_transpose2d", given)

    @property
    def output(self) -> Shape:
        """(N, K, H, W) of the result."""
        shape: Shape = self._output  # type: ignore[attr-defined]
        return shape

    @property
    def depth(self) -> int:
        """The most products that are summed into one output."""
        axes = zip(self.weight[2:], self.stride, self.dilation, strict=True)
        reaching = (-(-taps * math.gcd(step, gap) // step) for taps, step, gap in axes)
        return self.input[1] // self.groups * math.prod(reaching)

    @property
    def flops(self) -> int:
        """Multiplications and additions of taking every input through every tap."""
        return 2 * math.prod(self.input) * math.prod(self.weight[1:])

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (
            Operand("x", self.input, self.dtype, self._order),
            Operand("weight", self.weight, self.dtype, constant=True),
            Operand("bias", self.output[1:2], self.dtype, constant=True, optional=True),
            Operand("residual", self.output, self.dtype, self._order, optional=True),
        )

    @property
    def result(self) -> Operand:
        return Operand("out", self.output, self.dtype, self._order)

    @property
    def _order(self) -> Shape | None:
        return (0, 2, 3, 1) if self.layout == "nhwc" else None
