"""The nodes of an ONNX graph as entries of a workload."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import TensorProto

from ...kernels.operations import Conv2d, Conv3d
from .onnx_attention import READERS, attention_entry
from .onnx_extensions import (
    DOMAINS,
    Call,
    UnknownSizeError,
    convolution_operands,
    product_operands,
    rule_for,
)
from .onnx_model import all_nodes, names_read, subgraphs
from .onnx_shapes import Shapes, schema_of
from .operations import ATTENTION, RECURRENT, convolution, cropping, product, transposed_convolution
from .workload import Entry

_CONVOLUTIONS = ("Conv", "FusedConv", "NhwcConv", "NhwcFusedConv", "ConvTranspose")
_PRODUCTS = ("Gemm", "FusedGemm", "GemmFastGelu")
_STACKED_PRODUCTS = ("MatMul", "FusedMatMul", "FusedMatMulActivation", "TransposeMatMul")
_OTHERS = {
    "ConvInteger|QLinearConv": "int8 convolution",
    r"MatMulInteger\w*|QLinearMatMul|QGemm|DynamicQuantizeMatMul": "int8 product",
    r"\w*LSTM|GRU|RNN": RECURRENT,
    r"\w*Attention": ATTENTION,
    # These are named as the file names them.
    r"Einsum|Q?MoE|(Linear|SVM)(Classifier|Regressor)|\w*(Conv|MatMul|Gemm)\w*": "",
}


def entries(shapes: Shapes, advice: str) -> Iterator[Entry]:
    """`advice` says which sizes the user has yet to give, if any."""
    dequantized = {
        name for node in shapes.nodes if node.op_type == "DequantizeLinear" for name in node.output
    }
    for node in shapes.nodes:
        is_layer = node.op_type in (*_CONVOLUTIONS, *_PRODUCTS, *_STACKED_PRODUCTS)
        is_layer = is_layer and node.domain in DOMAINS
        # ONNX Runtime's Attention starts with a product, which makes its queries, keys and values.
        if is_layer or (node.domain, node.op_type) == ("com.microsoft", "Attention"):
            yield _layer(node, shapes, dequantized.issuperset(node.input[:2]), advice)
        if (node.domain, node.op_type) in READERS:
            yield _attention(node, shapes, advice)
        elif not is_layer and (reason := _skip_reason(node)):
            yield reason
        for graph in subgraphs(node):  # How often these run depends on data.
            for _ in filter(_skip_reason, all_nodes(graph.node)):
                yield f"layer inside {node.op_type:.40}"


def layer_inputs(graph: Any) -> set[str]:
    """What the layers read, and the branches and bodies that may hold some."""
    holders = (node for node in graph.node if subgraphs(node) or _skip_reason(node))
    return {name for node in holders for name in names_read(node)}


def _is_known(node: Any) -> bool:
    return bool(schema_of(node) or rule_for(node))


def _skip_reason(node: Any) -> str | None:
    """An operator that is not known here may hold any layer, so it has a reason too."""
    name = f"ONNX {node.op_type:.40}"
    for pattern, reason in _OTHERS.items():
        if re.fullmatch(pattern, node.op_type):
            return reason or name
    return None if _is_known(node) else name


def _unknown_size(inputs: Sequence[str], shapes: Shapes, advice: str) -> str:
    causes = [shapes.lost_at[name] for name in inputs if name in shapes.lost_at]
    return "layer of unknown size" + (advice or (f" after {causes[0]:.40}" if causes else ""))


def _attention(node: Any, shapes: Shapes, advice: str) -> Entry:
    call = Call(node, shapes.tensors)
    try:
        return attention_entry(call, TensorProto.DataType.Name(call.tensor(0).element_type))
    except UnknownSizeError:
        return _unknown_size(node.input, shapes, advice)


def _layer(node: Any, shapes: Shapes, is_quantized: bool, advice: str) -> Entry:
    call = Call(node, shapes.tensors)
    try:
        if 0 in (*call.shape(0), *call.shape(1)):
            return "empty layer"
    except UnknownSizeError:
        return _unknown_size(node.input[:2], shapes, advice)
    dtype = "int8" if is_quantized else TensorProto.DataType.Name(call.tensor(0).element_type)
    if node.op_type in _CONVOLUTIONS:
        return _convolution(call, dtype)
    a, b = product_operands(call)
    trans_a = len(a) > 1 and bool(call.attributes.get("transA"))
    trans_b = len(b) > 1 and bool(call.attributes.get("transB"))
    return product(a, b, dtype, trans_a, trans_b, node.input[1] in shapes.constants)


def _convolution(call: Call, dtype: str) -> Entry:
    (x, weight), attributes = convolution_operands(call), call.attributes
    axes, groups = len(weight) - 2, attributes.get("group", 1)
    stride, dilation = (attributes.get(name) or [1] * axes for name in ("strides", "dilations"))
    pads, mode = attributes.get("pads") or [0] * 2 * axes, attributes.get("auto_pad", b"")
    layout = "nhwc" if call.is_channels_last else "nchw"
    if call.node.op_type == "ConvTranspose":
        padding, extra = _crops(attributes, x[2:], weight[2:], stride, dilation)
        geometry = stride, padding, extra, dilation, groups
        return transposed_convolution(x, weight, *geometry, dtype, layout)

    def padded(padding: Any) -> Entry:
        return convolution(x, weight, stride, padding, dilation, groups, dtype, layout)

    if not mode.startswith(b"SAME"):
        return padded("valid" if mode == b"VALID" else [*zip(pads, pads[axes:], strict=False)])
    upper = padded("same")
    if mode == b"SAME_LOWER" and isinstance(upper, Conv2d | Conv3d):
        return padded([sides[::-1] for sides in upper.padding[-axes:]])
    return upper


def _crops(
    attributes: Mapping[str, Any], *by_axis: Sequence[int]
) -> tuple[list[tuple[int, int]], list[int]]:
    """A ConvTranspose's padding and output padding, from the sizes, taps, strides and dilations."""
    axes, mode = len(by_axis[0]), attributes.get("auto_pad", b"")
    pads = attributes.get("pads") or [0] * 2 * axes
    extras = attributes.get("output_padding") or [0] * axes
    outputs = attributes.get("output_shape", ())[-axes:]
    crops = []
    for axis, (size, taps, stride, dilation) in enumerate(zip(*by_axis, strict=True)):
        extra = extras[axis]
        if outputs or mode.startswith(b"SAME"):
            whole = (size - 1) * stride + (taps - 1) * dilation + 1 + extra
            total = whole - outputs[axis] if outputs else max(0, whole - size * stride)
            before = max(0, total // 2 if mode == b"SAME_UPPER" else total - total // 2)
            crops.append(cropping(before, total - before - extra, stride))
        else:
            crops.append(((pads[axis], pads[axes + axis]), extra))
    return [sides for sides, _ in crops], [extra for _, extra in crops]
