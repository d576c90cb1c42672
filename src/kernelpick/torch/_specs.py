"""What one fused operation of a graph is, before it has a model's weights."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from . import _autocast
from ._operations import FusedOp
from ._weights import Weight, evaluated, weights_in


@dataclass
class FusedOpSpec:
    """An operation whose weights are still to be taken from a call's inputs."""

    kind: Callable[..., FusedOp]
    operands: list[Node]
    settings: dict[str, Any] = field(default_factory=dict)
    title: str = ""

    def inputs(self) -> Iterator[int]:
        for weight in weights_in(self.settings):
            yield from weight.inputs()

    def identity(self, inputs: Sequence[Any]) -> Hashable:
        weights = weights_in(self.settings)
        plain = [item for item in self.settings.items() if not weights_in(item)]
        norm = self.settings.get("norm", ())
        shape = [None if isinstance(part, Weight) else repr(part) for part in norm]
        for function, value in self.settings.get("affine", ()):
            shape += function, None if isinstance(value, Weight) else repr(value)
        return self.kind, *plain, *shape, *(weight.identity(inputs) for weight in weights)

    def build(self, inputs: Sequence[Any]) -> FusedOp:
        with _autocast.region(None):  # The graph's own casts are among the weights' calls.
            return self.kind(**evaluated(self.settings, inputs))
