"""PyTorch's operators as entries of a workload. Needs no PyTorch."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...kernels.strides import is_transposed, layout_of
from .operations import ATTENTION, BACKWARD, RECURRENT, TRANSPOSED, convolution, product
from .workload import Entry

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution", "_convolution")
_FACTORS = {
    "matmul": ("self", "other"),
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "_int_mm": ("self", "mat2"),
    "_scaled_mm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_OTHERS = {
    "convolution_backward": BACKWARD,
    r"conv_transpose\dd": TRANSPOSED,
    r".*attention.*|_transformer_encoder_layer_fwd": ATTENTION,
    r"lstm|gru|rnn_\w+|mkldnn_rnn_layer|_cudnn_rnn": RECURRENT,
    "einsum|tensordot|bilinear|addbmm": "tensor contraction",
    r"q(conv|linear).*|(conv\dd|linear)_(relu|dynamic).*": "quantized layer",
}
_OTHER = re.compile("|".join(f"({pattern.replace('(', '(?:')})" for pattern in _OTHERS))


class Operand(NamedTuple):
    """What is known of a tensor. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    constant: bool
    itemsize: int = 1


def is_relevant(name: str) -> bool:
    return name in _FACTORS or name in (*_CONVOLUTIONS, "linear") or bool(_OTHER.fullmatch(name))


def entry_of(name: str, arguments: Mapping[str, Any]) -> Entry:
    """A call of a relevant operator, with arguments named as in its schema."""
    if other := _OTHER.fullmatch(name):
        return list(_OTHERS.values())[(other.lastindex or 1) - 1]
    if name in _FACTORS:
        a, b = (arguments[factor] for factor in _FACTORS[name])
        return product(a.shape, b.shape, a.dtype, _transposed(a), _transposed(b), b.constant)
    if "weight" not in arguments:
        return "quantized layer"
    x, weight = arguments["input"], arguments["weight"]
    if name == "linear":
        trans_b = not _transposed(weight)
        return product(x.shape, weight.shape[::-1], x.dtype, False, trans_b, weight.constant)
    return TRANSPOSED if arguments.get("transposed") else _convolution(x, weight, arguments)


def _transposed(matrices: Operand) -> bool:
    return len(matrices.shape) > 1 and is_transposed(matrices)


def _convolution(x: Operand, weight: Operand, arguments: Mapping[str, Any]) -> Entry:
    def per_axis(name: str, default: int) -> list[int]:
        values = list(arguments.get(name) or [default])
        return values * (len(weight.shape) - 2) if len(values) == 1 else values

    padding = arguments.get("padding")
    # PyTorch computes channels-last if either operand is.
    layouts = [layout_of(each) for each in (x, weight) if len(each.shape) == 4]
    return convolution(
        x.shape if len(x.shape) == len(weight.shape) else (1, *x.shape),
        weight.shape,
        per_axis("stride", 1),
        padding if isinstance(padding, str) else [(p, p) for p in per_axis("padding", 0)],
        per_axis("dilation", 1),
        arguments.get("groups", 1),
        x.dtype,
        "nhwc" if "nhwc" in layouts else "nchw",
    )
