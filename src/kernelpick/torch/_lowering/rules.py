"""What the rules are made of.

A rule takes the call's arguments, under the names that PyTorch gives them, and returns an `Expr`.
It raises `Unsupported` to leave the call with PyTorch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .._calls import example


@dataclass(frozen=True, eq=False)
class Expr:
    """A native node. Each of its inputs is an `Expr`, a node of the traced graph, or a number."""

    op: str
    inputs: Sequence[Any]
    integers: Sequence[int] = ()
    sizes: Sequence[Any] = ()
    number: float = 0.0


class Unsupported(Exception):
    """The native graph has no node for this call, or not with these arguments."""


Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
VIEWS: set[str] = set()
"""The calls whose results may share their operand's memory."""
SPLITS = ("split", "split_with_sizes", "chunk", "unbind")


def is_native(node: Any) -> bool:
    """Whether it is a tensor that the native graph can hold."""
    return is_readable(node) and example(node).dtype == torch.float32


def is_readable(node: Any) -> bool:
    """Whether it is a tensor whose memory holds its values, on the CPU."""
    value = example(node)
    return (
        isinstance(value, Tensor)
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_neg() or value.is_conj())
    )


def is_legacy_empty(node: Node) -> bool:
    """`cat` passes over a tensor of shape (0,), with which caches of keys and values start."""
    value = example(node)
    return isinstance(value, Tensor) and [
        type(size) is int and not size for size in value.shape
    ] == [True]


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def rule(names: str, view: bool = False) -> Callable[[Rule], Rule]:
    def register(lower: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), lower))
        VIEWS.update(names.split() if view else ())
        return lower

    return register


def shape_of(node: Any) -> list[Any]:
    require(is_native(node))
    return list(example(node).shape)


def axis_of(node: Node, dim: Any) -> int:
    require(type(dim) is int and shape_of(node))
    return int(dim % len(shape_of(node)))


def as_size(value: Any) -> Any:
    size = example(value) if isinstance(value, Node) else value
    require(type(size) is int or isinstance(size, torch.SymInt))
    return size


def as_number(value: Any) -> float:
    require(isinstance(value, int | float))
    return float(value)


def reshape(x: Any, shape: Sequence[Any]) -> Expr:
    return Expr("reshape", [x], sizes=shape)


def sliced(x: Any, axis: int, start: Any, count: Any, step: int = 1) -> Expr:
    return Expr("slice", [x], [axis, step], [start, count])


def function(op: str, *operands: Any) -> Expr:
    require(all(isinstance(each, Expr | int | float) or is_native(each) for each in operands))
    return Expr(op, operands)
