"""Opens attention layers and einsums, each one call in a graph, to show the products inside."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import functional

from . import _autocast
from ._calls import example, is_dense, listed, name
from ._einsum import as_product

_ATTENTION = inspect.signature(functional.multi_head_attention_forward)
_RARE_OPTIONS = ("bias_k", "add_zero_attn", "training", "static_k", "static_v")


def open_calls(graph: Graph) -> None:
    for node in list(graph.nodes):
        if name(node) == "multi_head_attention_forward":
            _open_attention(node)
        elif name(node) == "einsum" and node.args and isinstance(node.args[0], str):
            _open_einsum(node, *node.args)
        elif name(node) == "_transformer_encoder_layer_fwd" and not node.kwargs:
            *weights, mask, _mask_type = (*node.args, None, None)[:20]
            if mask is None and is_dense(node):
                _open_encoder_layer(node, weights)


def _open_encoder_layer(node: Node, arguments: list[Any]) -> None:
    """Under autocast, PyTorch's own call returns the half type, whatever the trace says."""
    half, traced = node.meta["autocast"], example(node)
    lowered = half and traced.is_cpu and traced.dtype != torch.float64

    def layer(*operands: Any) -> Any:
        y = _encoder_layer(*operands)
        return y.to(half) if lowered else y

    node.replace_all_uses_with(_inlined(node, layer, arguments))
    node.graph.erase_node(node)


def _is_operand(value: Any, result: Node) -> bool:
    """Whether it has the type and device of the result, or autocast gives it them."""
    cast = result.meta["autocast"] and is_dense(value) and example(value).is_cpu
    return is_dense(result) if cast else is_dense(value, result)


def _open_einsum(node: Node, equation: str, *args: Any) -> None:
    operands = listed(args)
    if len(operands) != 2 or not all(_is_operand(each, node) for each in operands):
        return
    if product := as_product(equation, *map(example, operands)):
        node.replace_all_uses_with(_inlined(node, product, operands))
        node.graph.erase_node(node)


def _open_attention(node: Node) -> None:
    bound = _ATTENTION.bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    call = bound.arguments
    sequences = [call["query"], call["key"], call["value"]]
    masks = [call["attn_mask"], call["key_padding_mask"]]
    outputs = [user for user in node.users if user.users]
    if (
        any(call[option] for option in _RARE_OPTIONS)
        or [(user.target, user.args[1:]) for user in outputs] != [(operator.getitem, (0,))]
        or not all(_is_operand(each, outputs[0]) and example(each).ndim == 3 for each in sequences)
        or not all(_is_operand(mask, outputs[0]) for mask in masks if mask)
        # With weights, a row that is wholly masked gives NaN, where fused attention gives zero.
        or (any(masks) and call["need_weights"])
        or (call["is_causal"] and not call["attn_mask"])
    ):
        return
    separate = tuple(call[f"{role}_proj_weight"] for role in "qkv")
    weight = separate if call["use_separate_proj_weight"] else call["in_proj_weight"]
    others = call["in_proj_bias"], call["out_proj_weight"], call["out_proj_bias"]
    arguments = [*sequences, call["num_heads"], weight, *others, *masks]
    outputs[0].replace_all_uses_with(_inlined(node, _multi_head_attention, arguments))
    for each in (*node.users, node):
        node.graph.erase_node(each)


def _inlined(node: Node, function: Callable[..., Proxy], arguments: list[Any]) -> Node:
    """Traces `function` into the graph before `node`, and returns the node of its result."""
    tracer, before, proxies = GraphAppendingTracer(node.graph), node.prev, dict[Node, Proxy]()
    with node.graph.inserting_before(node):
        result = function(*map_arg(arguments, lambda n: proxies.setdefault(n, Proxy(n, tracer))))
    added = before.next
    half = node.meta["autocast"]
    with example(arguments[0]).fake_mode, torch.no_grad(), _autocast.region(half):
        while added is not node:
            args, kwargs = map_arg((added.args, added.kwargs), example)
            call = added.target
            if isinstance(call, str):
                call, args = getattr(args[0], call), args[1:]
            added.meta["example_value"] = call(*args, **kwargs)
            added.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
            added.meta["autocast"] = half
            added = added.next
    return result.node


def _attend(projected: Any, heads: int, mask: Any = None) -> Any:
    """From three of (batch, tokens, width) to (batch, heads, tokens, width / heads)."""
    q, k, v = (projected[i].unflatten(2, (heads, -1)).transpose(1, 2) for i in range(3))
    return functional.scaled_dot_product_attention(q, k, v, mask)


def _multi_head_attention(
    query: Any, key: Any, value: Any, heads: int, *weights_and_masks: Any
) -> Any:
    """Tokens come before the batch here. The first weight may be a tuple of three."""
    weight, bias, out_weight, out_bias, mask, padding = weights_and_masks
    separate = isinstance(weight, tuple)
    if query is key is value and not separate:
        projected = functional.linear(query.transpose(0, 1), weight, bias).chunk(3, 2)
    else:
        weights = weight if separate else weight.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projected = [
            functional.linear(sequence.transpose(0, 1), weights[i], biases[i])
            for i, sequence in enumerate((query, key, value))
        ]
    if mask is not None and example(mask.node).ndim == 3:
        mask = mask.unflatten(0, (-1, heads))
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    mixed = _attend(projected, heads, mask).permute(2, 0, 1, 3).flatten(2)
    return functional.linear(mixed, out_weight, out_bias)


def _encoder_layer(x: Any, width: int, heads: int, *settings: Any) -> Any:
    into, out, (gelu, norm_first, eps) = settings[:2], settings[2:4], settings[4:7]
    first_norm, second_norm, widen, narrow = (settings[i : i + 2] for i in range(7, 15, 2))

    def attention(tokens: Any) -> Any:
        mixed = _attend(functional.linear(tokens, *into).chunk(3, 2), heads)
        return functional.linear(mixed.transpose(1, 2).flatten(2), *out)

    def perceptron(tokens: Any) -> Any:
        activation = functional.gelu if gelu else functional.relu
        return functional.linear(activation(functional.linear(tokens, *widen)), *narrow)

    for block, (scale, shift) in ((attention, first_norm), (perceptron, second_norm)):
        if norm_first:
            x = block(functional.layer_norm(x, (width,), scale, shift, eps)) + x
        else:
            x = functional.layer_norm(block(x) + x, (width,), scale, shift, eps)
    return x
