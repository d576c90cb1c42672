"""Opens an ONNX file, and puts right what ONNX Runtime tolerates and the onnx package does not."""

import graphlib
import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import helper

LARGEST_SHAPE_DATA = 1024  # Elements. Larger constants are weights, not shapes.

_VERSION = "kernelpick.opset"  # The key under which a node remembers its operator set's version.


def load_model(path: Path) -> Any:
    """The model without its weights' data, its functions inlined and its nodes marked."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    if not model.graph.node:
        raise ValueError("it has no graph")
    for tensor in model.graph.initializer:
        if not holds_shape_data(tensor):  # Inlining copies the model.
            name, code, dims = tensor.name, tensor.data_type, tensor.dims
            bare = onnx.TensorProto(name=name, data_type=code, dims=dims)
            bare.data_location = onnx.TensorProto.EXTERNAL
            tensor.CopyFrom(bare)
    model = marked(model)
    for node in all_nodes(model.graph.node):
        for graph in subgraphs(node):
            _forget_shapes(graph)
    return model


def marked(model: Any, inline: bool = True) -> Any:
    """The model with its functions inlined, and each node marked for `version_of`."""
    versions = _mark_versions(model.graph.node, model.opset_import, {})
    if not (model.functions and inline):
        return model
    _prepare_functions(model, versions)
    return onnx.inliner.inline_local_functions(model)


def unmark(model: Any) -> None:
    for node in all_nodes(model.graph.node):
        for entry in [each for each in node.metadata_props if each.key == _VERSION]:
            node.metadata_props.remove(entry)


def holds_shape_data(tensor: Any) -> bool:
    is_present = tensor.data_location != onnx.TensorProto.EXTERNAL
    return is_present and math.prod(tensor.dims) <= LARGEST_SHAPE_DATA


def version_of(node: Any) -> int:
    """The version of the operator set that the node was written for."""
    return next(int(entry.value) for entry in node.metadata_props if entry.key == _VERSION)


def attributes_of(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Sequence[Any]) -> Iterator[Any]:
    """The nodes, and those in their branches and loop bodies."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def names_read(node: Any) -> set[str]:
    """The node's inputs, and whatever its branches and loop bodies read."""
    return {name for each in all_nodes([node]) for name in each.input if name}


def in_order(nodes: Sequence[Any]) -> Iterator[Any]:
    """Each node after those that it reads from, and otherwise in the file's order."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sorter = graphlib.TopologicalSorter[int]()
    for index, node in enumerate(nodes):
        inner = {name for each in all_nodes([node]) if each is not node for name in each.output}
        sorter.add(index, *(makers[name] for name in names_read(node) - inner if name in makers))
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        yield nodes[index]


def _mark_versions(nodes: Any, imports: Any, outer: dict[str, int]) -> dict[str, int]:
    """A set that is not imported has its newest version, as in ONNX Runtime."""
    versions = outer | {_domain(each.domain): each.version for each in imports}
    for node in all_nodes(nodes):
        if node.domain:
            node.domain = _domain(node.domain)
        version = versions.get(node.domain, onnx.defs.onnx_opset_version())
        node.metadata_props.add(key=_VERSION, value=str(version))
    return versions


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _prepare_functions(model: Any, versions: dict[str, int]) -> None:
    """The inliner passes over a function at another version, and may drop default attributes."""
    defaults = defaultdict[tuple[str, str, str], list[Any]](list)
    calls = graphlib.TopologicalSorter[tuple[str, str, str]]()
    for function in model.functions:
        _mark_versions(function.node, function.opset_import, versions)
        del function.opset_import[:]
        key = function.domain, function.name, function.overload
        defaults[key] += function.attribute_proto
        calls.add(key, *map(_callee, all_nodes(function.node)))
    calls.prepare()  # Refuses a function that calls itself.
    for owner in (model.graph, *model.functions):
        for node in all_nodes(owner.node):
            given = {each.name for each in node.attribute}
            node.attribute.extend(a for a in defaults[_callee(node)] if a.name not in given)


def _callee(node: Any) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _forget_shapes(graph: Any) -> None:
    """The shapes that a branch or a loop body declares may be older than the model's inputs."""
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
