"""The outputs of the operators that ONNX Runtime adds to the standard.

Its optimizers and quantizers write them into the models that they save.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, shape_inference

from .onnx_model import attributes_of

NCHWC, NHWC = "com.microsoft.nchwc", "com.ms.internal.nhwc"
DOMAINS = ("", "com.microsoft", NCHWC, NHWC)

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    shape: Shape
    element_type: int


class UnknownSizeError(Exception):
    """An input's shape depends on data, or on a size that was not given."""


class Call:
    """A node, with what is known of its inputs."""

    def __init__(self, node: Any, tensors: Mapping[str, Tensor]) -> None:
        self.node, self._tensors = node, tensors
        self.attributes = attributes_of(node)

    def has(self, index: int) -> bool:
        return index < len(self.node.input) and bool(self.node.input[index])

    def tensor(self, index: int) -> Tensor:
        if not self.has(index) or self.node.input[index] not in self._tensors:
            raise UnknownSizeError
        return self._tensors[self.node.input[index]]

    def shape(self, index: int) -> Shape:
        return self.tensor(index).shape

    def result(self, shape: Sequence[int], typed_as: int = 0) -> list[Tensor | None]:
        """One output, with the element type of the input at `typed_as`."""
        return [Tensor(tuple(shape), self.tensor(typed_as).element_type)]

    @property
    def is_channels_last(self) -> bool:
        is_named_so = self.node.domain == NHWC or self.node.op_type.startswith("Nhwc")
        return is_named_so or bool(self.attributes.get("channels_last"))


def convolution_operands(call: Call, weight_index: int = 1) -> tuple[Shape, Shape]:
    """The input's and the weight's shapes, with the channels second."""
    x, weight = _image(call), call.shape(weight_index)
    if call.node.op_type == "NhwcConv":
        weight = _channels_first(weight)
    if call.node.domain == NCHWC:
        # The channels are padded to the vector length of the machine that saved the model, and
        # only the weight tells how far.
        x = (x[0], weight[1] * call.attributes.get("group", 1), *x[2:])
    return x, weight


def product_operands(call: Call, b_index: int = 1) -> tuple[Shape, Shape]:
    """The factors' shapes after the transpositions that the node asks for."""

    def factor(index: int, letter: str) -> Shape:
        shape = call.shape(index)
        if len(shape) > 2 and call.attributes.get(f"transBatch{letter}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        if len(shape) > 1 and call.attributes.get(f"trans{letter}"):
            shape = (*shape[:-2], shape[-1], shape[-2])
        return shape

    return factor(0, "A"), factor(b_index, "B")


def _channels_first(shape: Shape) -> Shape:
    return (shape[0], shape[-1], *shape[1:-1])


def _image(call: Call) -> Shape:
    return _channels_first(call.shape(0)) if call.is_channels_last else call.shape(0)


def _laid_out(call: Call, shape: Shape) -> list[Tensor | None]:
    return call.result((shape[0], *shape[2:], shape[1]) if call.is_channels_last else shape)


def _standard(operator: str, call: Call, *shapes: Shape) -> Shape:
    """What a standard operator gives for these shapes, with the call's attributes that it knows."""
    schema = onnx.defs.get_schema(operator)
    types = {
        f"x{index}": helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
        for index, shape in enumerate(shapes)
    }
    node = helper.make_node(operator, list(types), ["y"])
    node.attribute.extend(each for each in call.node.attribute if each.name in schema.attributes)
    dims = shape_inference.infer_node_outputs(schema, node, types)["y"].tensor_type.shape.dim
    return tuple(dim.dim_value for dim in dims)


Rule = Callable[[Call], list[Tensor | None]]


def _same(call: Call) -> list[Tensor | None]:
    return [call.tensor(0)]


def _on_image(operator: str) -> Rule:
    return lambda call: _laid_out(call, _standard(operator, call, _image(call)))


def _convolution(weight_index: int, operator: str = "Conv") -> Rule:
    def rule(call: Call) -> list[Tensor | None]:
        return _laid_out(call, _standard(operator, call, *convolution_operands(call, weight_index)))

    return rule


def _product(b_index: int = 1, typed_as: int = 0) -> Rule:
    def rule(call: Call) -> list[Tensor | None]:
        return call.result(_standard("MatMul", call, *product_operands(call, b_index)), typed_as)

    return rule


def _broadcast(*indices: int) -> Rule:
    return lambda call: call.result(np.broadcast_shapes(*map(call.shape, indices)), indices[-1])


def _quantize(call: Call) -> list[Tensor | None]:
    code = call.tensor(2).element_type if call.has(2) else TensorProto.UINT8
    return [Tensor(call.shape(0), code)]


def _quantized_concat(call: Call) -> list[Tensor | None]:
    parts = map(call.shape, range(2, len(call.node.input), 3))  # Each has a scale and a zero.
    return call.result(_standard("Concat", call, *parts), 1)


def _quantized_gather(call: Call) -> list[Tensor | None]:
    data, code = call.tensor(0)
    if code == TensorProto.UINT8:  # Several values share a byte.
        data = (*data[:-1], data[-1] * 8 // call.attributes.get("bits", 4))
    axis = call.attributes.get("gather_axis", 0) % len(data)
    return call.result((*data[:axis], *call.shape(1), *data[axis + 1 :]), 2)


def _skip_and_normalize(call: Call) -> list[Tensor | None]:
    return [call.tensor(0), None, None, call.tensor(0)]


def _embedding(typed_as: int) -> Rule:
    def rule(call: Call) -> list[Tensor | None]:
        [embedded] = call.result((*call.shape(0), call.shape(2)[1]), typed_as)
        return [embedded, Tensor(call.shape(0)[:1], TensorProto.INT32), embedded]

    return rule


def _attention(typed_as: int) -> Rule:
    def rule(call: Call) -> list[Tensor | None]:
        *_, width = call.attributes.get("qkv_hidden_sizes", [call.shape(1)[1] // 3])
        return call.result((*call.shape(0)[:2], width), typed_as)

    return rule


def _multi_head_attention(call: Call) -> list[Tensor | None]:
    query = call.shape(0)
    if len(query) == 5:  # (batch, tokens, heads, 3, width) holds the keys and values too.
        return call.result((*query[:2], query[2] * query[4]))
    value = call.shape(2) if call.has(2) else query
    return call.result((*query[:2], value[2] if len(value) == 3 else value[1] * value[3]))


def _group_query_attention(call: Call) -> list[Tensor | None]:
    *leading, width = call.shape(0)
    if not call.has(1):  # The query holds the keys and values too.
        heads = call.attributes["num_heads"]
        width = width * heads // (heads + 2 * call.attributes["kv_num_heads"])
    return call.result((*leading, width))


def _reorder_output(call: Call) -> list[Tensor | None]:
    batch, _, *image = call.shape(0)
    return _laid_out(call, (batch, call.attributes["channels"], *image))


def _upsample(call: Call) -> list[Tensor | None]:
    scales = call.attributes["scales"]
    return call.result([size * scale for size, scale in zip(call.shape(0), scales, strict=True)])


_SAME_SHAPE = """
    Affine BatchNormalization BiasAdd BiasDropout BiasGelu BiasSoftmax FastGelu Gelu GroupNorm
    GroupNormalization ImageScaler InstanceNormalization Inverse LRN LayerNormalization
    LongformerAttention MeanVarianceNormalization MemcpyFromHost MemcpyToHost MoE ParametricSoftplus
    QLinearLeakyRelu QLinearSigmoid QLinearSoftmax QMoE QuickGelu RotaryEmbedding Scale ScaledTanh
    SimplifiedLayerNormalization ThresholdedRelu Trilu
"""
_POOLS = "AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool"
_RULES: dict[str, Rule] = {
    _SAME_SHAPE: _same,
    **{name: _on_image(name) for name in f"{_POOLS} DepthToSpace SpaceToDepth".split()},
    "NhwcMaxPool": _on_image("MaxPool"),
    "QLinearAveragePool": _on_image("AveragePool"),
    "QLinearGlobalAveragePool": _on_image("GlobalAveragePool"),
    "Conv FusedConv NhwcConv NhwcFusedConv": _convolution(1),
    "ConvTranspose": _convolution(1, "ConvTranspose"),
    "QLinearConv": _convolution(3),
    "FusedGemm FusedMatMul FusedMatMulActivation GemmFastGelu TransposeMatMul": _product(),
    "DynamicQuantizeMatMul": _product(),
    "MatMulIntegerToFloat": _product(typed_as=2),
    "QGemm": lambda call: _product(3, 8 if call.has(8) else 1)(call),
    "MatMulNBits MatMulBnb4": lambda call: call.result((*call.shape(0)[:-1], call.attributes["N"])),
    "QLinearAdd QLinearMul": _broadcast(0, 3),
    "QLinearWhere": _broadcast(0, 1, 4),
    "QLinearConcat": _quantized_concat,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": lambda call: call.result(call.shape(0), 1),
    "GatherBlockQuantized": _quantized_gather,
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": _skip_and_normalize,
    "SkipGroupNorm": lambda call: _same(call) * 2,
    "BiasSplitGelu": lambda call: call.result((*call.shape(0)[:-1], call.shape(0)[-1] // 2)),
    "EmbedLayerNormalization": _embedding(2),
    "QEmbedLayerNormalization": _embedding(8),
    "Attention DecoderMaskedSelfAttention": _attention(0),
    "QAttention": _attention(2),
    "MultiHeadAttention DecoderMaskedMultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
    "ReorderInput": lambda call: call.result(_image(call)),
    "ReorderOutput": _reorder_output,
    "Upsample": _upsample,
}
_RULE_BY_NAME = {name: rule for names, rule in _RULES.items() for name in names.split()}


def rule_for(node: Any) -> Rule | None:
    """What gives the node's outputs. It leaves out those that no layer reads, such as caches."""
    return _RULE_BY_NAME.get(node.op_type) if node.domain in DOMAINS else None
