"""Replaces each stretch of a model by one node of the custom operator."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..kernels.constraints import Constraints
from ..kernels.fields import Fields
from ..selector.workloads.onnx_model import all_nodes, in_order, marked, subgraphs, unmark
from . import _program
from ._facts import Facts
from ._files import ModelFile
from ._layers import holds_weights
from ._partition import OF_CONSTANTS, Partition, Stretch, free_names, fused
from ._program import DOMAIN, OPERATOR, VERSION, Value, line, read
from ._sizes import size_of
from ._work import Account, flops_of

_LARGEST_INFERRED = 1024  # Elements. Shape inference reads no larger constant.


def rewrite(
    file: ModelFile,
    max_error: float | None = None,
    *,
    take_all: bool = False,
    variables: Collection[str] = (),
) -> Account:
    """Changes the file's model. `variables` names initializers whose values may be replaced."""
    check_budget(max_error)
    with file.reading():
        file.model = _inlined(file.model)

        def reader(tensor: Any) -> Any:
            return None if tensor.name in variables else file.reader(tensor)

        graph = file.model.graph
        if file.model.ir_version < 4:  # Until then, each constant had to be an input too.
            file.model.ir_version = 4
            _keep(graph.input, {v.name for v in graph.input} - {t.name for t in graph.initializer})
        facts = Facts(graph, reader)
        is_open = any(each.count == math.inf for each in facts.values.values())
        rewriter = _Rewriter(file, max_error, take_all)
        rewriter.account.guessed = any(facts[each.name].count == math.inf for each in graph.input)
        rewriter.rewrite(facts, Facts(graph, reader, guide=facts) if is_open else facts)
    unmark(file.model)
    imports = file.model.opset_import
    if rewriter.account.stretches and DOMAIN not in (each.domain for each in imports):
        imports.add(domain=DOMAIN, version=1)
    return rewriter.account


def check_budget(max_error: float | None) -> None:
    Constraints(max_error=max_error)
    if max_error is not None and max_error < np.finfo(np.float32).eps:
        rule = "no kernel's error is smaller than float32's roundoff"
        Fields("optimize a model").reject("max_error", max_error, rule)


def _inlined(model: Any) -> Any:
    """Functions stay as they are if they differ from the model on a version."""
    imports = [each for owner in (*model.functions, model) for each in owner.opset_import]
    versions = {
        (each.domain.replace("ai.onnx", "") and each.domain, each.version) for each in imports
    }
    agree = len(dict(versions)) == len(versions)
    model = marked(model, inline=agree)
    for domain, version in sorted(versions) if agree else ():
        if domain and domain not in (each.domain for each in model.opset_import):
            model.opset_import.add(domain=domain, version=version)
    return model


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    yield from (each for node in all_nodes(graph.node) for each in subgraphs(node))


def _keep(entries: Any, names: Collection[str]) -> None:
    for index in reversed(range(len(entries))):
        if entries[index].name not in names:
            del entries[index]


def _inferred_types(model: Any) -> dict[str, Any]:
    """What ONNX Runtime would infer of the main graph's values, but cannot through our node."""
    graph = model.graph
    small = [each for each in graph.initializer if math.prod(each.dims) <= _LARGEST_INFERRED]
    listed = {each.name for each in (*graph.input, *small)}
    inputs = [
        helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        for each in graph.initializer
        if each.name not in listed
    ]
    bare = helper.make_graph(in_order(graph.node), "", [*graph.input, *inputs], [], small)
    copy = helper.make_model(bare, opset_imports=model.opset_import, ir_version=model.ir_version)
    found = onnx.shape_inference.infer_shapes(copy).graph.value_info
    for dim in (dim for each in found for dim in each.type.tensor_type.shape.dim):
        if dim.dim_param.startswith("unk__"):
            dim.ClearField("dim_param")
    return {each.name: each.type for each in found}


class _Rewriter:
    def __init__(self, file: ModelFile, max_error: float | None, take_all: bool) -> None:
        self.account = Account()
        self._file, self._take_all = file, take_all
        self._settings = {} if max_error is None else {"max_error": float(max_error)}
        used = set[str]()
        for graph in _graphs(file.model.graph):
            used.update(each.name for each in (*graph.input, *graph.initializer, *graph.node))
            used.update(name for node in graph.node for name in node.output)
        numbered = (f"kernelpick_{number}" for number in itertools.count())
        self._names = (name for name in numbered if name not in used)
        self._types: dict[str, Any] = {}

    def rewrite(self, facts: Facts, sized: Facts) -> None:
        if not facts.is_inner:
            self._types = _inferred_types(self._file.model)
        for index, bodies in facts.inner.items():
            for body, sized_body in zip(bodies, sized.inner[index], strict=True):
                self.rewrite(body, sized_body)
        partition = Partition(facts, sized, self._take_all)
        self._count(partition, facts, sized)
        if partition.stretches:
            _Assembly(facts, self._file, self._names, self._settings).replace(partition)
            self._declare(facts, partition)

    def _count(self, partition: Partition, facts: Facts, sized: Facts) -> None:
        account = self.account
        account.stretches += len(partition.stretches)
        account.exact += sum(each.is_rounded for each in partition.stretches if self._settings)
        results = {name for each in partition.stretches for name in each.results}
        for index in partition.live:
            node, reason = facts.nodes[index], partition.reasons.get(index)
            flops = flops_of(node, sized)
            if (node.domain, node.op_type) == (DOMAIN, OPERATOR):
                account.earlier += 1
                _keep(node.attribute, {a.name for a in node.attribute} - self._settings.keys())
                node.attribute.extend(
                    itertools.starmap(helper.make_attribute, self._settings.items())
                )
            elif reason is None:
                account.layers += flops > 0
                account.taken += flops
            elif flops and reason != OF_CONSTANTS:
                account.left.setdefault(f"{node.op_type:.40} {reason}", []).append(flops)
            elif results.intersection(node.input) and node.op_type != "Shape":
                account.ends[f"{node.op_type:.40} {reason}"] += 1

    def _declare(self, facts: Facts, partition: Partition) -> None:
        graph = facts.graph
        declared = {each.name for each in (*graph.value_info, *graph.output)}
        for name in (name for each in partition.stretches for name in each.results):
            kind = None if facts.is_inner else self._types.get(name)
            if kind is None or not kind.tensor_type.elem_type:
                kind = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
            if name not in declared:
                graph.value_info.add(name=name, type=kind)
            for output in (each for each in graph.output if each.name == name):
                _complete(output.type.tensor_type, kind.tensor_type)


def _complete(declared: Any, inferred: Any) -> None:
    """Adds to a declared type what ONNX Runtime would have added."""
    declared.elem_type = TensorProto.FLOAT
    if not declared.HasField("shape") and inferred.HasField("shape"):
        declared.shape.CopyFrom(inferred.shape)
    elif len(declared.shape.dim) == len(inferred.shape.dim):
        for ours, theirs in zip(declared.shape.dim, inferred.shape.dim, strict=True):
            is_fixed = theirs.HasField("dim_value") and not ours.HasField("dim_value")
            if is_fixed or not ours.WhichOneof("value"):
                ours.MergeFrom(theirs)


class _Assembly:
    """Puts one graph's new nodes together."""

    def __init__(
        self, facts: Facts, file: ModelFile, names: Iterator[str], settings: dict[str, float]
    ) -> None:
        self._facts, self._file, self._names, self._settings = facts, file, names, settings
        self._nodes: list[Any] = []
        self._stored: dict[Value, str] = {}
        self._shapes: dict[str, Value] = {}
        self._stand_ins: dict[str, str] = {}

    def replace(self, partition: Partition) -> None:
        facts, graph = self._facts, self._facts.graph
        for stretch in partition.stretches:
            self._stand_ins |= {name: next(self._names) for name in stretch.measured}
        for stretch in partition.stretches:
            self._add_stretch(stretch)
        for index in filter(partition.reasons.__contains__, partition.live):
            self._add_original(facts.nodes[index], facts.settled.get(index))
        needed, kept = {each.name for each in graph.output}, []
        for node in reversed(list(in_order(self._nodes))):
            if needed.intersection(node.output):
                kept.append(node)
                needed |= free_names(node)
        del graph.node[:]
        graph.node.extend(reversed(kept))
        _keep(graph.initializer, needed | {each.name for each in graph.input})
        _keep(graph.value_info, needed)

    def _add(self, kind: str, inputs: list[str], result: str = "", **attributes: Any) -> str:
        result = result or next(self._names)
        self._nodes.append(helper.make_node(kind, inputs, [result], **attributes))
        return result

    def _add_original(self, node: Any, settled: Any) -> None:
        if settled is not None:
            self._add("Constant", [], node.output[0], value=numpy_helper.from_array(settled))
        elif node.input and node.input[0] in self._stand_ins:  # It is a Shape or a Size.
            ends = {each.name: each.i for each in node.attribute}
            if node.op_type == "Shape":
                self._measure(node.input[0], node.output[0], **ends)
            else:
                self._add("ReduceProd", [self._measure(node.input[0])], node.output[0], keepdims=0)
        else:
            self._nodes.append(node)

    def _measure(self, name: str, result: str = "", start: int = 0, end: int | None = None) -> str:
        """A value's shape. Its stand-in has the same, after one axis of size 0."""
        if name not in self._stand_ins:
            return self._add("Shape", [name], result)
        axes = np.arange(len(self._facts[name].shape or ()), dtype=np.int64)[start:end] + 1
        places = self._add("Constant", [], value=numpy_helper.from_array(axes))
        return self._add("Gather", [self._add("Shape", [self._stand_ins[name]]), places], result)

    def _add_stretch(self, stretch: Stretch) -> None:
        empties = [
            line("constant", value=0.0, shape=[0, *(size_of(x, axis) for axis in range(rank))])
            for name, x in stretch.measured.items()
            if (rank := len(self._facts[name].shape or ()))
        ]
        outputs = fused([*stretch.results.values(), *empties])
        lines = _program.in_order(outputs)
        tensors = _program.with_elements_needed(outputs)
        for x in lines:
            # A value that is only measured may be of any type, or another stretch's own.
            if x.op == "dim" and (value := x.operands[0].value) and x.operands[0] not in tensors:
                if value.name not in self._shapes:
                    self._shapes[value.name] = Value(self._measure(value.name))
                index = x.options["axis"] + len(value.shape or ()) * (x.options["axis"] < 0)
                x.op, x.operands = "element", [read(self._shapes[value.name])]
                x.options = {"index": index}
        prepared = {each.value for x in lines if holds_weights(x) for each in x.operands[1:]}
        program, values = _program.written(outputs)
        inputs = [self._name_of(value, value in prepared) for value in values]
        results = [*stretch.results, *(self._stand_ins[name] for name in stretch.measured)]
        attributes = {"version": VERSION, "program": program}
        if not stretch.is_rounded:  # There, a small error could change the size of what follows.
            attributes |= self._settings
        name = next(self._names)
        self._nodes.append(
            helper.make_node(OPERATOR, inputs, results, name, domain=DOMAIN, **attributes)
        )

    def _name_of(self, value: Value, is_prepared: bool) -> str:
        """A weight is prepared once only if it is an initializer of the node's own graph."""
        is_own = value.stored and self._facts.values.maps[0].get(value.name) is value
        if value.compute is None or (value.name and (is_own or not is_prepared)):
            return value.name
        if value not in self._stored:
            self._stored[value] = name = next(self._names)
            self._facts.graph.initializer.append(self._file.new_tensor(name, value.compute()))
        return self._stored[value]
