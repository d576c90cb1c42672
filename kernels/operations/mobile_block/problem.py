"""The problem of a mobile network's block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .... import _native
from ... import dtypes
from ...fields import Fields
from ...problems import NativeProblem, Operand, Pair, PairLike, Shape
from ..conv2d.problem import Conv2d

BETWEEN = ("relu", "relu6", "silu", "gelu", "hardswish")

_BLOCK = Fields("plan mobile_block")
_CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True, init=False, eq=False)
class MobileBlock(NativeProblem):
    """A 1x1 convolution to `expanded` channels, a depthwise one, and a 1x1 one to `projected`.

    Either 1x1 layer is left out if its channels are 0. `padding` is (before, after) on both axes.
    The activation `between` follows each layer but the last, which gets the plan's residual and
    activation. The weight is the layers' own, flattened and end to end, and so is the bias.
    Images have their channels last.
    """

    op: ClassVar[str] = "mobile_block"

    input: Shape
    expanded: int
    projected: int
    window: int
    stride: int
    padding: Pair
    between: str
    dtype: str

    def __init__(
        self,
        input: Sequence[int],
        expanded: int,
        projected: int,
        window: int = 3,
        stride: int = 1,
        padding: PairLike = 1,
        between: str = "relu6",
        dtype: Any = "float32",
    ) -> None:
        given = (input, expanded, projected, window, stride, padding, between)
        _native.set_fields(self, _BLOCK, "mobile_block", (*given, dtypes.spelled(dtype)))

    @property
    def hidden(self) -> int:
        """The channels of the depthwise layer."""
        return self.expanded or self.input[1]

    @property
    def layers(self) -> list[Conv2d]:
        (n, c, h, w), hidden, sides = self.input, self.hidden, (self.padding, self.padding)
        alike: dict[str, Any] = {"dtype": self.dtype, "layout": "nhwc"}
        filters = (hidden, 1, self.window, self.window)
        layers = [Conv2d((n, hidden, h, w), filters, self.stride, sides, groups=hidden, **alike)]
        if self.projected:
            layers.append(Conv2d(layers[0].output, (self.projected, hidden, 1, 1), **alike))
        if self.expanded:
            layers.insert(0, Conv2d(self.input, (hidden, c, 1, 1), **alike))
        return layers

    @property
    def output(self) -> Shape:
        reach = sum(self.padding) - self.window
        height, width = ((size + reach) // self.stride + 1 for size in self.input[2:])
        return self.input[0], self.projected or self.hidden, height, width

    @property
    def depth(self) -> int:
        """Of all its layers together."""
        outer = self.input[1] * bool(self.expanded) + self.hidden * bool(self.projected)
        return outer + self.window**2

    @property
    def flops(self) -> int:
        n, c, h, w = self.input
        later = math.prod(self.output[2:]) * (self.window**2 + self.projected)
        return 2 * n * (h * w * c * self.expanded + self.hidden * later)

    @property
    def operands(self) -> tuple[Operand, ...]:
        weights = self.input[1] * self.expanded + self.hidden * (self.window**2 + self.projected)
        biases = self.expanded + self.hidden + self.projected
        return (
            Operand("x", self.input, self.dtype, _CHANNELS_LAST),
            Operand("weight", (weights,), self.dtype, constant=True),
            Operand("bias", (biases,), self.dtype, constant=True, optional=True),
            Operand("residual", self.output, self.dtype, _CHANNELS_LAST, optional=True),
        )

    @property
    def result(self) -> Operand:
        return Operand("out", self.output, self.dtype, _CHANNELS_LAST)
