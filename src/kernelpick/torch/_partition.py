"""Gathers the calls that have a native form into stretches, and puts one node in place of each."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _native
from . import _autocast, _calls, _lowering
from ._aliasing import Aliasing
from ._blocks import Wiring
from ._calls import example, name
from ._lowering import SPLITS, VIEWS, Expr
from ._sizes import Symbols, add_inputs, formula, reads_size, symbols_in
from ._stretches import StretchSpec

# Without a layer, fewer calls than this gain less than entering the native graph costs.
_LEAST_CALLS = 3


def form_stretches(graph: Graph, moved: Collection[Node]) -> None:
    """For a transparent graph. Results in `moved` may have any layout; others keep PyTorch's.

    A call that is left to PyTorch for more than its own arguments has `meta["reason"]`.
    """
    _Partitioner(graph, moved).run()


def _stretch(*_operands: Any) -> None:
    """The target of a stretch's node, until the graph is made runnable."""


class _Partitioner:
    def __init__(self, graph: Graph, moved: Collection[Node]) -> None:
        self._graph, self._moved, self._symbols = graph, moved, Symbols(graph)
        self._lowered: dict[Node, Any] = {}
        self._views: set[Node] = set()
        self._members: list[Node] = []
        """Of the stretch being gathered."""
        self._computed: set[Node] = set()
        """The members that do not exist until it has run: all but views of its operands."""

    def run(self) -> None:
        self._lower()
        for node in list(self._graph.nodes):
            reads_stretch = not self._computed.isdisjoint(node.all_input_nodes)
            if node in self._lowered and (reads_stretch or "restores" not in node.meta):
                self._members.append(node)
                if reads_stretch or node not in self._views:
                    self._computed.add(node)
            elif reads_stretch or node.op == "output" or _has_effects(node):
                # PyTorch's other calls just go ahead of the stretch.
                self._close(node)
        self._symbols.drop_unused()

    def _lower(self) -> None:
        uncertain = _uncertain_shapes(self._graph, self._symbols)
        for node in list(self._graph.nodes):
            if node in uncertain or node.op == "placeholder":
                node.meta["reason"] = "its sizes are not known before the call"
                continue
            if reads_size(node) and self._symbols.know(example(node)):
                self._symbols.detach(node)
            elif "restores" in node.meta and _lowering.is_native(node):
                self._lowered[node] = node.args[0]
            elif (lowered := _lowering.lower(node)) is not None and self._has_known_scalars(node):
                self._lowered[node] = lowered
        for node in [node for node in self._graph.nodes if name(node) in SPLITS]:
            self._lower_split(node)
        written = self._keep_visible_writes()
        for node in self._lowered:
            # PyTorch would copy more slowly, and only a write could show whether it had to.
            copies = name(node) == "contiguous" and node not in written and node in self._moved
            if name(node) in (*VIEWS, *SPLITS) and not copies:
                self._views.add(node)

    def _has_known_scalars(self, node: Node) -> bool:
        scalars = (each for each in node.all_input_nodes if not _calls.holds_tensors(each))
        return all(self._symbols.know(example(each)) for each in scalars)

    def _lower_split(self, split: Node) -> None:
        """It goes with its pieces, which read the tensor itself."""
        pieces = list(split.users)
        if pieces and all(p in self._lowered for p in pieces) and self._has_known_scalars(split):
            self._lowered[split] = split.args[0]
            for piece in pieces:
                split.append(piece)
        else:
            for piece in pieces:
                self._lowered.pop(piece, None)

    def _keep_visible_writes(self) -> set[Node]:
        """A native node makes a new tensor, so it can stand for a call that works in place only if
        nothing else reads that memory afterwards. Returns the nodes that PyTorch may write."""
        aliasing, written = Aliasing(self._graph), set[Node]()
        place = {node: index for index, node in enumerate(self._graph.nodes)}
        views: dict[Node, list[Node]] = defaultdict(list)
        for node, bases in aliasing.bases.items():
            for base in bases:
                views[base].append(node)
        for node in filter(_calls.mutates, self._graph.nodes):
            family = {view for base in aliasing.bases[node] for view in views[base]}
            if node in self._lowered and node.args and not _is_external(aliasing.bases[node]):
                target = node.args[0]
                self._redirect(target, node, [u for u in target.users if place[u] > place[node]])
                earlier = (view for view in family if place[view] < place[node])
                if all(place[user] <= place[node] for view in earlier for user in view.users):
                    continue
            self._lowered.pop(node, None)
            node.meta["reason"] = "it writes in place, to memory that is also read elsewhere"
            written |= family
        return written

    def _close(self, before: Node) -> None:
        members, computed = self._members, self._computed
        self._members, self._computed = [], set()
        working = [node for node in members if node not in self._views]
        has_layer = any("operation" in node.meta for node in working)
        if not has_layer and len(working) < _LEAST_CALLS:
            for node in members:
                node.meta["reason"] = "too few calls beside it have a native form for that to gain"
            return
        # PyTorch takes again each view that it needs, so that views still share their memory.
        inside, results, retaken = set(members), list[Node](), list[Node]()
        for node in reversed(members):
            if any(user not in inside for user in node.users):
                if node in self._views:
                    inside.remove(node)
                (retaken if node in self._views else results).insert(0, node)
        builder = _SpecBuilder(self._lowered, members, self._symbols)
        orders = [None if node in self._moved else _order(example(node)) for node in results]
        spec, operands = builder.build(results, orders)
        with self._graph.inserting_before(before):
            call = self._graph.call_function(_stretch, tuple(operands))
            call.meta["operation"] = spec
            for index, node in enumerate(results):
                item = self._graph.call_function(operator.getitem, (call, index))
                item.meta["example_value"] = example(node)
                self._redirect(node, item, [user for user in node.users if user not in inside])
        for node in retaken:
            node.meta["reason"] = "it is a view that PyTorch's calls, or the caller, need"
            if node in computed:
                before.prepend(node)
        for node in reversed(members):
            if node in inside:
                self._graph.erase_node(node)

    def _redirect(self, old: Node, new: Node, users: list[Node]) -> None:
        for user in users:
            user.replace_input_with(old, new)
            for reader in (user, *(user.users if name(user) in SPLITS else ())):
                if reader in self._lowered:
                    self._lowered[reader] = _with_input(self._lowered[reader], old, new, {})


def _is_external(bases: set[Node]) -> bool:
    return any(base.op in ("placeholder", "get_attr") for base in bases)


def _has_effects(node: Node) -> bool:
    return _calls.mutates(node) or _autocast.is_boundary(node)


def _uncertain_shapes(graph: Graph, symbols: Symbols) -> set[Node]:
    """The nodes whose shapes, or whose operands', may not be those that the trace's formulas give:
    they depend on data, or follow a `squeeze` of an axis that is only sometimes of size 1."""
    squeezed, unknown = set[Node](), set[Node]()
    for node in graph.nodes:
        value = example(node)
        if _may_squeeze(node) or not squeezed.isdisjoint(node.all_input_nodes):
            squeezed.add(node)
        elif isinstance(value, torch.Tensor) and (value.is_nested or not symbols.know(value.shape)):
            unknown.add(node)
    return squeezed.union(unknown, *(node.users for node in unknown))


def _may_squeeze(node: Node) -> bool:
    if name(node) != "squeeze":
        return False
    call = _calls.arguments(node, "input dim")
    shape, dim = example(call["input"]).shape, call.get("axis", call["dim"])
    alone = type(dim) is int and len(node.args) <= 2 and shape
    return any(type(size) is not int for size in ([shape[dim]] if alone else shape))


def _order(tensor: Any) -> tuple[int, ...]:
    """As `memory_order`, where an axis that had size 1 in the example goes inside its equal."""
    strides, sizes = _calls.hints(tensor.stride()), _calls.hints(tensor.shape)
    if None in strides:
        return tuple(range(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def _with_input(value: Any, old: Node, new: Node, done: dict[Expr, Expr]) -> Any:
    if not isinstance(value, Expr):
        return new if value is old else value
    if value not in done:
        inputs = [_with_input(each, old, new, done) for each in value.inputs]
        done[value] = Expr(value.op, inputs, value.integers, value.sizes, value.number)
    return done[value]


class _SpecBuilder:
    """Writes a stretch twice: as a native graph, and as PyTorch's own calls."""

    def __init__(self, lowered: dict[Node, Any], members: list[Node], symbols: Symbols) -> None:
        self._lowered, self._members, self._symbols = lowered, members, symbols
        self._native = _native.Graph()
        self._numbers: dict[Node | Expr, int] = {}
        self._sizes: list[Any] = []
        self._inputs: list[Node] = []

    def build(self, results: list[Node], orders: list[Any]) -> tuple[StretchSpec, list[Node]]:
        """The spec, and its operands: the native graph's inputs, other tensors, and symbols."""
        for node in self._members:
            self._numbers[node] = self._add(self._lowered[node])
        for node, order in zip(results, orders, strict=True):
            self._native.add_output(self._numbers[node], order)
        layers = [node for node in self._members if self._is_step(node)]
        outside = dict.fromkeys([*self._inputs, *self._read_from_outside()])
        tensors = [node for node in outside if _calls.holds_tensors(node)]
        scalars = [node for node in outside if not _calls.holds_tensors(node)]
        sizes = [self._sizes, *(_shapes(nodes) for nodes in (self._inputs, results, layers))]
        symbols = symbols_in([sizes, [example(node) for node in scalars]])
        spec = StretchSpec(
            self._native,
            [node.meta["operation"] for node in layers],
            {self._numbers[node]: index for index, node in enumerate(layers)},
            [[example(each).dtype for each in node.args] for node in layers],
            [self._wiring(node) for node in layers],
            len(self._inputs),
            [index for index, node in enumerate(self._inputs) if _may_vary(node)],
            len(tensors),
            formula(sizes, symbols),
            self._reference(tensors, scalars, symbols, results),
        )
        return spec, [*tensors, *self._symbols.nodes(symbols)]

    def _wiring(self, layer: Node) -> Wiring:
        number, operands = self._numbers[layer], tuple(self._numbers[each] for each in layer.args)
        readers = [user for user in layer.users for each in user.args if each is layer]
        # A stretch's result has a reader outside it.
        feeds_next = len(layer.users) == 1 and list(map(self._numbers.get, readers)) == [number + 1]
        return Wiring(number, operands, feeds_next)

    def _is_step(self, node: Node) -> bool:
        return "operation" in node.meta and self._lowered[node].op != "concat"

    def _read_from_outside(self) -> Iterator[Node]:
        members = set(self._members)
        return (
            each for node in self._members for each in node.all_input_nodes if each not in members
        )

    def _add(self, value: Any) -> int:
        if isinstance(value, int | float):
            return self._native.add("constant", (), (), (), float(value))
        if value in self._numbers:
            return self._numbers[value]
        if isinstance(value, Node):
            self._inputs.append(value)
            number = self._native.add("input", (), (), (), 0.0)
        else:
            inputs = [self._add(each) for each in value.inputs]
            places = range(len(self._sizes), len(self._sizes) + len(value.sizes))
            self._sizes += value.sizes
            number = self._native.add(value.op, inputs, value.integers, places, value.number)
        self._numbers[value] = number
        return number

    def _reference(
        self, tensors: list[Node], scalars: list[Node], symbols: list[Any], results: list[Node]
    ) -> Any:
        """A function of the operations and the operands."""
        graph = Graph()
        operations = graph.placeholder("operations")
        copies = add_inputs(graph, tensors, scalars, symbols)
        steps = 0
        for node in self._members:
            if spec := node.meta.get("operation"):
                if self._is_step(node):
                    operation = graph.call_function(operator.getitem, (operations, steps))
                    steps += 1
                else:
                    operation = graph.call_function(spec.kind)
                operands = (copies[each] for each in node.args)
                copies[node] = graph.call_method("reference", (operation, *operands))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta.clear()
        # A result must not be an operand's memory, which may be a reused buffer.
        graph.output(tuple(graph.call_method("clone", (copies[node],)) for node in results))
        return GraphModule(torch.nn.Module(), graph).forward


def _shapes(nodes: list[Node]) -> list[Any]:
    return [tuple(example(node).shape) for node in nodes]


def _may_vary(node: Node) -> bool:
    """TorchDynamo's guards fix the sizes and strides of all other operands."""
    value = example(node)
    return node.op != "placeholder" or bool(symbols_in([*value.shape, *value.stride()]))
