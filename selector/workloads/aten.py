"""PyTorch's operators as entries of a workload. Needs no PyTorch."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...kernels.operations.attention import arranging
from ...kernels.strides import is_transposed, layout_of
from .operations import (
    ATTENTION,
    BACKWARD,
    RECURRENT,
    attention,
    convolution,
    product,
    transposed_convolution,
)
from .workload import Entry

CONTRACTION = "tensor contraction"
# Operators whose result is still a weight if their first argument is one.
VIEWS = ("t", "transpose", "permute", "numpy_T", "mT", "detach", "to", "_to_copy")

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution", "_convolution", "_convolution_mode")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_FACTORS = {
    "matmul": ("self", "other"),
    "linalg_matmul": ("self", "other"),
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "_int_mm": ("self", "mat2"),
    "_scaled_mm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "dot": ("self", "tensor"),
    "vdot": ("self", "other"),
    "addmv": ("mat", "vec"),
    "addmm": ("mat1", "mat2"),
    "_addmm_activation": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_ATTENTIONS = (
    "scaled_dot_product_attention",
    "_scaled_dot_product_attention_math",
    "_scaled_dot_product_flash_attention_for_cpu",
    *(f"_scaled_dot_product_{library}_attention" for library in ("flash", "efficient", "cudnn")),
)
_READ = frozenset((*_CONVOLUTIONS, *_TRANSPOSED, *_FACTORS, *_ATTENTIONS, "linear", "inner"))
# The first pattern that matches gives the reason. None marks what only sounds like a layer, and an
# empty reason stands for the operator's own name.
_OTHERS = {
    r".*((pre|un)pack(?!ed)|reorder|upsample|(flatten|quantize)_weight).*": None,
    r"(.*_)?(convolution|conv(\dd|_tbc)?|linear|matmul)_(double_)?backward.*": BACKWARD,
    r".*attention.*|_transformer_encoder_layer_fwd": ATTENTION,
    r"(.*_)?(lstm|gru|rnn)(_.*)?": RECURRENT,
    r"einsum|tensordot|bilinear|_trilinear|addbmm|chain_matmul|(linalg_)?matrix_power": CONTRACTION,
    r"linalg_(multi_dot|vecdot)|cov|corrcoef|cdist|_euclidean_dist": CONTRACTION,
    r"(.*_)?(q?conv(olution|\dd)?|q?linear|matmul|(add|s|hsp|sspadd)?mm)(_.*)?": "",
}
_QUANTIZED = ("quantized", "_quantized", "onednn", "sparse")  # Namespaces.


class Operand(NamedTuple):
    """What is known of a tensor. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    constant: bool
    itemsize: int = 1


def is_read(namespace: str, name: str) -> bool:
    """Whether `entry_of` describes the operator's calls."""
    return namespace == "aten" and name in _READ


@functools.lru_cache(4096)
def skip_reason(namespace: str, name: str) -> str | None:
    """Why the calls of an operator that is not read are skipped, or None if it is no layer."""
    reason = next((why for pattern, why in _OTHERS.items() if re.fullmatch(pattern, name)), None)
    if reason == "":
        return "quantized layer" if namespace in _QUANTIZED else f"{namespace}::{name}"[:80]
    return reason


def entry_of(name: str, arguments: Mapping[str, Any]) -> Entry | None:
    """A call, with arguments named as in the operator's schema. None if it only scales."""
    if name == "inner":
        return _inner(arguments["self"], arguments["other"])
    if name in _ATTENTIONS:
        return _attention(arguments)
    if name in _FACTORS:
        a, b = (arguments[factor] for factor in _FACTORS[name])
        return product(a.shape, b.shape, a.dtype, _transposed(a), _transposed(b), b.constant)
    x, weight = arguments["input"], arguments["weight"]
    if name == "linear":
        trans_b = not _transposed(weight)
        return product(x.shape, weight.shape[::-1], x.dtype, False, trans_b, weight.constant)
    return _convolution(x, weight, arguments, name in _TRANSPOSED or arguments.get("transposed"))


def _inner(a: Operand, b: Operand) -> Entry | None:
    """Every row of one operand times every row of the other."""
    if not a.shape or not b.shape:
        return None
    (m, k), (n, depth) = ((math.prod(each.shape[:-1]), each.shape[-1]) for each in (a, b))
    trans_a = len(a.shape) == 2 and _transposed(a)
    trans_b = min(n, k) > 1 and not (len(b.shape) == 2 and _transposed(b))
    return product((m, k), (depth, n), a.dtype, trans_a, trans_b, b.constant)


def _attention(arguments: Mapping[str, Any]) -> Entry:
    q, k, v = (arguments[name] for name in ("query", "key", "value"))
    masked = any(arguments.get(name) is not None for name in ("attn_mask", "attn_bias"))
    causal, scale = bool(arguments.get("is_causal")), arguments.get("scale")
    layout = arranging.layout_of(q.shape, q.strides) if len(q.shape) == 4 else "bhld"
    return attention(q.shape, k.shape, v.shape, masked, causal, scale, q.dtype, layout)


def _transposed(matrices: Operand) -> bool:
    return len(matrices.shape) > 1 and is_transposed(matrices)


def _convolution(
    x: Operand, weight: Operand, arguments: Mapping[str, Any], transposed: bool | None
) -> Entry:
    def per_axis(name: str, default: int) -> list[int]:
        values = list(arguments.get(name) or [default])
        return values * (len(weight.shape) - 2) if len(values) == 1 else values

    # PyTorch computes channels-last if either operand is.
    rank = max(4, len(weight.shape))
    layouts = {layout_of(each) for each in (x, weight) if len(each.shape) == rank}
    layout = "nhwc" if layouts & {"nhwc", "ndhwc"} else "nchw"
    images = x.shape if len(x.shape) == len(weight.shape) else (1, *x.shape)
    stride = per_axis("stride", 1)
    rest = per_axis("dilation", 1), arguments.get("groups", 1), x.dtype, layout
    if isinstance(word := arguments.get("padding"), str):
        return convolution(images, weight.shape, stride, word, *rest)
    padding = [(side, side) for side in per_axis("padding", 0)]
    if transposed:
        extra = per_axis("output_padding", 0)
        return transposed_convolution(images, weight.shape, stride, padding, extra, *rest)
    return convolution(images, weight.shape, stride, padding, *rest)
