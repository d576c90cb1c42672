"""The types, shapes and constants of a graph's values, for inputs of any size.

Of what a file declares, only what ONNX Runtime enforces is trusted: the types, and the ranks and
fixed sizes of the model's inputs. Two inputs may give one name to sizes that differ in a run.
"""

import contextlib
import functools
import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper, shape_inference

from ..selector.workloads.onnx_model import attributes_of, in_order, subgraphs, version_of
from ..selector.workloads.onnx_shapes import ARITHMETIC, MISFITS, evaluate, schema_of
from . import _sizes
from ._program import Shape, Value, read

Reader = Callable[[Any], Callable[[], Any] | None]
"""Gives the function that reads a stored tensor, or None if its data cannot be reached."""

GUESSED_IMAGE, GUESSED_LENGTH = 224, 128

# Their operands share one type, so one that is known tells the others.
_ONE_TYPE = ("Add", "Sub", "Mul", "Div", "MatMul", "Gemm", "Conv", "ConvTranspose", "Concat")
# ONNX Runtime's own operators whose first result is like their first input.
_LIKE_THEIR_INPUT = ("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "SimplifiedLayerNormalization")
_LIKE_THEIR_INPUT += ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")  # type: ignore[assignment]
_SYMBOLS = itertools.count()


class NotComputedError(ValueError):
    """A constant's node is one that the onnx package cannot evaluate."""


class Facts:
    """With a `guide`, the facts of the same graph, each size that is open there gets a guess."""

    def __init__(
        self, graph: Any, reader: Reader, outer: "Facts | None" = None, guide: "Facts | None" = None
    ) -> None:
        self.graph, self.is_inner = graph, outer is not None
        self.nodes: list[Any] = list(in_order(graph.node))
        self.values: ChainMap[str, Value] = outer.values.new_child() if outer else ChainMap()
        self.inner: dict[int, list[Facts]] = {}
        """The branches and bodies of each node that has any, by its place in `nodes`."""
        self.settled: dict[int, Any] = {}
        """The results of the nodes that read only fixed sizes of values that are not constants."""
        self._reader, self._guide = reader, guide
        self._declared = {
            each.name: each.type.tensor_type.elem_type
            for each in (*graph.value_info, *graph.output)
        }
        for tensor in graph.initializer:
            self._store(tensor.name, tensor)
        for each in graph.input:  # An initializer that is listed here can be overridden.
            shape = None if outer else _shape_in(each.type)
            self.values[each.name] = Value(each.name, each.type.tensor_type.elem_type)
            if shape is not None:
                fixed = [size if isinstance(size, int) else None for size in shape]
                self.values[each.name].shape = self._named(fixed, is_input=True)
        for index, node in enumerate(self.nodes):
            self._visit(index, node)

    def __getitem__(self, name: str) -> Value:
        return self.values.get(name) or self.values.setdefault(name, Value(name))

    def _store(self, name: str, tensor: Any) -> None:
        compute = self._reader(tensor)
        self.values[name] = Value(name, tensor.data_type, tuple(tensor.dims), compute, stored=True)

    def _named(self, shape: Sequence[int | str | None], is_input: bool = False) -> Shape:
        def fresh(axis: int) -> int | str:
            if not self._guide:
                return f"size{next(_SYMBOLS)}"
            if axis == 0 and (is_input or len(shape) > 1):
                return 1
            return GUESSED_IMAGE if is_input and len(shape) == 4 else GUESSED_LENGTH

        return tuple(fresh(axis) if size is None else size for axis, size in enumerate(shape))

    def _visit(self, index: int, node: Any) -> None:
        if node.op_type == "Constant" and not node.domain and node.attribute[0].name == "value":
            return self._store(node.output[0], node.attribute[0].t)
        inputs = [self[name] if name else None for name in node.input]
        results = [Value(name, self._declared.get(name, 0), maker=node) for name in node.output]
        if bodies := subgraphs(node):
            guides = self._guide.inner[index] if self._guide else [None] * len(bodies)
            inner = zip(bodies, guides, strict=True)
            self.inner[index] = [Facts(body, self._reader, self, guide) for body, guide in inner]
        # A node that does not fit its inputs, or whose inputs are unknown, has unknown results.
        with contextlib.suppress(*MISFITS):
            if not bodies:
                self._infer(node, inputs, results)
            elif node.op_type == "If":
                self._join_branches(self.inner[index], results)
        if not node.domain and not bodies and results:
            with contextlib.suppress(TypeError, ArithmeticError, *MISFITS):
                self._evaluate(index, node, inputs, results)
        for result in filter(lambda each: each.name, results):
            if self._guide and result.shape is None:
                known = self._guide[result.name]
                result.dtype = known.dtype
                if known.shape is not None:
                    result.shape = self._named([_fixed(size) for size in known.shape])
            self.values[result.name] = result
        return None

    def _join_branches(self, branches: Sequence["Facts"], results: Sequence[Value]) -> None:
        for place, result in enumerate(results):
            a, b = (branch[branch.graph.output[place].name] for branch in branches)
            result.dtype = a.dtype or b.dtype
            if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
                pairs = zip(a.shape, b.shape, strict=True)
                result.shape = self._named([x if x == y else None for x, y in pairs])

    def _infer(self, node: Any, inputs: Sequence[Any], results: Sequence[Value]) -> None:
        given = [each for each in inputs if each]
        schema = schema_of(node)
        if node.op_type in _LIKE_THEIR_INPUT and not schema:
            for result in (results[0], *results[3:]):
                result.dtype, result.shape = given[0].dtype, given[0].shape
        if not schema:
            return
        if node.op_type in _ONE_TYPE:
            for each in given:
                each.dtype = each.dtype or max(other.dtype for other in given)
        types = {each.name: helper.make_tensor_type_proto(each.dtype, each.shape) for each in given}
        if node.op_type.startswith("Conv") and given[0].shape is None and given[1].shape:
            unknown = [None] * len(given[1].shape)
            types[given[0].name] = helper.make_tensor_type_proto(given[0].dtype, unknown)
        takes_reals = node.op_type in ("Resize", "Upsample", "Range")
        data = {
            each.name: numpy_helper.from_array(each.compute())
            for each in given
            if each.compute and each.count <= _sizes.MOST_SIZES
            if takes_reals or each.dtype in _sizes.INTEGERS
        }
        imports = [helper.make_opsetid(node.domain, version_of(node))]
        found = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
        for result in results:
            if (kind := found.get(result.name)) is not None:
                result.dtype = kind.tensor_type.elem_type or result.dtype
                shape = _shape_in(kind)
                if not node.domain and (better := _shape_by_sizes(node, inputs)) is not None:
                    pairs = zip(shape or better, better, strict=True)
                    shape = [ours if theirs is None else theirs for theirs, ours in pairs]
                result.shape = None if shape is None else self._named(shape)

    def _evaluate(self, index: int, node: Any, inputs: list[Any], results: list[Value]) -> None:
        given, result = [each for each in inputs if each], results[0]
        is_constant = all(each.compute for each in given)
        if is_constant and node.op_type in (*ARITHMETIC, "ReduceL2"):
            arrays = functools.partial(_computed, node, given)
            if max(each.count for each in results) <= _sizes.MOST_SIZES:
                arrays = functools.cache(arrays)  # type: ignore[assignment]
            for each in results:
                each.compute = lambda name=each.name: arrays()[name]
        if (sizes := self._sizes_of(node, inputs, result, is_constant)) is None:
            return
        sizes = np.asarray(sizes, object)
        if not all(isinstance(size, int) for size in sizes.flat):
            result.sizes = sizes
            return
        array = sizes.astype(helper.tensor_dtype_to_np_dtype(result.dtype))
        result.shape, result.compute = array.shape, lambda: array
        if not is_constant:
            self.settled[index] = array

    def _sizes_of(self, node: Any, inputs: list[Any], result: Value, is_constant: bool) -> Any:
        if node.op_type in ("Shape", "Size") and (shape := inputs[0].shape) is not None:
            x, attributes = read(inputs[0]), attributes_of(node)
            sizes = [_sizes.size_of(x, axis) for axis in range(len(shape))]
            sizes = sizes[attributes.get("start") : attributes.get("end")]
            return sizes if node.op_type == "Shape" else _sizes.product(sizes)
        if result.dtype not in (*_sizes.INTEGERS, TensorProto.BOOL):
            return None
        follows = is_constant or any(each and each.sizes is not None for each in inputs)
        if not follows or not inputs or result.count > _sizes.MOST_SIZES:
            return None
        arrays = [each and _sizes.sizes_in(each) for each in inputs]
        if any(each and array is None for each, array in zip(inputs, arrays, strict=True)):
            return None
        return _sizes.follow(node, attributes_of(node), arrays, result)


def _computed(node: Any, inputs: Sequence[Any]) -> dict[str, Any]:
    if node.op_type == "Identity":
        return {node.output[0]: inputs[0].compute()}
    if not (results := evaluate(node, {each.name: each.compute() for each in inputs})):
        raise NotComputedError(f"its {node.op_type:.40} of constants cannot be evaluated")
    return results


def _fixed(size: int | str) -> int | None:
    return size if isinstance(size, int) else None


def _shape_in(kind: Any) -> list[int | str | None] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]


def _shape_by_sizes(node: Any, inputs: Sequence[Any]) -> list[int | str | None] | None:
    """What the standard's inference misses, where an operand is made of other values' sizes."""

    def known(place: int) -> Any:
        sizes = _sizes.sizes_in(inputs[place]) if inputs[place:] and inputs[place] else None
        return None if sizes is None else [_sizes.known_as(size) for size in sizes.flat]

    shape = inputs[0].shape if inputs and inputs[0] else None
    match node.op_type:
        case "ConstantOfShape":
            return known(0)  # type: ignore[no-any-return]
        case "Resize":
            return None if "axes" in attributes_of(node) else known(3) or None
        case "Reshape" if (target := known(1)) is not None:
            return _reshaped(shape, target, attributes_of(node).get("allowzero", 0))
        case "Expand" if shape is not None and (target := known(1)) is not None:
            pairs = itertools.zip_longest(shape[::-1], target[::-1], fillvalue=1)
            return [_broadcast(a, b) for a, b in pairs][::-1]
        case "Slice" if shape and (axes := known(3)) and all(type(a) is int for a in axes):
            cut = {axis % len(shape) for axis in axes}
            return [None if axis in cut else size for axis, size in enumerate(shape)]
        case "Pad" if shape and not inputs[3:] and (pads := known(1)):
            margins = zip(shape, pads, pads[len(shape) :], strict=False)
            return [size if before == after == 0 else None for size, before, after in margins]
    return None


def _broadcast(a: Any, b: Any) -> Any:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    return next((size for size in (a, b) if isinstance(size, int)), None)


def _reshaped(shape: Shape | None, target: list[Any], allows_zero: bool) -> list[Any]:
    if not allows_zero:
        target = [
            (shape and shape[axis]) if size == 0 else size for axis, size in enumerate(target)
        ]
    if -1 not in target:
        return target
    rest = [size for size in target if size != -1]
    missing: int | str | None = None
    if shape is not None and None not in rest:
        ours, theirs = (Counter(s for s in each if isinstance(s, str)) for each in (shape, rest))
        whole, part = (
            _sizes.product(s for s in each if isinstance(s, int)) for each in (shape, rest)
        )
        if ours == theirs and part:
            missing = whole // part  # type: ignore[operator]
        elif whole == part and theirs <= ours and (ours - theirs).total() == 1:
            [missing] = ours - theirs
    return [missing if size == -1 else size for size in target]
