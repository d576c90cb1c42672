"""Takes into a layer's spec the calls around it that its kernel can do as well."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from ..kernels.activations import GraphActivation
from ..kernels.kernel import ACTIVATIONS
from . import _autocast
from ._attention import Attention
from ._calls import arguments, example, hints, is_dense, is_opaque, mutates, name, per_axis
from ._layers import Convolution, Linear, Norm, Product
from ._moves import Join, MaxPool
from ._specs import FusedOpSpec
from ._transposed import TransposedConvolution
from ._weights import Weight

_GRAPH_ACTIVATIONS = ("gelu_tanh", "sigmoid", "leaky_relu")
_AFFINE = {"mul": "mul", "truediv": "div", "div": "div", "add": "add", "sub": "sub"}
_AFFINE |= {"imul": "mul", "itruediv": "div", "iadd": "add", "isub": "sub"}
_POOL_ARGUMENTS = "input kernel_size stride padding dilation ceil_mode return_indices"


class Epilogues:
    def __init__(self, weights: Mapping[Node, Weight]) -> None:
        self._weights = weights

    def absorb(self, spec: FusedOpSpec, first: Node) -> list[Node]:
        """Returns the calls that the spec now stands for, of which `first` is the layer."""
        chain = [first]
        if spec.kind in (Attention, MaxPool, Join):
            return chain
        for takes in (self._norm, self._affine, self._residual, self._activation, self._pooling):
            while (user := _sole_user(chain[-1])) and is_dense(user, first):
                if not takes(spec, chain[-1], user):
                    break
                chain.append(user)
                if takes != self._affine:
                    break
        return [*self._margins(spec, first), *chain]

    def _margins(self, spec: FusedOpSpec, layer: Node) -> list[Node]:
        """Takes into a convolution the `pad` with zeros that comes before it."""
        pad = spec.operands[0]
        if spec.kind is not Convolution or name(pad) != "pad" or _sole_user(pad) is not layer:
            return []
        call = arguments(pad, "input pad mode value", mode="constant")
        padding = spec.settings["padding"]
        if call["mode"] != "constant" or call["value"] or isinstance(padding, str):
            return []
        margins = tuple(call["pad"]) if isinstance(call["pad"], tuple | list) else (None,)
        if len(margins) > 2 * len(padding) or not all(type(m) is int and m >= 0 for m in margins):
            return []
        spec.operands[0], spec.settings["margins"] = call["input"], margins
        return [pad]

    def _affine(self, spec: FusedOpSpec, value: Node, user: Node) -> bool:
        """A scale or a shift by a number, or by a weight with one value for each output channel."""
        function, result = _AFFINE.get(name(user).removesuffix("_")), example(value)
        if not function or len(user.args) != 2 or user.kwargs or "weight" not in spec.settings:
            return False
        if result.dtype.itemsize < 4:
            return False  # A small scale would take a half type's weights out of range.
        other = user.args[1]
        if other is value and function in ("mul", "add") and not mutates(user):
            other = user.args[0]
        elif user.args[0] is not value:
            return False
        if isinstance(other, Node):
            if other not in self._weights or not is_dense(other, value):
                return False
            if not _is_by_channel(example(other), result, -1 if spec.kind is Linear else 1):
                return False
            other = self._weights[other]
        elif not (isinstance(other, int | float) and math.isfinite(other) and other):
            return False
        spec.settings["affine"] = (*spec.settings.get("affine", ()), (function, other))
        return True

    def _norm(self, spec: FusedOpSpec, value: Node, user: Node) -> bool:
        if name(user) != "batch_norm" or spec.kind is Product:
            return False
        if user.target is functional.batch_norm:
            names = "input running_mean running_var weight bias training momentum eps"
        else:
            names = "input weight bias running_mean running_var training momentum eps"
        call = arguments(user, names, training=False, eps=1e-5)
        parts = [call[key] for key in ("running_mean", "running_var", "weight", "bias")]
        if (
            call["input"] is not value
            or call["training"] is not False
            or not isinstance(call["eps"], float)
            or None in parts[:2]
            or not all(part is None or part in self._weights for part in parts)
            or (spec.kind is Linear and example(value).ndim != 2)
        ):
            return False
        mean, variance, scale, shift = map(self._weights.get, parts)
        spec.settings["norm"] = Norm(mean, variance, scale, shift, call["eps"])
        return True

    def _residual(self, spec: FusedOpSpec, value: Node, user: Node) -> bool:
        adds = name(user) in ("add", "add_", "iadd") and len(user.args) == 2 and not user.kwargs
        if spec.kind not in (Convolution, TransposedConvolution) or not adds:
            return False
        left, right = user.args
        other = right if left is value else left
        if other is value or not is_dense(other, value) or (mutates(user) and left is other):
            return False
        if hints(example(other).shape) != hints(example(value).shape):
            return False
        spec.operands.append(other)
        return True

    def _activation(self, spec: FusedOpSpec, value: Node, user: Node) -> bool:
        called = name(user).removesuffix("_")
        if called in ("hardtanh", "clamp", "clip"):
            call = arguments(user, "input min_val max_val")
            bounds = call.get("min", call["min_val"]), call.get("max", call["max_val"])
            called = {(0, 6): "relu6", (0, None): "relu" * (called != "hardtanh")}.get(bounds, "")
        if called == "gelu" and user.kwargs.get("approximate", "none") != "none":
            called = "gelu_tanh"
        elif called == "leaky_relu":
            slope = arguments(user, "input negative_slope", negative_slope=0.01)["negative_slope"]
            usual = isinstance(slope, int | float) and 1e-6 < abs(slope) <= 1
            called = f"leaky_relu {float(slope)}" if usual else ""
        if called.partition(" ")[0] in _GRAPH_ACTIVATIONS:
            if not example(value).is_cpu or example(value).dtype != torch.float32:
                return False
            called = GraphActivation(called)
        elif called not in ACTIVATIONS:
            return False
        spec.settings["activation"] = called
        return True

    def _pooling(self, spec: FusedOpSpec, value: Node, user: Node) -> bool:
        if name(user) != "max_pool2d" or spec.kind is not Convolution or spec.operands[1:]:
            return False
        pool = max_pool(user)
        if not pool or tuple(pool.settings.values()) != ((2, 2), (2, 2), (0, 0), False):
            return False
        spec.settings["max_pool"] = True
        return True


def max_pool(node: Node) -> FusedOpSpec | None:
    call = arguments(node, _POOL_ARGUMENTS, padding=0, dilation=1)
    settings: dict[str, Any] = {
        "window": per_axis(call["kernel_size"], 2),
        "stride": per_axis(call["stride"] or call["kernel_size"], 2),
        "padding": per_axis(call["padding"], 2),
        "ceil_mode": bool(call["ceil_mode"]),
    }
    plain = per_axis(call["dilation"], 2) == (1, 1) and None not in settings.values()
    plain = plain and is_dense(node) and example(node).ndim == 4
    return FusedOpSpec(MaxPool, [call["input"]], settings) if plain else None


def _is_by_channel(values: Any, result: Any, axis: int) -> bool:
    """Whether it broadcasts to the result, and varies along that axis at most."""
    sizes = [1] * (result.ndim - values.ndim) + list(values.shape)
    if len(sizes) > result.ndim or not all(type(size) is int for size in sizes):
        return False
    return sizes.pop(axis) in (1, *hints([result.shape[axis]])) and set(sizes) <= {1}


def _sole_user(node: Node) -> Node | None:
    """The only user, if the node's work can be put off until then: nothing between them writes,
    or turns autocast on or off."""
    if len(node.users) != 1:
        return None
    [user] = node.users
    between = node.next
    while between is not user:
        if mutates(between) or is_opaque(between) or _autocast.is_boundary(between):
            return None
        between = between.next
    return None if user.kwargs.get("out") is not None else user
