"""Finds the runs of calls in a graph that one operation can replace."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from ..kernels.constraints import Constraints
from ._attention import Attention
from ._calls import arguments, example, hints, is_dense, memory_order, mutates, name, per_axis
from ._epilogues import Epilogues, max_pool
from ._layers import Convolution, Linear, Product, Upsampling
from ._moves import Join, MaxPool
from ._specs import FusedOpSpec
from ._transposed import TransposedConvolution
from ._weights import Weight, find_weights

_CONV_ARGUMENTS = "input weight bias stride padding dilation groups"
_TRANSPOSED_ARGUMENTS = "input weight bias stride padding output_padding groups dilation"


def _placeholder(*_operands: Any) -> None:
    """The target of a node that has a spec, until the graph is made runnable."""


def fuse(graph: Graph, constraints: Constraints, fixed: Collection[Node]) -> None:
    """Replaces runs of calls by single nodes, each with a spec in `meta["operation"]`.

    A layer whose result is in `fixed` is not worth a kernel, since it will be computed only once.
    """
    _Fuser(graph, constraints).run(fixed)


class _Fuser:
    def __init__(self, graph: Graph, constraints: Constraints) -> None:
        self._graph, self._weights = graph, find_weights(graph)
        self._constraints, self._epilogues = constraints, Epilogues(self._weights)

    def run(self, fixed: Collection[Node]) -> None:
        matchers: dict[str, Callable[[Node], FusedOpSpec | None]] = {
            "conv1d": self._convolution,
            "conv2d": self._convolution,
            "conv3d": self._convolution,
            "conv_transpose1d": self._transposed,
            "conv_transpose2d": self._transposed,
            "conv_transpose3d": self._transposed,
            "linear": self._linear,
            "addmm": self._addmm,
            "max_pool2d": max_pool,
            "scaled_dot_product_attention": self._attention,
        }
        matchers |= dict.fromkeys(("matmul", "mm", "bmm"), self._product)
        matchers |= dict.fromkeys(("cat", "concat", "concatenate"), self._join)
        for node in list(self._graph.nodes):
            passed_over = node._erased or node in self._weights or node in fixed
            match = None if passed_over else matchers.get(name(node))
            spec = match(node) if match and is_dense(node) and not mutates(node) else None
            # Attention checks its own operands, since its mask may be boolean.
            if spec and (spec.kind is Attention or all(is_dense(o, node) for o in spec.operands)):
                self._replace(node, self._epilogues.absorb(spec, node), spec)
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

    def _join(self, node: Node) -> FusedOpSpec | None:
        call = arguments(node, "tensors dim")
        parts = call["tensors"]
        if not isinstance(parts, list | tuple):
            return None
        images = all(is_dense(part) and example(part).ndim in (4, 5) for part in parts)
        images = images and call["dim"] in (1, 1 - example(node).ndim)
        return FusedOpSpec(Join, list(parts)) if images and len(parts) > 1 else None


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
