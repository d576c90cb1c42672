"""The shapes of an ONNX graph's values, also where the graph computes them from other shapes."""

import contextlib
import math
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

LARGEST_SHAPE_DATA = 1024  # Elements. Larger constants are weights, not shapes.

# What exporters compute shapes with.
_ARITHMETIC_NAMES = """
    Abs Add And Cast CastLike Ceil Concat Constant ConstantOfShape Div Equal Expand Floor Gather
    Greater Identity Less Max Min Mod Mul Neg Not Or Range ReduceProd Reshape Shape Size Slice Split
    Sqrt Squeeze Sub Transpose Unsqueeze Where
"""
_ARITHMETIC = frozenset(_ARITHMETIC_NAMES.split())
_ERRORS = shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError

Shape = tuple[int, ...]


def known_tensors(model: Any) -> dict[str, tuple[Shape, int]]:
    """Each value's shape and element type, if they do not depend on the data."""
    model = shape_inference.infer_shapes(model, data_prop=True)
    walk = _Walk(model)
    for node in model.graph.node:
        if node.domain in ("", "ai.onnx"):
            walk.infer(node)
            walk.evaluate(node)
    return {
        name: (shape, kind.tensor_type.elem_type)
        for name, kind in walk.types.items()
        if (shape := _static(kind)) is not None
    }


def _static(kind: Any) -> Shape | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    known = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims)
    return tuple(dim.dim_value for dim in dims) if known else None


class _Walk:
    """ONNX's own inference follows values through few operators. This computes the small ones."""

    def __init__(self, model: Any) -> None:
        graph, self._model = model.graph, model
        self._version = max(s.version for s in model.opset_import if s.domain in ("", "ai.onnx"))
        self.types = {v.name: v.type for v in (*graph.input, *graph.value_info, *graph.output)}
        self._values = {tensor.name: tensor for tensor in graph.initializer}
        for tensor in graph.initializer:
            self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)

    def _shapes(self, names: Any) -> list[Shape | None]:
        return [_static(self.types.get(name)) for name in names if name]

    def infer(self, node: Any) -> None:
        inputs = [name for name in node.input if name]
        if None not in self._shapes(node.output) or not all(name in self.types for name in inputs):
            return
        types = {name: self.types[name] for name in inputs}
        values = {name: self._values[name] for name in inputs if name in self._values}
        with contextlib.suppress(*_ERRORS):  # Its layers are then reported as of unknown size.
            schema = onnx.defs.get_schema(node.op_type, self._version)
            self.types |= shape_inference.infer_node_outputs(
                schema, node, types, values, opset_imports=self._model.opset_import
            )

    def evaluate(self, node: Any) -> None:
        if node.op_type not in _ARITHMETIC or any(a.t.external_data for a in node.attribute):
            return
        if any(s is None or math.prod(s) > LARGEST_SHAPE_DATA for s in self._shapes(node.output)):
            return
        operands = {name: self._operand(node, name) for name in node.input if name}
        if any(operand is None for operand in operands.values()):
            return
        # Given a bare node, the evaluator would take the newest version of its operator.
        ends = [[*map(helper.make_empty_tensor_value_info, n)] for n in (operands, node.output)]
        graph = helper.make_graph([node], "node", *ends)
        with contextlib.suppress(RuntimeError, TypeError, ValueError, LookupError):
            results = ReferenceEvaluator(graph, opsets={"": self._version}).run(None, operands)
            for name, result in zip(node.output, results, strict=True):
                self._values[name] = numpy_helper.from_array(np.asarray(result), name)

    def _operand(self, node: Any, name: str) -> Any:
        if node.op_type in ("Shape", "Size"):
            [shape] = self._shapes([name])
            return None if shape is None else np.broadcast_to(np.int8(0), shape)
        return numpy_helper.to_array(self._values[name]) if name in self._values else None
