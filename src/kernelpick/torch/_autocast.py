"""Spells out the casts that CPU autocast makes, so that its layers are those of a half model."""

from typing import Any

import torch
from torch.fx import Graph, Node

from ._calls import arguments, example, is_dense, is_opaque, mutates, name

CAST = torch.ops.aten._to_copy.default
# The calls that kernels can take, of those that autocast runs in a half type.
_LOWERED_NAMES = """
    addmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul
    mm scaled_dot_product_attention
"""
_LOWERED = frozenset(_LOWERED_NAMES.split())


def current_type() -> Any:
    """The half type of the CPU autocast that is in force, or None."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def region(dtype: Any) -> Any:
    """A context in which `current_type` is `dtype`."""
    return torch.autocast("cpu", dtype, enabled=dtype is not None)


def is_boundary(node: Node) -> bool:
    return name(node) in ("_enter_autocast", "_exit_autocast")


def mark_regions(graph: Graph) -> None:
    """Gives each node, in `meta["autocast"]`, what `current_type` will be when it runs."""
    # A region that names no type keeps the one around it, even if that is disabled.
    states = [(torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))]
    for node in graph.nodes:
        if name(node) == "_enter_autocast":
            call = arguments(node, "device_type dtype enabled", enabled=True)
            own = call["enabled"], call["dtype"] or states[-1][1]
            states.append(own if call["device_type"] == "cpu" else states[-1])
        elif name(node) == "_exit_autocast" and states[1:]:
            states.pop()
        enabled, dtype = states[-1]
        node.meta["autocast"] = dtype if enabled else None


def insert_casts(graph: Graph) -> list[Node]:
    """Returns the new nodes. Layers that read one value, such as attention's three, share one."""
    casts: list[Node] = []
    valid: dict[tuple[Node, Any], Node] = {}
    for node in list(graph.nodes):
        dtype = node.meta.get("autocast")
        if mutates(node) or is_opaque(node):
            valid.clear()
        elif dtype and name(node) in _LOWERED and is_dense(node) and example(node).dtype == dtype:
            for operand in node.all_input_nodes:
                if is_dense(operand) and example(operand).is_cpu and not is_dense(operand, node):
                    if (operand, dtype) not in valid:
                        casts.append(_cast(operand, dtype, node))
                        valid[operand, dtype] = casts[-1]
                    node.replace_input_with(operand, valid[operand, dtype])
    return casts


def _cast(value: Node, dtype: Any, user: Node) -> Node:
    with user.graph.inserting_before(user):
        cast = user.graph.call_function(CAST, (value,), {"dtype": dtype})
    with example(value).fake_mode, torch.no_grad():
        cast.meta["example_value"] = example(value).to(dtype)
    return cast


def drop_unfused_casts(casts: list[Node]) -> None:
    """Autocast makes those itself, and keeps the ones of parameters from call to call."""
    for cast in casts:
        if not (cast._erased or any("operation" in user.meta for user in cast.users)):
            cast.replace_all_uses_with(cast.args[0])
            cast.graph.erase_node(cast)
