"""Says what each of PyTorch's calls is in the native graph (kernels/cpu/native/graph/graph.h)."""

import contextlib
import inspect
from typing import Any

from torch.fx import Node

from .. import _calls
from .._moves import Join, MaxPool
from . import functions, images, norms, views  # noqa: F401  They register their rules.
from .rules import (
    RULES,
    SPLITS,
    VIEWS,
    Expr,
    Unsupported,
    is_legacy_empty,
    is_native,
    is_readable,
    require,
    reshape,
    shape_of,
)

__all__ = ["SPLITS", "VIEWS", "Expr", "has_rule", "is_native", "is_readable", "lower"]


def lower(node: Node) -> Any:
    """An `Expr`, or the operand that the call leaves as it is, or None if it has no native form.

    A call that works in place is given as if it did not.
    """
    called = _calls.name(node)
    if _calls.mutates(node):
        called = _without_writing(called)
    with contextlib.suppress(Unsupported):
        require(is_native(node))
        if spec := node.meta.get("operation"):
            return _operation(node, spec)
        if found := RULES.get(called.removesuffix("_")):
            try:
                inspect.signature(found).bind(node, *node.args, **node.kwargs)
            except TypeError:
                return None  # It has an argument that the rule does not know, such as `out`.
            require(all(map(is_native, filter(_calls.holds_tensors, _tensors_of(node)))))
            return found(node, *node.args, **node.kwargs)
    return None


def has_rule(called: str) -> bool:
    """Whether a call of this name has a native form, given the right arguments."""
    return called in SPLITS or _without_writing(called).removesuffix("_") in RULES


def _without_writing(called: str) -> str:
    return called[1:] if called in ("iadd", "isub", "imul", "itruediv") else called


def _tensors_of(node: Node) -> list[Node]:
    return [
        each.args[0] if _calls.name(each) in SPLITS else each
        for each in node.all_input_nodes
        if not is_legacy_empty(each)
    ]


def _operation(node: Node, spec: Any) -> Expr:
    if spec.kind is Join:
        n, _, *extents = shape_of(node)
        parts = [reshape(part, [n, shape_of(part)[1], *extents]) for part in node.args]
        return Expr("concat", parts, [1])
    if spec.kind is MaxPool:
        geometry = [size for key in ("window", "stride", "padding") for size in spec.settings[key]]
        return Expr("max_pool", node.args, geometry + 2 * [int(spec.settings["ceil_mode"])])
    require(is_native(node.args[0]) and all(map(is_readable, node.args)))
    return Expr("layer", node.args)
