"""Finds the runs of calls in a graph that one operation can replace."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from ..kernels.activations import GraphActivation
from ..kernels.constraints import Constraints
from ..kernels.kernel import ACTIVATIONS
from . import _autocast
from ._attention import Attention
from ._calls import (
    arguments,
    example,
    hints,
    is_dense,
    is_opaque,
    memory_order,
    mutates,
    name,
    per_axis,
)
from ._layers import Convolution, Linear, Norm, Product, Upsampling
from ._moves import Join, MaxPool
from ._operations import FusedOp
from ._transposed import TransposedConvolution
from ._weights import Weight, evaluated, find_weights, weights_in

_GRAPH_ACTIVATIONS = ("gelu_tanh", "sigmoid", "leaky_relu")
_AFFINE = {"mul": "mul", "truediv": "div", "div": "div", "add": "add", "sub": "sub"}
_AFFINE |= {"imul": "mul", "itruediv": "div", "iadd": "add", "isub": "sub"}
_CONV_ARGUMENTS = "input weight bias stride padding dilation groups"
_TRANSPOSED_ARGUMENTS = "input weight bias stride padding output_padding groups dilation"
_POOL_ARGUMENTS = "input kernel_size stride padding dilation ceil_mode return_indices"


@dataclass
class FusedOpSpec:
    """An operation whose weights are still to be taken from a call's inputs."""

    kind: Callable[..., FusedOp]
    operands: list[Node]
    settings: dict[str, Any] = field(default_factory=dict)
    title: str = ""

    def inputs(self) -> Iterator[int]:
        for weight in weights_in(self.settings):
            yield from weight.inputs()

    def identity(self, inputs: Sequence[Any]) -> Hashable:
        weights = weights_in(self.settings)
        plain = [item for item in self.settings.items() if not weights_in(item)]
        norm = self.settings.get("norm", ())
        shape = [None if isinstance(part, Weight) else repr(part) for part in norm]
        for function, value in self.settings.get("affine", ()):
            shape += function, None if isinstance(value, Weight) else repr(value)
        return self.kind, *plain, *shape, *(weight.identity(inputs) for weight in weights)

    def build(self, inputs: Sequence[Any]) -> FusedOp:
        with _autocast.region(None):  # The graph's own casts are among the weights' calls.
            return self.kind(**evaluated(self.settings, inputs))


def _placeholder(*_operands: Any) -> None:
    """The target of a node that has a spec, until the graph is made runnable."""


def fuse(graph: Graph, constraints: Constraints) -> None:
    """Replaces runs of calls by single nodes, each with a spec in `meta["operation"]`."""
    _Fuser(graph, constraints).run()


class _Fuser:
    def __init__(self, graph: Graph, constraints: Constraints) -> None:
        self._graph, self._weights = graph, find_weights(graph)
        self._constraints = constraints

    def run(self) -> None:
        matchers: dict[str, Callable[[Node], FusedOpSpec | None]] = {
            "conv1d": self._convolution,
            "conv2d": self._convolution,
            "conv3d": self._convolution,
            "conv_transpose1d": self._transposed,
            "conv_transpose2d": self._transposed,
            "conv_transpose3d": self._transposed,
            "linear": self._linear,
            "addmm": self._addmm,
            "max_pool2d": self._max_pool,
            "scaled_dot_product_attention": self._attention,
        }
        matchers |= dict.fromkeys(("matmul", "mm", "bmm"), self._product)
        matchers |= dict.fromkeys(("cat", "concat", "concatenate"), self._join)
        for node in list(self._graph.nodes):
            match = None if node._erased or node in self._weights else matchers.get(name(node))
            spec = match(node) if match and is_dense(node) and not mutates(node) else None
            # Attention checks its own operands, since its mask may be boolean.
            if spec and (spec.kind is Attention or all(is_dense(o, node) for o in spec.operands)):
                self._replace(node, self._extended(spec, node), spec)
        for node in reversed(self._weights):
            if not node.users and node.op != "placeholder":
                self._graph.erase_node(node)

    def _replace(self, layer: Node, chain: list[Node], spec: FusedOpSpec) -> None:
        """The new node stands where the last one did, since a residual may come just before it."""
        last = chain[-1]
        modules = list(layer.meta.get("nn_module_stack", {}).values())
        spec.title = modules[-1][0] if modules else ""
        if "weight" not in spec.settings:
            spec.title += "." + name(layer).replace("scaled_dot_product_", "")
        if spec.kind not in (MaxPool, Join):
            spec.settings["constraints"] = self._constraints
        with self._graph.inserting_before(last):
            fused = self._node(spec, last)
            if spec.kind is Upsampling:
                fused.meta["example_value"] = _blocks(example(spec.operands[0]), example(last))
                fused = self._node(FusedOpSpec(Join, [fused], title=spec.title), last)
        last.replace_all_uses_with(fused)
        for node in reversed(chain):
            self._graph.erase_node(node)
        if spec.kind is Join:
            self._absorb_joins(fused)

    def _node(self, spec: FusedOpSpec, like: Node) -> Node:
        node = self._graph.call_function(_placeholder, tuple(spec.operands))
        node.meta.update(operation=spec, example_value=example(like))
        return node

    def _absorb_joins(self, join: Node) -> None:
        """An upsampled image that is only concatenated goes straight to its place."""
        for part in join.all_input_nodes:
            spec = part.meta.get("operation")
            if spec and spec.kind is Join and len(part.args) == len(part.users) == 1:
                join.replace_input_with(part, part.args[0])
                self._graph.erase_node(part)

    def _held(self, like: Node, rank: int, **tensors: Any) -> dict[str, Any] | None:
        """The weight, of `rank` axes, and the bias, if both are fixed and can be used."""
        weight, bias = tensors["weight"], tensors.get("bias")
        given = {key: value for key, value in tensors.items() if value is not None}
        if not all(is_dense(value, like) and value in self._weights for value in given.values()):
            return None
        if example(weight).ndim != rank or (bias is not None and example(bias).ndim != 1):
            return None
        outputs = example(like).shape[-1 if rank == 2 else 1 - rank]
        if bias is not None and hints(example(bias).shape) != hints([outputs]):
            return None
        return {key: self._weights[value] for key, value in given.items()}

    def _convolution(self, node: Node) -> FusedOpSpec | None:
        call = arguments(node, _CONV_ARGUMENTS, stride=1, padding=0, dilation=1, groups=1)
        axes = int(name(node)[-2])
        geometry: dict[str, Any] = {
            key: per_axis(call[key], axes) for key in ("stride", "dilation")
        }
        padding, groups = 0 if call["padding"] == "valid" else call["padding"], call["groups"]
        geometry["padding"] = padding if isinstance(padding, str) else per_axis(padding, axes)
        held = self._held(node, 2 + axes, weight=call["weight"], bias=call["bias"])
        if not held or None in geometry.values() or type(groups) is not int:
            return None
        settings = held | geometry | {"groups": groups}
        spec = FusedOpSpec(Convolution, [call["input"]], settings)
        return spec if _has_kernels(node, axes) else None

    def _transposed(self, node: Node) -> FusedOpSpec | None:
        defaults = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
        call = arguments(node, _TRANSPOSED_ARGUMENTS, **defaults)
        axes = int(name(node)[-2])
        held = self._held(node, 2 + axes, weight=call["weight"], bias=call["bias"])
        if not held or not _has_kernels(node, axes):
            return None
        wanted = defaults | {"stride": hints(example(call["weight"]).shape[2:])}
        tiles = all(per_axis(call[key], axes) == per_axis(wanted[key], axes) for key in wanted)
        if tiles and axes > 1:
            return FusedOpSpec(Upsampling, [call["input"]], held)
        geometry = {key: per_axis(call[key], axes) for key in defaults}
        # A GPU has no kernel but the one that PyTorch calls itself.
        if axes == 3 or None in geometry.values() or not example(node).is_cpu:
            return None
        settings = held | geometry | {"groups": call["groups"]}
        return FusedOpSpec(TransposedConvolution, [call["input"]], settings)

    def _linear(self, node: Node) -> FusedOpSpec | None:
        call = arguments(node, "input weight bias")
        held = self._held(node, 2, weight=call["weight"], bias=call["bias"])
        return FusedOpSpec(Linear, [call["input"]], held) if held else None

    def _by_weight(self, node: Node, a: Any, b: Any, bias: Any = None) -> FusedOpSpec | None:
        if not (held := self._held(node, 2, weight=b, bias=bias)):
            return None
        return FusedOpSpec(Linear, [a], held | {"weight": Weight(None, "t", (held["weight"],))})

    def _addmm(self, node: Node) -> FusedOpSpec | None:
        if len(node.args) != 3 or node.kwargs:
            return None
        bias, a, b = node.args
        return self._by_weight(node, a, b, bias)

    def _product(self, node: Node) -> FusedOpSpec | None:
        if len(node.args) != 2 or not all(is_dense(operand) for operand in node.args):
            return None
        matrices = all(example(operand).ndim >= 2 for operand in node.args)
        general = FusedOpSpec(Product, list(node.args)) if matrices else None
        return self._by_weight(node, *node.args) or general

    def _attention(self, node: Node) -> FusedOpSpec | None:
        call = arguments(node, "query key value attn_mask dropout_p is_causal scale enable_gqa")
        operands, result = [call["query"], call["key"], call["value"]], example(node)
        settings = {"scale": call["scale"], "causal": call["is_causal"] or False}
        settings |= {"grouped": call["enable_gqa"] or False, "order": memory_order(result)}
        if (
            call["dropout_p"]
            or any(isinstance(value, Node) for value in settings.values())
            or not all(is_dense(each, node) and example(each).ndim == 4 for each in operands)
            or not result.is_cpu
            or result.dtype == torch.float64
        ):
            return None
        if (mask := call["attn_mask"]) is not None:
            if example(mask).dtype not in (torch.bool, result.dtype) or settings["causal"]:
                return None
            operands.append(mask)
        return FusedOpSpec(Attention, operands, settings)

    def _max_pool(self, node: Node) -> FusedOpSpec | None:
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

    def _join(self, node: Node) -> FusedOpSpec | None:
        call = arguments(node, "tensors dim")
        parts = call["tensors"]
        if not isinstance(parts, list | tuple):
            return None
        images = all(is_dense(part) and example(part).ndim in (4, 5) for part in parts)
        images = images and call["dim"] in (1, 1 - example(node).ndim)
        return FusedOpSpec(Join, list(parts)) if images and len(parts) > 1 else None

    def _extended(self, spec: FusedOpSpec, first: Node) -> list[Node]:
        """Takes into the spec the calls after `first` that a kernel can do as well."""
        chain = [first]
        if spec.kind in (Attention, MaxPool, Join):
            return chain
        for absorb in (self._norm, self._affine, self._residual, self._activation, self._pooling):
            while (user := _sole_user(chain[-1])) and is_dense(user, first):
                if not absorb(spec, chain[-1], user):
                    break
                chain.append(user)
                if absorb != self._affine:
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
        pool = self._max_pool(user)
        if not pool or tuple(pool.settings.values()) != ((2, 2), (2, 2), (0, 0), False):
            return False
        spec.settings["max_pool"] = True
        return True


def _has_kernels(convolution: Node, axes: int) -> bool:
    """They take a batch. A GPU has none for volumes but the one that PyTorch calls itself."""
    result = example(convolution)
    return bool(result.ndim == 2 + axes and (axes < 3 or result.is_cpu))


def _blocks(images: Any, upsampled: Any) -> Any:
    """What an `Upsampling` gives, before its blocks become pixels."""
    shape = list(upsampled.shape[:2])
    for size, larger in zip(images.shape[2:], hints(upsampled.shape[2:]), strict=True):
        shape += size, larger // hints([size])[0]
    with images.fake_mode:
        return images.new_empty(shape)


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
