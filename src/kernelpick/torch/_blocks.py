"""Runs a mobile network's block as one kernel, at the sizes where the selector prefers that."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import registry
from ..kernels.errors import NoKernelError, ProblemError
from ..kernels.operations.mobile_block.problem import BETWEEN, MobileBlock
from ..kernels.problems import Problem, Shape
from ..selector.choosing.dispatch import default_selector
from . import _devices
from ._layers import Convolution, Layer, channels_last
from ._moves import channels_last_strides
from ._operations import FusedOp, PreparedCall


class Wiring(NamedTuple):
    """A layer's place in a native graph."""

    node: int
    operands: tuple[int, ...]
    feeds_next: bool
    """Whether the next node is its only reader."""


@dataclass(eq=False, kw_only=True)
class Block(Layer):
    parts: Sequence[Convolution]
    form: MobileBlock
    """Its problem at some size."""
    adds_input: bool
    """Whether the last layer's residual is the block's own input."""

    def _multiply(self, *operands: Tensor) -> Tensor:
        y = operands[0]
        for part in self.parts[:-1]:
            y = part.reference(y)
        return self.parts[-1].reference(y, *operands[: self.adds_input])

    def reference(self, *operands: Tensor) -> Tensor:
        return self._multiply(*operands)

    def _constants(self) -> tuple[Any, Tensor | None]:
        held = [part._constants() for part in self.parts]
        biases = [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in held]
        return torch.cat([weight.flatten() for weight, _ in held]), torch.cat(biases)

    def problem(self, *operands: Tensor) -> Problem | None:
        x = operands[0]
        problem = dataclasses.replace(self.form, input=tuple(x.shape))
        return None if self.adds_input and problem.output != x.shape else problem

    def _result(self, problem: Any, *operands: Tensor) -> tuple[Shape, Shape]:
        return problem.output, channels_last_strides(problem.output)

    def _arrange(self, problem: Any, *operands: Tensor) -> tuple[Tensor, Tensor | None]:
        x = channels_last(operands[0])
        return x, x if self.adds_input else None

    def prepare(self, operands: Sequence[Tensor], reuse_weights: bool) -> PreparedCall | None:
        """None leaves each layer to choose for itself."""
        try:
            fuses = self._fuses(self.problem(*operands))
        except (ProblemError, NoKernelError):
            return None
        return super().prepare(operands, reuse_weights) if fuses else None

    def _fuses(self, problem: Any) -> bool:
        device, select = _devices.current_devices("cpu")[0], default_selector().select
        if problem is None or ".unfused" in select(problem, device, self.constraints).kernel:
            return False
        # A layer's pin holds, and so does its choice of a vendor's or a user's kernel.
        choices = (select(layer, device, self.constraints) for layer in problem.layers)
        return all(c.source != "pinned" and registry.kernel(c.kernel).native for c in choices)


def find_blocks(operations: Sequence[FusedOp], wiring: Sequence[Wiring]) -> dict[int, Block]:
    """By the index of the first layer. No two overlap."""
    blocks: dict[int, Block] = {}
    free = 0
    for index, operation in enumerate(operations):
        if type(operation) is not Convolution or not _is_depthwise(operation):
            continue
        first = last = index
        if index > free and _feeds(operations, wiring, index - 1, pointwise=index - 1):
            first -= 1
        if _feeds(operations, wiring, index, pointwise=index + 1):
            last += 1
        # Both inner activations must be the same, and only the block's input can be its residual.
        inner: Any = operations[first : last + 1]
        if last > index and (
            operation.activation != inner[0].activation
            or wiring[last].operands[1:] not in ((), wiring[first].operands)
        ):
            last -= 1
        if first < last and wiring[last].operands[1:] in ((), wiring[first].operands):
            parts = inner[: last + 1 - first]
            blocks[first] = _block(parts, operation, len(wiring[last].operands) > 1)
            free = last + 1
    return blocks


def _feeds(operations: Sequence[Any], wiring: Sequence[Wiring], index: int, pointwise: int) -> bool:
    """Whether that layer and the next can be neighbours in a block."""
    node, operands, feeds_next = wiring[index]
    if not feeds_next or operands[1:] or getattr(operations[index], "activation", 0) not in BETWEEN:
        return False
    follows = any(w.node == node + 1 and w.operands[0] == node for w in wiring[index + 1 :][:1])
    return follows and _is_pointwise(operations[pointwise])


def _padding(layer: Convolution) -> Any:
    """Before and after, if the layer is plain, 2-D and alike on both axes."""
    if layer.weight.ndim != 4 or layer.weight.dtype != torch.float32 or layer.max_pool:
        return None
    if isinstance(layer.padding, str) or layer.dilation != (1, 1) or len(set(layer.stride)) > 1:
        return None
    down, across = layer.sides
    return down if down == across else None


def _is_pointwise(layer: Any) -> bool:
    if type(layer) is not Convolution or _padding(layer) != (0, 0):
        return False
    return bool(layer.weight.shape[2:] == layer.stride == (1, 1) and layer.groups == 1)


def _is_depthwise(layer: Convolution) -> bool:
    sides, window = _padding(layer), layer.weight.shape[-1]
    if not sides or window not in (3, 5, 7) or max(sides) >= window or layer.stride[0] > 2:
        return False
    return bool(layer.weight.shape == (layer.groups, 1, window, window))


def _block(parts: Sequence[Convolution], depthwise: Convolution, adds_input: bool) -> Block:
    first, last, window = parts[0], parts[-1], depthwise.weight.shape[-1]
    form = MobileBlock(
        (1, first.weight.shape[1] * first.groups, window, window),
        0 if first is depthwise else depthwise.groups,
        0 if last is depthwise else len(last.weight),
        window,
        depthwise.stride[0],
        _padding(depthwise),
        str(first.activation),
    )
    fused: dict[str, Any] = {"activation": last.activation, "constraints": last.constraints}
    return Block(parts=parts, form=form, adds_input=adds_input, weight=depthwise.weight, **fused)
