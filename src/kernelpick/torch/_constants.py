"""Computes once what follows from the weights and the input's sizes alone: masks, positions."""

import functools
import math
import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from . import _autocast, _calls
from ._aliasing import Aliasing
from ._calls import example, name
from ._lowering import VIEWS, is_readable
from ._program import MAX_SIZES
from ._sizes import Symbols, add_inputs, symbols_in
from ._weights import WeightWatch, is_model_state

MAX_BYTES = 64 << 20
"""Of the values that a graph keeps for all sizes together, and again of those that fit any size."""


def fixed_values(graph: Graph, by_size: bool = True) -> dict[Node, None]:
    """In order, the tensors that no call's data can change. Its sizes may, if `by_size`."""
    if any(map(_autocast.is_boundary, graph.nodes)):
        return {}
    aliasing, symbols = Aliasing(graph), Symbols(graph)
    written, fixed = aliasing.may_be_written(), dict[Node, None]()

    def is_known(sizes: Any) -> bool:
        return symbols.know(sizes) and (by_size or not symbols_in(sizes))

    for node in graph.nodes:
        if _is_source(node):
            is_fixed = node.op != "placeholder" or (is_model_state(node) and node not in written)
        else:
            is_fixed = (
                _calls.is_pure(node)
                and is_readable(node)
                and not (node in written or aliasing.escapes(node))
                and is_known(example(node).shape)
                and None not in _calls.hints(example(node).shape)
                and all(each in fixed or is_known(example(each)) for each in node.all_input_nodes)
            )
        if is_fixed:
            fixed[node] = None
    return fixed


def fold_constants(graph: Graph) -> None:
    """Puts two calls in place of all that compute fixed values: for any size, and for each size."""
    for by_size in (False, True):
        fixed, folded = fixed_values(graph, by_size), dict[Node, None]()
        for node in fixed:
            reads_folded = any(each in folded for each in node.all_input_nodes)
            if not _is_source(node) and (reads_folded or not _is_view(node)):
                folded[node] = None
        results = [node for node in folded if not node.users.keys() <= folded.keys()]
        if results and sum(map(_example_bytes, results)) <= MAX_BYTES:
            _replace(graph, fixed, results)


def _replace(graph: Graph, fixed: Collection[Node], results: list[Node]) -> None:
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed and node in fixed and not _is_source(node):
            needed.update(node.all_input_nodes)
    ordered = [node for node in graph.nodes if node in needed]
    sources = [node for node in ordered if node in fixed and _is_source(node)]
    scalars = [node for node in ordered if node not in fixed]
    calls = [node for node in ordered if node in fixed and not _is_source(node)]
    symbols = symbols_in([example(node) for node in scalars])

    inner = Graph()
    copies = add_inputs(inner, sources, scalars, symbols)
    for node in calls:
        copies[node] = inner.node_copy(node, copies.__getitem__)
        copies[node].meta.clear()
    inner.output(tuple(copies[node] for node in results))
    constants = Constants(GraphModule(torch.nn.Module(), inner).forward)

    sizes = tuple(Symbols(graph).nodes(symbols))
    inputs = {*graph.find_nodes(op="placeholder"), *sources, *sizes}
    last = next((node for node in reversed(graph.nodes) if node in inputs), None)
    with graph.inserting_before(last.next if last else None):
        call = graph.call_function(constants.values, (tuple(sources), sizes))
        call.meta["constants"] = True
        for index, node in enumerate(results):
            item = graph.call_function(operator.getitem, (call, index))
            item.meta.update(example_value=example(node), constant=True)
            node.replace_all_uses_with(item)
    for node in reversed(calls):
        if not node.users:
            graph.erase_node(node)
    Symbols(graph).drop_unused()


def _is_source(node: Node) -> bool:
    return node.op == "placeholder" or "constant" in node.meta


def _is_view(node: Node) -> bool:
    """Or as cheap. An index that is a tensor makes `getitem` copy."""
    return name(node) in VIEWS and not any(map(_calls.holds_tensors, node.all_input_nodes[1:]))


def _example_bytes(node: Node) -> int:
    value = example(node)
    axes = zip(_calls.hints(value.shape), _calls.hints(value.stride()), strict=True)
    size: int = value.itemsize * math.prod(size for size, stride in axes if stride)
    return size


class _Kept:
    """The values for one model's weights, the latest sizes last."""

    def __init__(self, weights: Sequence[Tensor], gone: Callable[[Any], None]) -> None:
        self.watch = WeightWatch(weights)
        self.values: OrderedDict[Hashable, tuple[Tensor, ...]] = OrderedDict()
        self._references = [weakref.ref(weight, gone) for weight in weights]

    def add(self, sizes: Hashable, values: tuple[Tensor, ...]) -> None:
        self.values[sizes] = values
        while len(self.values) > MAX_SIZES or self._bytes() > MAX_BYTES:
            self.values.popitem(last=False)

    def _bytes(self) -> int:
        storages = (value.untyped_storage() for each in self.values.values() for value in each)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Constants:
    """Remembers a function of weights and sizes. Models of one class may share it."""

    def __init__(self, compute: Callable[..., tuple[Tensor, ...]]) -> None:
        self._compute, self._lock = compute, threading.Lock()
        self._kept: dict[Hashable, _Kept] = {}

    def values(self, weights: Sequence[Tensor], sizes: tuple[int, ...]) -> tuple[Tensor, ...]:
        model = tuple(map(id, weights))
        with self._lock:
            kept = self._kept.get(model)
            if kept is None or kept.watch.changed(weights):
                gone = functools.partial(_forget, weakref.ref(self), model)
                kept = self._kept[model] = _Kept(weights, gone)
            if values := kept.values.get(sizes):
                kept.values.move_to_end(sizes)
                return values
        # A view of a parameter itself would keep it alive.
        values = self._compute(*[weight.detach() for weight in weights], *sizes)
        with self._lock:
            kept.add(sizes, values)
        return values


def _forget(constants: weakref.ref[Constants], model: Hashable, _weight: object) -> None:
    if alive := constants():
        alive._kept.pop(model, None)
