"""The rules for functions of each element."""

import math
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from .rules import (
    RULES,
    Expr,
    as_number,
    axis_of,
    function,
    require,
    reshape,
    rule,
    shape_of,
    sliced,
)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else function("multiply", x, factor)


def _clamped(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else function("maximum", x, low)
    return x if high is None else function("minimum", x, high)


def _unary(names: str, formula: Callable[[Any], Expr]) -> None:
    rule(names)(lambda node, input, inplace=False: formula(input))


def _binary(names: str, formula: Callable[[Any, Any], Expr]) -> None:
    rule(names)(lambda node, input, other: formula(input, other))


for _op in (
    "abs",
    "sqrt",
    "exp",
    "log",
    "sin",
    "cos",
    "erf",
    "tanh",
    "sigmoid",
    "silu",
    "hardswish",
):
    _unary(_op, lambda x, op=_op: function(op, x))  # type: ignore[misc]
_unary("neg", lambda x: function("multiply", x, -1))
_unary("square", lambda x: function("multiply", x, x))
_unary("reciprocal", lambda x: function("divide", 1, x))
_unary("rsqrt", lambda x: function("divide", 1, function("sqrt", x)))
_unary("relu", lambda x: function("maximum", x, 0))
_unary("relu6", lambda x: _clamped(x, 0, 6))
_unary("hardsigmoid", lambda x: function("divide", _clamped(function("add", x, 3), 0, 6), 6))
_binary("mul multiply rmul", lambda a, b: function("multiply", a, b))
_binary("div divide truediv true_divide", lambda a, b: function("divide", a, b))
_binary("rsub", lambda a, b: function("subtract", b, a))
_binary("maximum", lambda a, b: function("maximum", a, b))
_binary("minimum", lambda a, b: function("minimum", a, b))


@rule("add radd")
def _add(node: Node, input: Any, other: Any, *, alpha: Any = 1) -> Expr:
    return function("add", input, _scaled(other, alpha))


@rule("sub subtract")
def _subtract(node: Node, input: Any, other: Any, *, alpha: Any = 1) -> Expr:
    return function("subtract", input, _scaled(other, alpha))


@rule("pow")
def _power(node: Node, input: Any, exponent: Any) -> Any:
    if as_number(exponent) == 3:
        return function("multiply", function("multiply", input, input), input)
    named = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    require(exponent in named)
    return RULES[named[exponent]](node, input)


@rule("clamp clip clamp_min")
def _clamp(node: Node, input: Any, min: Any = None, max: Any = None) -> Any:
    return _clamped(input, min, max)


@rule("hardtanh")
def _hardtanh(node: Node, input: Any, min_val: Any = -1, max_val: Any = 1, inplace: Any = 0) -> Any:
    return _clamped(input, min_val, max_val)


def _selected(condition: Any, input: Any, other: Any) -> Expr:
    """For a mask of zeros and ones. What is not kept becomes -0, which changes no sum."""
    kept = function("keep_if", input, condition), function("keep_unless", other, condition)
    return function("add", *kept)


@rule("where")
def _where(node: Node, condition: Any, input: Any, other: Any) -> Expr:
    return _selected(condition, input, other)


@rule("masked_fill")
def _masked_fill(node: Node, input: Any, mask: Any, value: Any) -> Expr:
    return _selected(mask, value, input)


@rule("gelu")
def _gelu(node: Node, input: Any, approximate: str = "none") -> Expr:
    return function("gelu" if approximate == "none" else "gelu_tanh", input)


@rule("leaky_relu")
def _leaky_relu(node: Node, input: Any, negative_slope: Any = 0.01, inplace: Any = False) -> Expr:
    return function("leaky_relu", input, negative_slope)


@rule("prelu")
def _prelu(node: Node, input: Any, weight: Any) -> Expr:
    require(len(shape_of(input)) >= 2)
    return function("leaky_relu", input, _by_channel(weight, input))


@rule("glu")
def _glu(node: Node, input: Any, dim: Any = -1) -> Expr:
    axis = axis_of(input, dim)
    half = shape_of(node)[axis]
    value, gate = (sliced(input, axis, start, half) for start in (0, half))
    return function("multiply", value, function("sigmoid", gate))


def _by_channel(values: Any, like: Node) -> Expr:
    return reshape(values, [math.prod(shape_of(values)), *[1] * (len(shape_of(like)) - 2)])
