"""Cuts a graph into the stretches that are worth taking.

A node's level counts the times that its inputs have gone from a stretch to ONNX Runtime. The
connected nodes of one level are one stretch, so no stretch waits for its own result.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ..selector.workloads.onnx_model import subgraphs
from . import _attention, _folding, _formulas
from ._call import DeclinedError
from ._facts import Facts
from ._layers import LAYERS, holds_weights
from ._lowering import lower
from ._program import Line, in_order, rewritten, with_elements_needed
from ._work import flops_of

# A call of the operator costs some microseconds, and each element that enters or leaves it may
# have to change its layout. ONNX Runtime's small products start sooner than its convolutions.
_LEAST_FLOPS, _LEAST_FLOPS_OF_PRODUCTS, _LEAST_FLOPS_PER_ELEMENT = 2.5e5, 1e6, 12
_MOST_THIN_CHANNEL_PAIRS = 16
_QUANTIZED = re.compile(r"[qQ]uantize|Integer|^QLinear|^Q[A-Z]|NBits")
_RANDOM = re.compile(r"Random.*|Bernoulli|Multinomial")
OF_CONSTANTS = "of constants"


@dataclass
class Stretch:
    members: list[int]
    """Places in the graph's nodes."""
    results: dict[str, Line] = field(default_factory=dict)
    """The members' values that are read from outside."""
    measured: dict[str, Line] = field(default_factory=dict)
    """Those of which only the shape is."""
    is_rounded: bool = False
    """Whether its results go on to be rounded to whole numbers, as a voice's durations do."""


def free_names(node: Any) -> set[str]:
    """The node's inputs, and what its branches and bodies read from outside themselves."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {each.name for each in graph.output}.union(*map(free_names, graph.node)) - own
    return names - {""}


class Partition:
    def __init__(self, facts: Facts, sized: Facts, take_all: bool = False) -> None:
        """`take_all` takes every stretch, worth it or not."""
        self._facts, self._sized = facts, sized
        self._makers = {name: i for i, node in enumerate(facts.nodes) for name in node.output}
        self._lowered: dict[int, dict[str, Line]] = {}
        self._lowered_reads: dict[int, dict[str, bool]] = {}
        self._own_reads = [
            {} if i in facts.settled else dict.fromkeys(free_names(node), _is_measuring(node))
            for i, node in enumerate(facts.nodes)
        ]
        self.reasons: dict[int, str] = {}
        """Why a node stays with ONNX Runtime."""
        self._folded: set[str] = set()
        """The values that ONNX Runtime computes once, as it loads the model."""
        quantized = self._quantized_nodes()
        for index, node in enumerate(facts.nodes):
            self._lower(index, node, index in quantized)
        while True:
            self.live = self._find_live()
            """The nodes that the graph's outputs need."""
            self.stretches = self._find_stretches()
            verdicts = [(each, self._objection(each, bool(quantized))) for each in self.stretches]
            if take_all or not any(objection for _, objection in verdicts):
                break
            for stretch, objection in verdicts:
                for index in stretch.members if objection else ():
                    del self._lowered[index]
                    self.reasons[index] = objection
        rounded = self._find_rounded()
        for stretch in self.stretches:
            stretch.is_rounded = not rounded.isdisjoint(stretch.results)

    def reads(self, index: int) -> dict[str, bool]:
        """The values that the node needs, each with whether only its shape matters."""
        return self._lowered_reads[index] if index in self._lowered else self._own_reads[index]

    def _quantized_nodes(self) -> set[int]:
        """The quantized nodes, and the neighbours that ONNX Runtime fuses with them."""
        nodes, found = self._facts.nodes, set[int]()
        rescaling: dict[str, str] = {}  # An integer product is followed by Cast, Mul and Add.
        following = {"Cast": "Mul", "Mul": "Add"}
        for index, node in enumerate(nodes):
            sources = [self._makers[name] for name in node.input if name in self._makers]
            if _QUANTIZED.search(node.op_type):
                found.add(index)
                if node.op_type == "QuantizeLinear":
                    found.update(sources)
                rescaling[node.output[0]] = "Cast"
            elif any(nodes[source].op_type == "DequantizeLinear" for source in sources):
                found.add(index)
            elif any(rescaling.get(name) == node.op_type for name in node.input):
                found.add(index)
                rescaling[node.output[0]] = following.get(node.op_type, "")
        return found

    def _lower(self, index: int, node: Any, is_quantized: bool) -> None:
        if node.output and self._facts[node.output[0]].compute:
            self.reasons[index] = OF_CONSTANTS
        elif is_quantized:
            self.reasons[index] = "in a quantized part"
        elif self._will_be_folded(node):
            self.reasons[index] = OF_CONSTANTS
            self._folded.update(node.output)
        else:
            try:
                self._lowered[index] = lower(node, self._facts)
            except DeclinedError as error:
                self.reasons[index] = str(error)
            else:
                self._lowered_reads[index] = _inputs_of(list(self._lowered[index].values()))

    def _will_be_folded(self, node: Any) -> bool:
        return not _RANDOM.fullmatch(node.op_type) and all(
            name in self._folded or self._facts[name].compute for name in free_names(node)
        )

    def _find_live(self) -> list[int]:
        needed, live = {each.name for each in self._facts.graph.output}, []
        for index, node in reversed(list(enumerate(self._facts.nodes))):
            if needed.intersection(node.output):
                live.append(index)
                needed.update(self.reads(index))
        return live[::-1]

    def _find_rounded(self) -> set[str]:
        rounded = set[str]()
        for index in reversed(self.live):
            node = self._facts.nodes[index]
            if node.op_type in ("Ceil", "Floor", "Round") or rounded.intersection(node.output):
                rounded.update(name for name, measured in self.reads(index).items() if not measured)
        return rounded

    def _find_stretches(self) -> list[Stretch]:
        levels, leaders = dict[int, int](), dict[int, int]()

        def leader(index: int) -> int:
            while leaders[index] != index:
                leaders[index] = leaders[leaders[index]]
                index = leaders[index]
            return index

        for index in self.live:
            sources = [self._makers[name] for name in self.reads(index) if name in self._makers]
            is_ours = index in self._lowered
            levels[index] = max(
                (levels[each] + (each in self._lowered and not is_ours) for each in sources),
                default=0,
            )
            if is_ours:
                leaders[index] = index
                for each in sources:
                    if each in self._lowered and levels[each] == levels[index]:
                        leaders[leader(each)] = leader(index)
        members = defaultdict[int, list[int]](list)
        for index in list(leaders):
            members[leader(index)].append(index)
        home = {index: first for first, each in members.items() for index in each}
        outside = dict.fromkeys((each.name for each in self._facts.graph.output), False)
        for index in self.live:
            for name, is_measured in self.reads(index).items():
                if home.get(self._makers.get(name, -1)) != home.get(index):
                    outside[name] = outside.get(name, True) and is_measured
        return [self._joined(each, outside) for each in members.values()]

    def _joined(self, members: list[int], outside: dict[str, bool]) -> Stretch:
        """The members' lines as one graph, in which lines that say the same are one."""
        stretch, made = Stretch(members), dict[str, Line]()
        copies, distinct = dict[Line, Line](), dict[Any, Line]()
        for index in members:
            for each in in_order(list(self._lowered[index].values())):
                if each.value and each.value.name in made:
                    copies[each] = made[each.value.name]
                elif each not in copies:
                    copy = each.reading(copies.__getitem__)
                    copies[each] = kept = distinct.setdefault(_meaning(copy), copy)
                    kept.shape = each.shape if kept.shape is None else kept.shape
            for name, each in self._lowered[index].items():
                made[name] = copies[each]
                if name in outside:
                    is_measured = outside[name] and self._facts[name].shape
                    (stretch.measured if is_measured else stretch.results)[name] = made[name]
        return stretch

    def _objection(self, stretch: Stretch, is_quantized: bool) -> str:
        flops = sum(flops_of(self._facts.nodes[index], self._sized) for index in stretch.members)
        if not flops:
            return "with no layer beside it"
        lines = in_order(list(stretch.results.values()))
        if not any(map(holds_weights, lines)):
            if is_quantized:
                return "between quantized layers"
            recognised = in_order(_with_formulas(list(stretch.results.values())))
            if not any(each.op == "attention" for each in recognised):
                return "with no constant weights"
        inputs = [each.value.name for each in lines if each.value and not each.is_weight]
        counts = (self._sized[name].count for name in (*inputs, *stretch.results))
        elements = sum(filter(math.isfinite, counts))
        layers = [each for each in lines if each.op in LAYERS]
        convolves = any(each.op.startswith("conv") for each in layers)
        least = _LEAST_FLOPS if convolves else _LEAST_FLOPS_OF_PRODUCTS
        if flops < max(least, _LEAST_FLOPS_PER_ELEMENT * elements):
            return "with too little work to gain"
        return "with too few channels in a group to gain" if all(map(_is_thin, layers)) else ""


def _is_thin(layer: Line) -> bool:
    """A filter of images, such as a depthwise one, that gains only beside other layers."""
    if layer.op != "conv" or layer.operands[1].rank != 4:
        return False
    filters, channels = layer.operands[1].shape[:2]
    return bool(filters * channels <= _MOST_THIN_CHANNEL_PAIRS * layer.options.get("group", 1))


def _is_measuring(node: Any) -> bool:
    return not node.domain and node.op_type in ("Shape", "Size")


def _inputs_of(lines: list[Line]) -> dict[str, bool]:
    """The graph's values that the lines read, each with whether only its shape matters."""
    tensors = with_elements_needed(lines)
    found: dict[str, bool] = {}
    for each in in_order(lines):
        if each.value and each.value.name:
            found[each.value.name] = found.get(each.value.name, True) and each not in tensors
    return found


def _meaning(x: Line) -> Any:
    def key(each: Any) -> Any:
        if type(each) is list:
            return tuple(map(key, each))
        return each if type(each) is Line else repr(each)

    return x.op, x.value, key(x.operands), *((name, key(v)) for name, v in x.options.items())


def _with_formulas(outputs: list[Line]) -> list[Line]:
    outputs = rewritten(outputs, _formulas.simplify, _formulas.activation, _formulas.norm)
    outputs = rewritten(outputs, _formulas.simplify, _formulas.instance_norm, _formulas.group_norm)
    return rewritten(outputs, _formulas.norm_parameters, _attention.attention)


def fused(outputs: list[Line]) -> list[Line]:
    """The same values, from fewer lines."""
    rules = _folding.margins, _folding.affine, _folding.residual, _folding.activation
    outputs = rewritten(_with_formulas(outputs), *rules)
    _folding.merge_products(outputs)
    return outputs
