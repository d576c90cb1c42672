"""Says what each of PyTorch's calls is in the native graph (kernels/cpu/native/graph/graph.h).

A rule takes the call's arguments, under the names that PyTorch gives them, and returns an `Expr`.
It raises `Unsupported` to leave the call with PyTorch.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from . import _calls
from ._calls import example
from ._moves import Join, MaxPool


@dataclass(frozen=True, eq=False)
class Expr:
    """A native node. Each of its inputs is an `Expr`, a node of the traced graph, or a number."""

    op: str
    inputs: Sequence[Any]
    integers: Sequence[int] = ()
    sizes: Sequence[Any] = ()
    number: float = 0.0


class Unsupported(Exception):
    """The native graph has no node for this call, or not with these arguments."""


Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}
VIEWS: set[str] = set()
"""The calls whose results may share their operand's memory."""
SPLITS = ("split", "split_with_sizes", "chunk", "unbind")


def lower(node: Node) -> Any:
    """An `Expr`, or the operand that the call leaves as it is, or None if it has no native form.

    A call that works in place is given as if it did not.
    """
    called = _calls.name(node)
    if _calls.mutates(node):
        called = _without_writing(called)
    with contextlib.suppress(Unsupported):
        _require(is_native(node))
        if spec := node.meta.get("operation"):
            return _operation(node, spec)
        if rule := _RULES.get(called.removesuffix("_")):
            try:
                inspect.signature(rule).bind(node, *node.args, **node.kwargs)
            except TypeError:
                return None  # It has an argument that the rule does not know, such as `out`.
            _require(all(map(is_native, filter(_calls.holds_tensors, _tensors_of(node)))))
            return rule(node, *node.args, **node.kwargs)
    return None


def has_rule(called: str) -> bool:
    """Whether a call of this name has a native form, given the right arguments."""
    return called in SPLITS or _without_writing(called).removesuffix("_") in _RULES


def _without_writing(called: str) -> str:
    return called[1:] if called in ("iadd", "isub", "imul", "itruediv") else called


def is_native(node: Any) -> bool:
    """Whether it is a tensor that the native graph can hold."""
    return is_readable(node) and example(node).dtype == torch.float32


def is_readable(node: Any) -> bool:
    """Whether it is a tensor whose memory holds its values, on the CPU."""
    value = example(node)
    return (
        isinstance(value, Tensor)
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_neg() or value.is_conj())
    )


def _tensors_of(node: Node) -> list[Node]:
    return [
        each.args[0] if _calls.name(each) in SPLITS else each
        for each in node.all_input_nodes
        if not _is_legacy_empty(each)
    ]


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _rule(names: str, view: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        VIEWS.update(names.split() if view else ())
        return rule

    return register


def _shape(node: Any) -> list[Any]:
    _require(is_native(node))
    return list(example(node).shape)


def _axis(node: Node, dim: Any) -> int:
    _require(type(dim) is int and _shape(node))
    return int(dim % len(_shape(node)))


def _size(value: Any) -> Any:
    size = example(value) if isinstance(value, Node) else value
    _require(type(size) is int or isinstance(size, torch.SymInt))
    return size


def _number(value: Any) -> float:
    _require(isinstance(value, int | float))
    return float(value)


def _reshape(x: Any, shape: Sequence[Any]) -> Expr:
    return Expr("reshape", [x], sizes=shape)


def _operation(node: Node, spec: Any) -> Expr:
    if spec.kind is Join:
        n, _, *extents = _shape(node)
        parts = [_reshape(part, [n, _shape(part)[1], *extents]) for part in node.args]
        return Expr("concat", parts, [1])
    if spec.kind is MaxPool:
        geometry = [size for key in ("window", "stride", "padding") for size in spec.settings[key]]
        return Expr("max_pool", node.args, geometry + 2 * [int(spec.settings["ceil_mode"])])
    _require(is_native(node.args[0]) and all(map(is_readable, node.args)))
    return Expr("layer", node.args)


# Functions of each element


def _f(op: str, *operands: Any) -> Expr:
    _require(all(isinstance(each, Expr | int | float) or is_native(each) for each in operands))
    return Expr(op, operands)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else _f("multiply", x, factor)


def _clamped(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else _f("maximum", x, low)
    return x if high is None else _f("minimum", x, high)


def _unary(names: str, formula: Callable[[Any], Expr]) -> None:
    _rule(names)(lambda node, input, inplace=False: formula(input))


def _binary(names: str, formula: Callable[[Any, Any], Expr]) -> None:
    _rule(names)(lambda node, input, other: formula(input, other))


for _op in ("abs", "sqrt", "exp", "erf", "tanh", "sigmoid", "silu", "hardswish"):
    _unary(_op, lambda x, op=_op: _f(op, x))  # type: ignore[misc]
_unary("neg", lambda x: _f("multiply", x, -1))
_unary("square", lambda x: _f("multiply", x, x))
_unary("reciprocal", lambda x: _f("divide", 1, x))
_unary("rsqrt", lambda x: _f("divide", 1, _f("sqrt", x)))
_unary("relu", lambda x: _f("maximum", x, 0))
_unary("relu6", lambda x: _clamped(x, 0, 6))
_unary("hardsigmoid", lambda x: _f("divide", _clamped(_f("add", x, 3), 0, 6), 6))
_binary("mul multiply rmul", lambda a, b: _f("multiply", a, b))
_binary("div divide truediv true_divide", lambda a, b: _f("divide", a, b))
_binary("rsub", lambda a, b: _f("subtract", b, a))
_binary("maximum", lambda a, b: _f("maximum", a, b))
_binary("minimum", lambda a, b: _f("minimum", a, b))


@_rule("add radd")
def _add(node: Node, input: Any, other: Any, *, alpha: Any = 1) -> Expr:
    return _f("add", input, _scaled(other, alpha))


@_rule("sub subtract")
def _subtract(node: Node, input: Any, other: Any, *, alpha: Any = 1) -> Expr:
    return _f("subtract", input, _scaled(other, alpha))


@_rule("pow")
def _power(node: Node, input: Any, exponent: Any) -> Any:
    if _number(exponent) == 3:
        return _f("multiply", _f("multiply", input, input), input)
    named = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    _require(exponent in named)
    return _RULES[named[exponent]](node, input)


@_rule("clamp clip clamp_min")
def _clamp(node: Node, input: Any, min: Any = None, max: Any = None) -> Any:
    return _clamped(input, min, max)


@_rule("hardtanh")
def _hardtanh(node: Node, input: Any, min_val: Any = -1, max_val: Any = 1, inplace: Any = 0) -> Any:
    return _clamped(input, min_val, max_val)


@_rule("gelu")
def _gelu(node: Node, input: Any, approximate: str = "none") -> Expr:
    return _f("gelu" if approximate == "none" else "gelu_tanh", input)


@_rule("leaky_relu")
def _leaky_relu(node: Node, input: Any, negative_slope: Any = 0.01, inplace: Any = False) -> Expr:
    return _f("leaky_relu", input, negative_slope)


@_rule("prelu")
def _prelu(node: Node, input: Any, weight: Any) -> Expr:
    _require(len(_shape(input)) >= 2)
    return _f("leaky_relu", input, _by_channel(weight, input))


@_rule("glu")
def _glu(node: Node, input: Any, dim: Any = -1) -> Expr:
    axis = _axis(input, dim)
    half = _shape(node)[axis]
    value, gate = (_slice(input, axis, start, half) for start in (0, half))
    return _f("multiply", value, _f("sigmoid", gate))


def _by_channel(values: Any, like: Node) -> Expr:
    return _reshape(values, [math.prod(_shape(values)), *[1] * (len(_shape(like)) - 2)])


# Views, and moves


@_rule("view view_as reshape reshape_as flatten unflatten unsqueeze squeeze", view=True)
def _reshaped(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    _require(not _calls.mutates(node))
    return _reshape(input, _shape(node))


@_rule("expand expand_as broadcast_to", view=True)
def _expand(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    return Expr("expand", [input], sizes=_shape(node))


@_rule("to float type_as detach contiguous", view=True)
@_rule("clone")
def _unchanged(node: Node, input: Any, *args: Any, **kwargs: Any) -> Any:
    return input


@_rule("permute", view=True)
def _permute(node: Node, input: Any, *axes: Any, dims: Any = None) -> Expr:
    order = dims or (axes[0] if axes and isinstance(axes[0], tuple | list) else axes)
    return Expr("permute", [input], [_axis(input, axis) for axis in order])


@_rule("transpose swapaxes", view=True)
def _transpose(node: Node, input: Any, dim0: Any, dim1: Any) -> Expr:
    axes, a, b = list(range(len(_shape(input)))), _axis(input, dim0), _axis(input, dim1)
    axes[a], axes[b] = b, a
    return Expr("permute", [input], axes)


@_rule("t getattr", view=True)
def _transposed(node: Node, input: Any, attribute: str = "T") -> Any:
    _require(attribute in ("T", "mT"))
    if attribute == "mT":
        return _RULES["transpose"](node, input, -2, -1)
    return Expr("permute", [input], range(len(_shape(input)))[::-1])


def _slice(x: Any, axis: int, start: Any, count: Any, step: int = 1) -> Expr:
    return Expr("slice", [x], [axis, step], [start, count])


@_rule("narrow", view=True)
def _narrow(node: Node, input: Any, dim: Any, start: Any, length: Any) -> Expr:
    return _slice(input, _axis(input, dim), _size(start), _size(length))


@_rule("select", view=True)
def _select(node: Node, input: Any, dim: Any, index: Any) -> Expr:
    return _reshape(_slice(input, _axis(input, dim), _size(index), 1), _shape(node))


@_rule("getitem", view=True)
def _index(node: Node, input: Any, index: Any) -> Expr:
    if _calls.name(input) in SPLITS:
        return _piece(node, input, index)
    items = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in items:
        at, taken = items.index(Ellipsis), sum(item not in (None, Ellipsis) for item in items)
        items[at : at + 1] = [slice(None)] * (len(_shape(input)) - taken)
    x, axes, sizes = input, iter(range(len(_shape(input)))), iter(_shape(node))
    for item in items:
        if item is None:
            next(sizes)
        elif isinstance(item, slice):
            step = 1 if item.step is None else item.step
            _require(type(step) is int)
            x = _slice(x, next(axes), _size(item.start or 0), next(sizes), step)
        else:
            start = _size(item)
            x = _slice(x, next(axes), start, 1)
    return _reshape(x, _shape(node))


def _piece(node: Node, split: Node, index: Any) -> Expr:
    """One of the tensors that a split gives."""
    unbinds = _calls.name(split) == "unbind"
    call = _calls.arguments(split, "input dim" if unbinds else "input sizes dim", dim=0)
    _require(type(index) is int and index >= 0 and "axis" not in call)
    axis = _axis(call["input"], call["dim"])
    if unbinds:
        return _reshape(_slice(call["input"], axis, index, 1), _shape(node))
    start = sum(piece.shape[axis] for piece in example(split)[:index])
    return _slice(call["input"], axis, start, _shape(node)[axis])


def _is_legacy_empty(node: Node) -> bool:
    """`cat` passes over a tensor of shape (0,), with which caches of keys and values start."""
    value = example(node)
    return isinstance(value, Tensor) and [
        type(size) is int and not size for size in value.shape
    ] == [True]


@_rule("cat concat concatenate")
def _concatenate(node: Node, tensors: Any, dim: Any = 0) -> Expr:
    _require(isinstance(tensors, tuple | list))
    parts = [part for part in tensors if not _is_legacy_empty(part)]
    _require(parts)
    return Expr("concat", parts, [_axis(node, dim)])


@_rule("stack")
def _stack(node: Node, tensors: Any, dim: Any = 0) -> Expr:
    _require(isinstance(tensors, tuple | list))
    shape, axis = _shape(node), _axis(node, dim)
    shape[axis] = 1
    return Expr("concat", [_reshape(part, shape) for part in tensors], [axis])


@_rule("pad")
def _pad(node: Node, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Expr:
    _require(isinstance(pad, tuple | list))
    sides = [side for axis in range(len(pad) - 2, -1, -2) for side in pad[axis : axis + 2]]
    # A size that varies could become negative, which crops.
    _require(all(type(side) is int and side >= 0 for side in sides))
    if mode == "constant":
        margins = [0] * (2 * len(_shape(input)) - len(sides)) + sides
        return Expr("pad", [input], sizes=margins, number=_number(value or 0))
    _require(mode in ("reflect", "replicate") and len(sides) in (2, 4, 6))
    integers = _as_image(sides[::2], 0) + _as_image(sides[1::2], 0)
    return _on_images(node, input, len(sides) // 2, f"pad_{mode}", integers)


@_rule("pixel_shuffle")
def _pixel_shuffle(node: Node, input: Any, upscale_factor: Any) -> Expr:
    _require(len(_shape(input)) == 4)
    (n, _, h, w), c, r = _shape(input), _shape(node)[1], _size(upscale_factor)
    # Merging the axes in this order keeps the channels last.
    blocks = Expr("permute", [_reshape(input, [n, c, r, r, h, w])], [0, 4, 2, 5, 3, 1])
    return Expr("permute", [_reshape(blocks, [n, h * r, w * r, c])], [0, 3, 1, 2])


# Sums and norms


@_rule("sum mean")
def _reduce(node: Node, input: Any, dim: Any = None, keepdim: Any = False) -> Expr:
    dims = [dim] if type(dim) is int else dim or range(len(_shape(input)))
    _require(not isinstance(dims, Node))
    axes = [_axis(input, each) for each in dims]
    return _reshape(Expr(_calls.name(node), [input], axes), _shape(node))


@_rule("softmax log_softmax")
def _softmax(node: Node, input: Any, dim: Any, _stacklevel: Any = 3, dtype: Any = None) -> Expr:
    return Expr(_calls.name(node), [input], [_axis(input, dim)])


@_rule("normalize")
def _normalize(node: Node, input: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Expr:
    _require(p == 2)
    squares = Expr("sum", [_f("multiply", input, input)], [_axis(input, dim)])
    return _f("divide", input, _f("maximum", _f("sqrt", squares), eps))


def _norm(op: str, x: Node, count: Any, weight: Any, bias: Any, eps: Any) -> Expr:
    _require(type(count) is int and (weight is not None or bias is None))
    inputs = [each for each in (x, weight, bias) if each is not None]
    return Expr(op, inputs, [count], number=_number(eps))


@_rule("layer_norm rms_norm")
def _row_norm(node: Node, input: Any, normalized_shape: Any, *args: Any, **kwargs: Any) -> Expr:
    op = _calls.name(node)
    names = "weight bias eps" if op == "layer_norm" else "weight eps"
    call = _calls.arguments(node, f"input shape {names}")
    eps = 1e-5 if op == "layer_norm" else torch.finfo(torch.float32).eps
    row = example(normalized_shape) or normalized_shape
    _require(isinstance(row, tuple | list))
    eps = eps if call["eps"] is None else call["eps"]
    return _norm(op, input, len(row), call["weight"], call.get("bias"), eps)


@_rule("group_norm")
def _group_norm(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    call = _calls.arguments(node, "input num_groups weight bias eps", eps=1e-5)
    return _norm("group_norm", input, call["num_groups"], call["weight"], call["bias"], call["eps"])


@_rule("batch_norm instance_norm")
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
        _require(instance and mean is None and variance is None)
        return _norm("group_norm", input, _shape(input)[1], weight, bias, call["eps"])
    scale = _f("divide", weight or 1, _f("sqrt", _f("add", variance, call["eps"])))
    shift = _f("subtract", bias or 0, _f("multiply", mean, scale))
    by_channel = [_shape(input)[1], *[1] * (len(_shape(input)) - 2)]
    scaled = _f("multiply", input, _reshape(scale, by_channel))
    return _f("add", scaled, _reshape(shift, by_channel))


# Pooling and resizing


def _on_images(
    node: Node, x: Node, axes: int, op: str, integers: Sequence[int] = (), sized: bool = False
) -> Expr:
    """Or on volumes. A batch of one-dimensional signals goes through as images of one row."""
    _require(len(_shape(x)) == 2 + axes)
    before, after = ([*s[:2], 1, s[2]] if axes == 1 else s for s in (_shape(x), _shape(node)))
    images = Expr(op, [_reshape(x, before)], integers, after[2:] if sized else ())
    return _reshape(images, _shape(node))


def _as_image(values: Sequence[int], neutral: int) -> list[int]:
    """One for each axis, where a one-dimensional signal gains a first."""
    return [neutral, *values] if len(values) == 1 else list(values)


def _flag(value: Any, axes: int) -> list[int]:
    return _as_image([int(bool(value))] * axes, 0)


def _windows(node: Node, window: Any, stride: Any, padding: Any) -> tuple[int, list[int]]:
    """The number of axes, and the geometry along each."""
    axes, geometry = int(_calls.name(node)[-2]), []
    for value, neutral in ((window, 1), (stride or window, 1), (padding, 0)):
        _require(sizes := _calls.per_axis(value, axes))
        geometry += _as_image(sizes or (), neutral)
    return axes, geometry


@_rule("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    names = "input kernel_size stride padding ceil_mode count_include_pad divisor_override"
    call = _calls.arguments(node, names, padding=0, count_include_pad=True)
    _require(call["divisor_override"] is None)
    axes, geometry = _windows(node, call["kernel_size"], call["stride"], call["padding"])
    flags = _flag(call["ceil_mode"], axes) + _flag(call["count_include_pad"], axes)
    return _on_images(node, input, axes, "average_pool", geometry + flags)


@_rule("max_pool1d max_pool3d")
def _max_pool(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    names = "input kernel_size stride padding dilation ceil_mode"
    call = _calls.arguments(node, names, padding=0, dilation=1)
    axes, geometry = _windows(node, call["kernel_size"], call["stride"], call["padding"])
    _require(_calls.per_axis(call["dilation"], axes) == (1,) * axes)
    return _on_images(node, input, axes, "max_pool", geometry + _flag(call["ceil_mode"], axes))


@_rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_pool(node: Node, input: Any, output_size: Any) -> Expr:
    return _on_images(node, input, int(_calls.name(node)[-2]), "adaptive_pool", sized=True)


@_rule("interpolate")
def _interpolate(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    names = "input size scale_factor mode align_corners recompute_scale_factor antialias"
    call, axes = _calls.arguments(node, names, mode="nearest"), len(_shape(input)) - 2
    _require(axes in (1, 2, 3) and not call["antialias"])
    if (given := call["scale_factor"]) is not None and not call["recompute_scale_factor"]:
        # PyTorch steps by any other factor itself, and not by the ratio of the sizes.
        factors = given if isinstance(given, tuple | list) else [given]
        _require(all(_number(factor).is_integer() for factor in factors))
    if call["mode"] == "nearest":
        return _on_images(node, input, axes, "resize_nearest", sized=True)
    _require(call["mode"] in ("linear", "bilinear", "trilinear"))
    corners = _flag(call["align_corners"], axes)
    return _on_images(node, input, axes, "resize_linear", corners, sized=True)
