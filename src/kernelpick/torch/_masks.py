"""Turns boolean masks into float32, which is all that the native graph holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from . import _calls
from ._attention import Attention
from ._autocast import CAST
from ._calls import example
from ._lowering import is_native


# PyTorch's calls of these names, for a mask of zeros and ones.
def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    return torch.where(condition.bool(), input, other)


def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return input.masked_fill(mask.bool(), value)


def masked_fill_(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return input.masked_fill_(mask.bool(), value)


# By a node's target: its stand-in, and the position of the mask.
_SELECTING: dict[Any, tuple[Callable[..., Tensor], int]] = {
    torch.where: (where, 0),
    torch.masked_fill: (masked_fill, 1),
    "masked_fill": (masked_fill, 1),
    "masked_fill_": (masked_fill_, 1),
}


def _as_numbers(mask: Tensor) -> tuple[Any, ...]:
    return CAST, (mask,), {"dtype": torch.float32}


def _as_addend(mask: Tensor) -> tuple[Any, ...]:
    return torch.where, (mask, 0.0, -torch.inf), {}


def convert_masks(graph: Graph, for_stretches: bool) -> None:
    """Converts each mask once, for all the calls that it serves.

    Attention gets what to add to its scores. `where` and `masked_fill` get zeros and ones, if the
    graph will have stretches for them to join.
    """
    converted: dict[tuple[Node, Any], Node] = {}

    def convert(node: Node, position: int, form: Callable[[Any], tuple[Any, ...]]) -> None:
        mask = node.args[position]
        if (mask, form) not in converted:
            function, args, kwargs = form(example(mask))
            with graph.inserting_before(node), example(mask).fake_mode:
                converted[mask, form] = graph.call_function(*form(mask))
                converted[mask, form].meta["example_value"] = function(*args, **kwargs)
        node.update_arg(position, converted[mask, form])

    for node in list(graph.nodes):
        spec = node.meta.get("operation")
        if spec and spec.kind is Attention and _has_mask(node, 3):
            if example(node).dtype == torch.get_default_dtype() == torch.float32:
                convert(node, 3, _as_addend)
        elif for_stretches and node.op.startswith("call") and node.target in _SELECTING:
            function, position = _SELECTING[node.target]
            if _has_mask(node, position) and _selects_natively(node):
                convert(node, position, _as_numbers)
                node.op, node.target = "call_function", function
                node.meta["name"] = function.__name__
                continue
        if _calls.mutates(node) or _calls.is_opaque(node):
            converted.clear()


def _selects_natively(node: Node) -> bool:
    return (
        len(node.args) == 3
        and not node.kwargs
        and is_native(node)
        and any(map(is_native, node.args))
    )


def _has_mask(node: Node, position: int) -> bool:
    value = example(node.args[position]) if node.args[position:] else None
    return isinstance(value, Tensor) and value.dtype == torch.bool
