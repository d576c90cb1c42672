"""The problem of a 2-D convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ... import dtypes
from ...fields import Fields, is_sequence
from ...problems import (
    LAYOUTS,
    Operand,
    PaddingLike,
    Pair,
    PairLike,
    Problem,
    Shape,
    check_elements,
)

_CONV = Fields("plan conv2d")


@dataclass(frozen=True, init=False)
class Conv2d(Problem):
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
        state = self.__dict__
        state["input"] = _CONV.sizes("input", input, "(N, C, H, W)", (0, 1, 1, 1))
        state["weight"] = _CONV.sizes("weight", weight, "(K, C/groups, R, S)", (1, 1, 1, 1))
        state["stride"] = _CONV.pair("stride", stride, 1)
        state["dilation"] = _CONV.pair("dilation", dilation, 1)
        state["padding"] = self._sides(padding)
        state["groups"] = _CONV.size("groups", groups, 1)
        state["dtype"] = _CONV.one_of("dtype", dtypes.spelled(dtype), dtypes.STORAGE)
        state["layout"] = _CONV.one_of("layout", layout, LAYOUTS)
        state["max_pool"] = _CONV.flag("max_pool", max_pool)
        self._check_channels()
        self._check_extent()

    def _span(self, axis: int) -> int:
        return (self.weight[2 + axis] - 1) * self.dilation[axis] + 1

    def _padded(self, axis: int) -> int:
        return self.input[2 + axis] + sum(self.padding[axis])

    def _same(self, axis: int) -> Pair:
        size, stride = self.input[2 + axis], self.stride[axis]
        total = max(0, (size - 1) // stride * stride + self._span(axis) - size)
        return _CONV.pair("padding", (total // 2, total - total // 2), 0)

    def _sides(self, padding: Any) -> tuple[Pair, Pair]:
        if isinstance(padding, str):
            if _CONV.one_of("padding", padding, ("same", "valid")) == "same":
                return self._same(0), self._same(1)
            padding = 0
        if type(padding) is int:
            both = _CONV.pair("padding", padding, 0)
            return both, both
        if not is_sequence(padding):
            padding = (padding, padding)
        if len(padding) != 2:
            rule = "padding must be an int, (h, w), ((top, bottom), (left, right)), same or valid"
            _CONV.reject("padding", padding, rule)
        return (
            _CONV.pair("padding", padding[0], 0, "(top, bottom)"),
            _CONV.pair("padding", padding[1], 0, "(left, right)"),
        )

    def _check_channels(self) -> None:
        channels, groups = self.input[1], self.groups
        for count, side in ((channels, "input"), (self.weight[0], "output")):
            if count % groups:
                _CONV.reject("groups", groups, f"groups must divide {count} {side} channels")
        if self.weight[1] * groups != channels:
            rule = f"its second size must be C/groups = {channels}/{groups} = {channels // groups}"
            _CONV.reject("weight", self.weight, rule)

    def _check_extent(self) -> None:
        height = (self._padded(0) - self._span(0)) // self.stride[0] + 1
        width = (self._padded(1) - self._span(1)) // self.stride[1] + 1
        if height < 1 or width < 1:
            rule = (
                f"the dilated filter ({self._span(0)}x{self._span(1)}) must fit "
                f"in the padded input ({self._padded(0)}x{self._padded(1)})"
            )
            _CONV.reject("weight", self.weight, rule)
        if self.max_pool and min(height, width) < 2:
            _CONV.reject("max_pool", True, f"pooling needs 2x2 outputs, not {height}x{width}")
        self.__dict__["_unpooled"] = (self.input[0], self.weight[0], height, width)
        check_elements(_CONV, "input", self.input, self.input)
        check_elements(_CONV, "weight", self.weight, self.weight)
        check_elements(_CONV, "padding", self.padding, self.unpooled)

    @property
    def unpooled(self) -> Shape:
        """(N, K, H, W) of the convolution itself, before any pooling."""
        shape: Shape = self.__dict__["_unpooled"]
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
