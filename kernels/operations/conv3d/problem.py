"""The problem of a 3-D convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .... import _native
from ... import dtypes
from ...fields import Fields
from ...problems import NativeProblem, Operand, PaddingLike, Pair, Shape

VOLUME_LAYOUT = {"nchw": "ncdhw", "nhwc": "ndhwc"}  # By an image's.
LAYOUTS = tuple(VOLUME_LAYOUT.values())

_CONV = Fields("plan conv3d")


@dataclass(frozen=True, init=False, eq=False)
class Conv3d(NativeProblem):
    """A 3-D convolution (cross-correlation, as in PyTorch).

    `input` is always (N, C, D, H, W) and `weight` (K, C/groups, T, R, S). `layout` is memory order:
    `"ndhwc"` is PyTorch's `channels_last_3d`. `padding` is an int, `(d, h, w)`, a pair of
    (before, after) for each of those, `"same"` or `"valid"`.
    """

    op: ClassVar[str] = "conv3d"

    input: Shape
    weight: Shape
    stride: Shape
    padding: tuple[Pair, Pair, Pair]
    dilation: Shape
    groups: int
    dtype: str
    layout: str

    def __init__(
        self,
        input: Sequence[int],
        weight: Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: PaddingLike = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        dtype: Any = "float32",
        layout: str = "ncdhw",
    ) -> None:
        given = (input, weight, stride, padding, dilation, groups, dtypes.spelled(dtype), layout)
        _native.set_fields(self, _CONV, "conv3d", given)

    @property
    def output(self) -> Shape:
        """(N, K, D, H, W) of the result."""
        shape: Shape = self._output  # type: ignore[attr-defined]
        return shape

    @property
    def depth(self) -> int:
        """The number of products summed into one output."""
        _, channels, t, r, s = self.weight
        return channels * t * r * s

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (
            Operand("x", self.input, self.dtype, self._order),
            Operand("weight", self.weight, self.dtype, constant=True),
            Operand("bias", self.weight[:1], self.dtype, constant=True, optional=True),
            Operand("residual", self.output, self.dtype, self._order, optional=True),
        )

    @property
    def result(self) -> Operand:
        return Operand("out", self.output, self.dtype, self._order)

    @property
    def _order(self) -> Shape | None:
        return (0, 2, 3, 4, 1) if self.layout == "ndhwc" else None
