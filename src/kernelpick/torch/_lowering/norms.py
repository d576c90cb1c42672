"""The rules for sums and norms."""

from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from .. import _calls
from .._calls import example
from .rules import (
    Expr,
    as_number,
    axis_of,
    function,
    require,
    reshape,
    rule,
    shape_of,
)


def _axes(x: Node, dim: Any) -> list[int]:
    dims = [dim] if type(dim) is int else dim or range(len(shape_of(x)))
    require(not isinstance(dims, Node))
    return [axis_of(x, each) for each in dims]


@rule("sum mean")
def _reduce(node: Node, input: Any, dim: Any = None, keepdim: Any = False) -> Expr:
    return reshape(Expr(_calls.name(node), [input], _axes(input, dim)), shape_of(node))


@rule("linalg_vector_norm")
def _vector_norm(node: Node, x: Any, ord: Any = 2, dim: Any = None, keepdim: Any = False) -> Expr:
    require(ord in (1, 2))
    terms = function("abs", x) if ord == 1 else function("multiply", x, x)
    total = reshape(Expr("sum", [terms], _axes(x, dim)), shape_of(node))
    return total if ord == 1 else function("sqrt", total)


@rule("norm")
def _p_norm(node: Node, input: Any, p: Any = "fro", dim: Any = None, keepdim: Any = False) -> Any:
    return _vector_norm(node, input, 2 if p == "fro" else p, dim)


@rule("softmax log_softmax")
def _softmax(node: Node, input: Any, dim: Any, _stacklevel: Any = 3, dtype: Any = None) -> Expr:
    return Expr(_calls.name(node), [input], [axis_of(input, dim)])


@rule("normalize")
def _normalize(node: Node, input: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Expr:
    require(p == 2)
    squares = Expr("sum", [function("multiply", input, input)], [axis_of(input, dim)])
    return function("divide", input, function("maximum", function("sqrt", squares), eps))


def _norm(op: str, x: Node, count: Any, weight: Any, bias: Any, eps: Any) -> Expr:
    require(type(count) is int and (weight is not None or bias is None))
    inputs = [each for each in (x, weight, bias) if each is not None]
    return Expr(op, inputs, [count], number=as_number(eps))


@rule("layer_norm rms_norm")
def _row_norm(node: Node, input: Any, normalized_shape: Any, *args: Any, **kwargs: Any) -> Expr:
    op = _calls.name(node)
    names = "weight bias eps" if op == "layer_norm" else "weight eps"
    call = _calls.arguments(node, f"input shape {names}")
    eps = 1e-5 if op == "layer_norm" else torch.finfo(torch.float32).eps
    row = example(normalized_shape) or normalized_shape
    require(isinstance(row, tuple | list))
    eps = eps if call["eps"] is None else call["eps"]
    return _norm(op, input, len(row), call["weight"], call.get("bias"), eps)


@rule("group_norm")
def _group_norm(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    call = _calls.arguments(node, "input num_groups weight bias eps", eps=1e-5)
    return _norm("group_norm", input, call["num_groups"], call["weight"], call["bias"], call["eps"])


@rule("batch_norm instance_norm")
def _channel_norm(node: Node, input: Any, *args: Any, **kwargs: Any) -> Any:
    instance = _calls.name(node) == "instance_norm"
    names = "running_mean running_var", "weight bias"
    first, second = names if node.target is getattr(functional, _calls.name(node)) else names[::-1]
    own = "use_input_stats" if instance else "training"
    call = _calls.arguments(
        node, f"input {first} {second} {own} momentum eps", eps=1e-5, **{own: instance}
    )
    mean, variance, weight, bias = (call[key] for key in " ".join(names).split())
    if call[own] is not False:
        require(instance and mean is None and variance is None)
        return _norm("group_norm", input, shape_of(input)[1], weight, bias, call["eps"])
    scale = function(
        "divide", weight or 1, function("sqrt", function("add", variance, call["eps"]))
    )
    shift = function("subtract", bias or 0, function("multiply", mean, scale))
    by_channel = [shape_of(input)[1], *[1] * (len(shape_of(input)) - 2)]
    scaled = function("multiply", input, reshape(scale, by_channel))
    return function("add", scaled, reshape(shift, by_channel))
