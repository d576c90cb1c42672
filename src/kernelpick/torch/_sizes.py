"""Sizes in a traced graph, as formulas of the symbols that its inputs give values to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._sympy.printers import PythonPrinter

from ._calls import example, name

_READERS = ("size", "sym_size", "numel", "sym_numel")
_ARITHMETIC = ("getitem", "add", "sub", "mul", "floordiv", "mod", "neg")


def reads_size(node: Node) -> bool:
    """Whether it reads nothing of a tensor but its shape."""
    return name(node) in _READERS or (name(node) == "getattr" and node.args[1] == "shape")


class Symbols:
    """A size is an int or a `SymInt`, and may be nested in tuples and lists."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources: dict[Any, Node | tuple[Node, int]] = {}
        self._inputs = graph.find_nodes(op="placeholder")
        for node in self._inputs:
            value = example(node)
            if isinstance(value, torch.SymInt):
                self._sources[value.node.expr] = node
            for axis, size in enumerate(value.shape if _has_shape(value) else ()):
                if isinstance(size, torch.SymInt):
                    self._sources.setdefault(size.node.expr, (node, axis))

    def know(self, sizes: Any) -> bool:
        """Whether they follow from the inputs' sizes, and not from any data."""
        if isinstance(sizes, tuple | list):
            return all(map(self.know, sizes))
        if isinstance(sizes, torch.SymInt):
            return all(symbol in self._sources for symbol in sizes.node.expr.free_symbols)
        return type(sizes) is int

    def nodes(self, symbols: Sequence[Any]) -> list[Node]:
        """Those that give the symbols' values in each call."""
        for symbol in symbols:
            if isinstance(source := self._sources[symbol], tuple):
                with self._graph.inserting_after(self._inputs[-1]):
                    self._sources[symbol] = self._graph.call_method("size", source)
        return [self._sources[symbol] for symbol in symbols]

    def detach(self, node: Node) -> None:
        """Makes a node that reads a tensor's size compute it, so that it needs no tensor."""
        symbols = symbols_in(example(node))
        node.op, node.target = "call_function", formula(example(node), symbols)
        node.args, node.kwargs = tuple(self.nodes(symbols)), {}
        node.meta["formula"] = True

    def drop_unused(self) -> None:
        for node in reversed(self._graph.nodes):
            pure = "formula" in node.meta or reads_size(node) or name(node) in _ARITHMETIC
            if pure and not node.users and self.know(example(node)):
                self._graph.erase_node(node)


def _has_shape(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_nested


def symbols_in(sizes: Any) -> list[Any]:
    if isinstance(sizes, tuple | list):
        return sorted({symbol for size in sizes for symbol in symbols_in(size)}, key=str)
    return sorted(sizes.node.expr.free_symbols, key=str) if isinstance(sizes, torch.SymInt) else []


def formula(sizes: Any, symbols: Sequence[Any]) -> Callable[..., Any]:
    """A function from the symbols' values to the sizes, compiled as TorchDynamo's guards are."""
    source = f"lambda {', '.join(map(str, symbols))}: {_source(sizes)}"
    function: Callable[..., Any] = eval(
        source, {"math": math, "torch": torch, "__name__": __name__}
    )
    function.__name__ = "size"
    return function


def add_inputs(
    graph: Graph, tensors: Sequence[Node], scalars: Sequence[Node], symbols: Sequence[Any]
) -> dict[Node, Node]:
    """Has a new graph take another's tensors and then the symbols, from which it computes the
    scalars. Returns what stands there for each tensor and scalar."""
    copies = {node: graph.placeholder(f"x{index}") for index, node in enumerate(tensors)}
    values = tuple(graph.placeholder(str(symbol)) for symbol in symbols)
    for node in scalars:
        copies[node] = graph.call_function(formula(example(node), symbols), values)
    return copies


def _source(sizes: Any) -> str:
    if isinstance(sizes, tuple | list):
        items = f"({''.join(_source(size) + ',' for size in sizes)})"
        return f"torch.Size({items})" if isinstance(sizes, torch.Size) else items
    if isinstance(sizes, torch.SymInt):
        return str(PythonPrinter().doprint(sizes.node.expr))
    return repr(sizes)
