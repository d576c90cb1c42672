"""The shapes of an ONNX graph's values, worked out from its inputs one node at a time.

The shapes that a file declares for its inner values are not taken on trust: editing a model's
inputs leaves them as they were, and ONNX Runtime runs the model all the same.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from .onnx_extensions import Call, Shape, Tensor, UnknownSizeError, rule_for
from .onnx_model import (
    LARGEST_SHAPE_DATA,
    all_nodes,
    attributes_of,
    holds_shape_data,
    in_order,
    names_read,
    subgraphs,
    version_of,
)

# What exporters compute shapes with.
_ARITHMETIC_NAMES = """
    Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Div Equal Expand Flatten
    Floor Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow
    Range Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round ScatterND Slice Split
    Sqrt Squeeze Sub Tile Transpose Unsqueeze Where
"""
ARITHMETIC = frozenset(_ARITHMETIC_NAMES.split())
# These are inferred at their newest version. The older pools count a last window that lies wholly
# in the padding, which ONNX Runtime drops, and the older comparisons have no inference.
_CORRECTED = ("AveragePool", "LpPool", "MaxPool", "GreaterOrEqual", "LessOrEqual")
_UNKNOWN = -1  # A size that depends on data, in the result of a Shape node.
MISFITS = shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, LookupError


def schema_of(node: Any) -> Any:
    """The standard's definition of the node's operator, if it has one."""
    version = onnx.defs.onnx_opset_version() if node.op_type in _CORRECTED else version_of(node)
    try:
        return onnx.defs.get_schema(node.op_type, version, node.domain)
    except onnx.defs.SchemaError:
        return None


class Shapes:
    """A graph's values when its inputs' symbolic sizes are `sizes`.

    `seen` holds the arrays that some of the values had in a run, which settle their shapes.
    """

    def __init__(self, graph: Any, sizes: Mapping[str, int], seen: Mapping[str, Any]) -> None:
        self._seen = seen
        self.nodes: list[Any] = []
        """In running order. An `If` that the shapes decide is replaced by its branch."""
        self.tensors: dict[str, Tensor] = {}
        """The values whose shapes are wholly known."""
        self.constants: set[str] = set()
        self.lost_at: dict[str, str] = {}
        """For each other value, the operator at which the shapes stopped being known."""
        self._types: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        self._partial_shapes: dict[str, Any] = {}
        inner = (*graph.output, *graph.value_info)
        self._declared = {value.name: _sized(value.type, sizes) for value in inner}
        for value in graph.input:
            self._declared.pop(value.name, None)
            self._set_type(value.name, _sized(value.type, sizes))
            self._adopt_seen(value.name)
        self._walk(graph)

    def _walk(self, graph: Any) -> None:
        stored = [(tensor, tensor.dims) for tensor in graph.initializer]
        for tensor, dims in stored + [(s.values, s.dims) for s in graph.sparse_initializer]:
            self._set_type(tensor.name, helper.make_tensor_type_proto(tensor.data_type, dims))
            self.constants.add(tensor.name)
        self._values |= {each.name: each for each in graph.initializer if holds_shape_data(each)}
        for node in in_order(graph.node):
            if node.op_type == "If" and node.input[0] in self._values:
                self._take_branch(node)
            else:
                self._visit(node)

    def _take_branch(self, node: Any) -> None:
        is_true = numpy_helper.to_array(self._values[node.input[0]]).all()
        branch = attributes_of(node)["then_branch" if is_true else "else_branch"]
        self._walk(branch)
        for inner, outer in zip(branch.output, node.output, strict=True):
            copy = helper.make_node("Identity", [inner.name], [outer])
            copy.metadata_props.extend(node.metadata_props)
            self._visit(copy)

    def _visit(self, node: Any) -> None:
        self.nodes.append(node)
        inputs, outputs = ([name for name in names if name] for names in (node.input, node.output))
        inputs += sorted(filter(self._is_in_scope, names_read(node).difference(inputs)))
        for name in outputs:  # The branches of two nodes may use one name.
            self._forget(name)
        # A node that does not fit its inputs has no outputs, and what follows it is skipped.
        with contextlib.suppress(UnknownSizeError, *MISFITS):
            self._infer(node)
            self._adopt_declared(inputs, outputs)
            self._evaluate(node)
        for name in outputs:
            self._adopt_seen(name)
        varies = subgraphs(node) or node.op_type.startswith("Random")
        if self.constants.issuperset(inputs) and not varies:
            self.constants.update(outputs)
        cause = next((self.lost_at[name] for name in inputs if name in self.lost_at), node.op_type)
        self.lost_at |= {name: cause for name in outputs if name not in self.tensors}

    def _adopt_seen(self, name: str) -> None:
        if (array := self._seen.get(name)) is not None and array.dtype.kind in "biuf":
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            self._set_type(name, helper.make_tensor_type_proto(code, array.shape))
            if array.size <= LARGEST_SHAPE_DATA:
                self._values[name] = numpy_helper.from_array(array, name)

    def _is_in_scope(self, name: str) -> bool:
        return name in self._types or name in self.lost_at

    def _forget(self, name: str) -> None:
        for known in (self.tensors, self.lost_at, self._types, self._values, self._partial_shapes):
            known.pop(name, None)
        self.constants.discard(name)

    def _set_type(self, name: str, kind: Any) -> None:
        self._types[name] = kind
        if (shape := _static(kind)) is not None:
            self.tensors[name] = Tensor(shape, kind.tensor_type.elem_type)

    def _infer(self, node: Any) -> None:
        schema = schema_of(node)
        if node.op_type.startswith("Scatter") and node.input[0] in self._types:
            # The result is like the first input, even if nothing is known of the updates.
            self._set_type(node.output[0], self._types[node.input[0]])
        elif schema and schema.has_type_and_shape_inference_function:
            self._infer_standard(node, schema)
        elif rule := rule_for(node):
            for name, tensor in zip(node.output, rule(Call(node, self.tensors)), strict=False):
                if name and tensor:
                    shape, code = tensor
                    self._set_type(name, helper.make_tensor_type_proto(code, shape))

    def _infer_standard(self, node: Any, schema: Any) -> None:
        names = names_read(node)
        types = {name: self._types[name] for name in names if name in self._types}
        values = {name: self._values[name] for name in names if name in self._values}
        versions = {each.domain: version_of(each) for each in all_nodes([node])}
        imports = [helper.make_opsetid(*pair) for pair in versions.items()]
        found = shape_inference.infer_node_outputs(
            schema, node, types, values, opset_imports=imports
        )
        if node.op_type == "Reshape":  # Its target may still hold the batch of before an edit.
            ends = _static(types[node.input[0]]), _static(found[node.output[0]])
            if len({math.prod(shape) for shape in ends if shape is not None}) > 1:
                raise ValueError("the number of elements changes")
        for name, kind in found.items():
            if name:
                self._set_type(name, kind)

    def _adopt_declared(self, inputs: list[str], outputs: list[str]) -> None:
        """Where inference has no answer, takes the file's, if that is seen to be up to date."""
        if not all(name in self.tensors for name in inputs):
            return
        shapes = {name: self.tensors[name].shape for name in inputs if name not in self.constants}
        is_current = all(_static(self._declared.get(name)) == shapes[name] for name in shapes)
        for name in outputs:
            declared = _static(self._declared.get(name))
            if name in self.tensors or declared is None:
                continue
            if is_current or set(shapes.values()) == {declared}:
                self._set_type(name, self._declared[name])

    def _evaluate(self, node: Any) -> None:
        """Computes small values, since other shapes may be made of them."""
        if node.domain:
            return
        if node.op_type in ("Shape", "Size"):
            self._measure(node)
        elif node.op_type in ARITHMETIC and self._is_small(node):
            source = node.input[0] if node.op_type in ("Gather", "Slice") else ""
            partial = (
                {source: self._partial_shapes[source]} if source in self._partial_shapes else {}
            )
            missing = {name for name in node.input if name} - partial.keys()
            if missing <= self._values.keys():
                operands = {name: numpy_helper.to_array(self._values[name]) for name in missing}
                for name, result in evaluate(node, operands | partial).items():
                    if not partial or _UNKNOWN not in result:
                        self._values[name] = numpy_helper.from_array(result, name)

    def _is_small(self, node: Any) -> bool:
        return all(holds_shape_data(each.t) for each in node.attribute) and all(
            name in self.tensors and math.prod(self.tensors[name].shape) <= LARGEST_SHAPE_DATA
            for name in node.output
        )

    def _measure(self, node: Any) -> None:
        if (sizes := _sizes(self._types[node.input[0]])) is None:
            return
        attributes, [name] = attributes_of(node), node.output
        sizes = sizes[attributes.get("start") : attributes.get("end")]
        if _UNKNOWN not in sizes:
            result = np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)
            self._values[name] = numpy_helper.from_array(result, name)
        elif node.op_type == "Shape":
            self._partial_shapes[name] = np.array(sizes, np.int64)


def evaluate(node: Any, operands: dict[str, Any]) -> dict[str, Any]:
    """The node's results by name, or none if the onnx package cannot compute them."""
    # Given a bare node, the evaluator would take the newest version of its operator.
    ends = [[*map(helper.make_empty_tensor_value_info, n)] for n in (operands, node.output)]
    graph = helper.make_graph([node], "node", *ends)
    with contextlib.suppress(RuntimeError, TypeError, ArithmeticError), np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": version_of(node)}).run(None, operands)
        return dict(zip(node.output, map(np.asarray, results), strict=True))
    return {}


def _sized(kind: Any, sizes: Mapping[str, int]) -> Any:
    copy = onnx.TypeProto()
    copy.CopyFrom(kind)
    for dim in copy.tensor_type.shape.dim:
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
    return copy


def _sizes(kind: Any) -> Shape | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return tuple(max(d.dim_value, _UNKNOWN) if d.HasField("dim_value") else _UNKNOWN for d in dims)


def _static(kind: Any) -> Shape | None:
    sizes = _sizes(kind)
    return None if sizes is None or _UNKNOWN in sizes else sizes
