"""Rewrites of a fused graph that concern several layers, or a layer and its readers.

A node with `meta["moved"]` may no longer have the layout that PyTorch would give it.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from . import _autocast, _calls
from ._aliasing import Aliasing
from ._attention import Attention
from ._layers import Linear
from ._lowering import is_readable
from ._weights import Weight

# Merging saves the fixed cost of a call, but copies the weights. So large layers stay apart.
_MOST_MERGED_BYTES = 4 << 20


def drop_repeats(graph: Graph) -> None:
    """Makes a call once that is repeated on the same values, as each block's on a mask is."""
    if any(map(_autocast.is_boundary, graph.nodes)):
        return
    aliasing, first = Aliasing(graph), dict[Hashable, Node]()
    # Two inputs may be one tensor, so a write to any of them could change them all.
    written = aliasing.may_be_written()
    if any(node.op == "placeholder" for node in written):
        return
    for node in list(graph.nodes):
        if not (_calls.is_pure(node) and is_readable(node)) or aliasing.escapes(node):
            continue
        if any(written & aliasing.bases[each] for each in (node, *node.all_input_nodes)):
            continue
        key = node.target, repr(map_arg((node.args, node.kwargs), _spelling))
        if (earlier := first.setdefault(key, node)) is not node:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def _spelling(node: Node) -> Any:
    """A size goes by its formula, since each block reads it anew."""
    value = _calls.example(node)
    return f"size {value.node.expr}" if isinstance(value, torch.SymInt) else node


def put_heads_side_by_side(graph: Graph) -> None:
    """Has attention write its result as the next linear layer reads it, which saves a copy."""
    for node in graph.nodes:
        spec = node.meta.get("operation")
        if spec and spec.kind is Attention and spec.settings["order"] == (0, 1, 2, 3):
            [user, *others] = node.users or [node]
            if not others and _calls.name(user) == "transpose" and set(user.args[1:]) == {1, 2}:
                spec.settings["order"], node.meta["moved"] = (0, 2, 1, 3), True


def merge_linear_layers(graph: Graph) -> None:
    """Makes one product of small layers that read the same value, as attention's three do."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    writes = 0
    for node in graph.nodes:
        writes += _calls.mutates(node) or _autocast.is_boundary(node)
        spec, value = node.meta.get("operation"), _calls.example(node)
        if spec and spec.kind is Linear and value.is_cpu and value.dtype == torch.float32:
            settings = spec.settings
            if settings.keys() <= {"weight", "bias", "activation", "constraints"}:
                kind = "bias" in settings, settings.get("activation")
                groups[node.args[0], writes, kind].append(node)
    for layers in groups.values():
        # An earlier merge may have replaced the operand, so it is read again.
        [depth] = _calls.hints(_calls.example(layers[0].args[0]).shape[-1:])
        widths = [_calls.example(layer).shape[-1] for layer in layers]
        fixed = all(type(size) is int for size in (depth, *widths))
        if layers[1:] and fixed and 4 * depth * sum(widths) <= _MOST_MERGED_BYTES:
            _merge(graph, layers, widths)


def _merge(graph: Graph, layers: list[Node], widths: list[int]) -> None:
    first, specs = layers[0], [layer.meta["operation"] for layer in layers]
    joined = {
        key: Weight(None, torch.cat, (tuple(spec.settings[key] for spec in specs),))
        for key in specs[0].settings.keys() & {"weight", "bias"}
    }
    spec = dataclasses.replace(specs[0], settings=specs[0].settings | joined)
    spec.title += f" and {len(layers) - 1} more"
    with graph.inserting_before(first), (value := _calls.example(first)).fake_mode:
        merged = graph.call_function(first.target, first.args)
        whole = value.new_empty(*value.shape[:-1], sum(widths))
        merged.meta.update(operation=spec, example_value=whole)
        for index, layer in enumerate(layers):
            part = graph.call_method("narrow", (merged, -1, sum(widths[:index]), widths[index]))
            part.meta.update(example_value=_calls.example(layer), moved=True)
            layer.replace_all_uses_with(part)
    for layer in layers:
        graph.erase_node(layer)
