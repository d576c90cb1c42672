"""The standard's Attention, and ONNX Runtime's forms of it, as entries of a workload."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .onnx_extensions import Call, Shape
from .operations import attention
from .workload import Entry


class Heads(NamedTuple):
    """A node's operands, each as (batch, heads, tokens, width)."""

    query: Shape
    key: Shape
    value: Shape
    cached: int
    """The keys from earlier calls, which come before these."""
    masked: bool
    causal: bool
    layout: str = "blhd"


def _split(shape: Shape, heads: int) -> Shape:
    """Three axes are (batch, tokens, all the heads side by side)."""
    if heads < 1:
        raise ValueError(f"an attention has {heads} heads")
    return shape if len(shape) == 4 else (shape[0], heads, shape[1], shape[2] // heads)


def _cached(call: Call, index: int) -> int:
    return call.shape(index)[-2] if call.has(index) else 0


def _standard(call: Call) -> Heads:
    given, cached = call.attributes, _cached(call, 4)
    q = _split(call.shape(0), given.get("q_num_heads", 1))
    k, v = (_split(call.shape(index), given.get("kv_num_heads", 1)) for index in (1, 2))
    window = max(given.get(f"{side}_window_size", -1) for side in ("left", "right"))
    masked = call.has(3) or call.has(6) or window >= 0
    layout = "bhld" if len(call.shape(0)) == 4 else "blhd"
    return Heads(q, k, v, cached, masked, bool(given.get("is_causal")), layout)


def _after_product(call: Call) -> Heads:
    given = call.attributes
    widths = given.get("qkv_hidden_sizes", [call.shape(1)[1] // 3] * 3)
    q, k, v = (_split((*call.shape(0)[:2], width), given["num_heads"]) for width in widths)
    masked = call.has(3) or call.has(5)
    return Heads(q, k, v, _cached(call, 4), masked, bool(given.get("unidirectional")))


def _multi_head(call: Call) -> Heads:
    def operand(index: int) -> Shape:
        """Five axes hold the operands that follow too."""
        if not call.has(index) and index:
            return operand(index - 1)
        shape = call.shape(index)
        if len(shape) == 5:
            return shape[0], shape[2], shape[1], shape[4]
        return _split(shape, call.attributes["num_heads"])

    masked, causal = call.has(4) or call.has(5), bool(call.attributes.get("unidirectional"))
    return Heads(operand(0), operand(1), operand(2), _cached(call, 6), masked, causal)


def _grouped(call: Call) -> Heads:
    given = call.attributes
    heads, key_heads = given["num_heads"], given["kv_num_heads"]
    batch, _, tokens, width = _split(call.shape(0), heads + 2 * key_heads * (not call.has(1)))
    q, k = (batch, heads, tokens, width), (batch, key_heads, tokens, width)
    masked = call.has(10) or given.get("local_window_size", -1) >= 0
    return Heads(q, k, k, _cached(call, 3), masked, bool(given.get("causal", True)))


READERS: dict[tuple[str, str], Callable[[Call], Heads]] = {
    ("", "Attention"): _standard,
    ("com.microsoft", "Attention"): _after_product,
    ("com.microsoft", "MultiHeadAttention"): _multi_head,
    ("com.microsoft", "GroupQueryAttention"): _grouped,
}


def attention_entry(call: Call, dtype: str) -> Entry:
    """Raises UnknownSizeError."""
    if call.attributes.get("softcap"):
        return "attention with capped scores"
    query, key, value, cached, masked, causal, layout = READERS[
        call.node.domain, call.node.op_type
    ](call)
    key, value = ((*shape[:2], cached + shape[2], shape[3]) for shape in (key, value))
    if 0 in (*query, *key, *value):
        return "empty layer"
    if causal and cached:
        # The queries follow the cache, so one sees every key, and several need a mask.
        causal, masked = False, masked or query[2] > 1
    scale = call.attributes.get("scale")
    if not scale or scale == np.float32(query[3] ** -0.5):  # An attribute is a float32.
        scale = None
    return attention(
        query, key, value, masked, causal, scale, dtype, layout if query[2] > 1 else "bhld"
    )
