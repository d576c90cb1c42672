"""The graph of an ONNX model. Its weights are not needed."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...kernels.errors import DataError
from ...kernels.operations import Conv2d
from .onnx_sizes import Sizes, combinations
from .operations import ATTENTION, RECURRENT, TRANSPOSED, convolution, product
from .workload import Entry, Workload

_READ = ("Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul")
_OTHERS = {
    "ConvTranspose": TRANSPOSED,
    "ConvInteger|QLinearConv": "int8 convolution",
    r"MatMulInteger\w*|QLinearMatMul|QGemm|DynamicQuantizeMatMul": "int8 product",
    r"\w*LSTM|GRU|RNN": RECURRENT,
    r"\w*Attention": ATTENTION,
    r"Einsum|\w*(Conv|MatMul|Gemm)\w*": "",  # Named as the file names them.
}


def read_onnx(path: Path, sizes: Sizes) -> Workload:
    whole = Workload()
    for values in combinations(sizes, f"read {path}"):
        part = _read_at(path, values)
        whole.counts.update(part.counts)
        whole.skipped.update(part.skipped)
    return whole


def _read_at(path: Path, sizes: Mapping[str, int]) -> Workload:
    try:
        import onnx.inliner
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

        from .onnx_shapes import LARGEST_SHAPE_DATA, known_tensors
    except ImportError as error:
        raise DataError(f"cannot read {path} without the onnx package: install it") from error
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
        if not model.graph.node:
            raise ValueError("it has no graph")
        constants = _drop_weights(model.graph, LARGEST_SHAPE_DATA)
        unknown = _fix_sizes(path, model.graph, sizes, constants)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        return _Graph(model.graph.node, known_tensors(model), constants, unknown).workload()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except (DecodeError, onnx.shape_inference.InferenceError, ValueError, LookupError) as error:
        raise DataError(f"cannot read {path} as an ONNX model: {error}") from error


def _drop_weights(graph: Any, largest_kept: int) -> set[str]:
    """Makes weights inputs, since shape inference copies the model. Returns every constant."""
    from onnx import helper

    constants = {tensor.name for tensor in graph.initializer}
    declared = {value.name for value in graph.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if math.prod(tensor.dims) > largest_kept or tensor.external_data:
            if tensor.name not in declared:
                value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                graph.input.append(value)
            del graph.initializer[index]
    return constants


def _fix_sizes(path: Path, graph: Any, sizes: Mapping[str, int], constants: set[str]) -> list[str]:
    """Gives the inputs' symbolic sizes values, and returns the names of those still without."""
    values = dict(sizes)
    symbols: dict[str, bool] = {}  # Whether each only ever counts the batch.
    for value in (value for value in graph.input if value.name not in constants):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value < 1:
                dim.dim_param = dim.dim_param or f"{value.name}:{axis}"
                symbols[dim.dim_param] = axis == 0 and symbols.get(dim.dim_param, True)
    if strangers := values.keys() - symbols.keys():
        known = ", ".join(symbols) or "none"
        raise ValueError(f"no input has a size named {min(strangers)}; the names are: {known}")
    values = {name: 1 for name, is_batch in symbols.items() if is_batch} | values
    for value in (*graph.input, *graph.value_info, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in values:
                dim.dim_value = values[dim.dim_param]
            elif dim.dim_value < 0:
                dim.Clear()
    return [name for name in symbols if name not in values]


class _Graph:
    def __init__(self, nodes: Any, tensors: Any, constants: set[str], unknown: list[str]) -> None:
        self._nodes, self._tensors = nodes, tensors
        self._constants, self._quantized = constants, set[str]()
        advice = "".join(f" --size {name}=N" for name in unknown)
        self._unsized = "layer of unknown size" + (advice and f": give{advice}")

    def workload(self) -> Workload:
        workload = Workload()
        for node in self._nodes:
            if self._constants.issuperset(filter(None, node.input)) and node.op_type != "If":
                self._constants.update(node.output)
            if node.op_type == "DequantizeLinear":
                self._quantized.update(node.output)
            if node.op_type in _READ and node.domain in ("", "ai.onnx", "com.microsoft"):
                workload.add(self._entry(node))
            elif reason := _unsupported(node):
                workload.add(reason)
            inner = sum(1 for nested in _nested(node) if _unsupported(nested))
            workload.add(f"layer inside {node.op_type:.40}", inner)
        return workload

    def _entry(self, node: Any) -> Entry:
        from onnx import TensorProto, helper

        operands = node.input[0], node.input[1]
        if not all(name in self._tensors for name in operands):
            return self._unsized
        (a, code), (b, _) = (self._tensors[name] for name in operands)
        quantized = self._quantized.issuperset(operands)
        dtype = "int8" if quantized else TensorProto.DataType.Name(code)
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if "Conv" in node.op_type:
            return _convolution(a, b, attributes, dtype)
        trans_a, trans_b = (bool(attributes.get(name)) for name in ("transA", "transB"))
        a, b = a[::-1] if trans_a else a, b[::-1] if trans_b else b
        return product(a, b, dtype, trans_a, trans_b, operands[1] in self._constants)


def _unsupported(node: Any) -> str | None:
    for pattern, reason in _OTHERS.items():
        if re.fullmatch(pattern, node.op_type):
            return reason or f"ONNX {node.op_type:.40}"
    return None


def _nested(node: Any) -> Iterator[Any]:
    """The nodes in branches and loop bodies, whose number of calls depends on data."""
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield inner
            yield from _nested(inner)


def _convolution(x: Any, weight: Any, attributes: dict[str, Any], dtype: str) -> Entry:
    axes = len(weight) - 2
    stride, dilation = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    pads, mode = attributes.get("pads", [0] * 2 * axes), attributes.get("auto_pad", b"")

    def padded(padding: Any) -> Entry:
        return convolution(x, weight, stride, padding, dilation, attributes.get("group", 1), dtype)

    if not mode.startswith(b"SAME"):
        return padded("valid" if mode == b"VALID" else [*zip(pads, pads[axes:], strict=False)])
    upper = padded("same")
    if mode == b"SAME_LOWER" and isinstance(upper, Conv2d):
        return padded([sides[::-1] for sides in upper.padding[-axes:]])
    return upper
