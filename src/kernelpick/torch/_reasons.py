"""Says why PyTorch makes each call that is left to it."""

import operator
import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..kernels.dtypes import spelled
from ..kernels.errors import ProblemError
from . import _calls, _lowering
from ._attention import Attention
from ._layers import Layer
from ._ledger import LAYERS, Part, in_kernelpick, in_pytorch
from ._moves import MaxPool
from ._steps import Step
from ._weights import find_weights

NO_LAYER = "its graph has no layer that a kernel can run"
NOT_TRANSPARENT = "something in its graph could tell if a tensor's layout or memory changed"
UNPLANNED = in_pytorch("a run of calls", "it is empty at this size, or could not be planned")
COPY_TO_PLACE = in_pytorch("copy", "a layer of its own gave a result that a native call reads")

_WITH_WEIGHTS = re.compile(r"conv(_transpose)?\dd|linear")
_WITHOUT_WEIGHTS = re.compile(
    r"addmm|b?mm|matmul|einsum|multi_head_attention_forward|scaled_dot_product_attention"
)


def parts_of_whole(graph: Graph, reason: str) -> dict[str, Part]:
    """By the nodes' names, where one reason holds for them all."""
    return {node.name: in_pytorch(_name(node), reason) for node in _pytorch_calls(graph)}


def parts_of(graph: Graph, no_stretches: str | None) -> dict[str, Part]:
    """By the nodes' names. `no_stretches` is the reason, if none could be formed in this graph."""
    weights = set(find_weights(graph))
    return {
        node.name: in_pytorch(_name(node), _reason(node, weights, no_stretches))
        for node in _pytorch_calls(graph)
    }


def part_of_step(step: Step, operands: Sequence[Tensor]) -> Part:
    operation = step.operation
    if isinstance(operation, Layer | Attention):
        if step.prepared:
            return LAYERS
        reason = step.failure or _declined(operation, operands)
        return in_pytorch(f"layer {layer_name(step)}", reason)
    if isinstance(operation, MaxPool):
        name, reason = "max_pool", "its native form is for channels-last float32 on the CPU"
    else:
        name, reason = "copy", "it joins images of which none is channels-last"
    return in_kernelpick(name) if step.prepared else in_pytorch(name, reason)


def layer_name(step: Step) -> str:
    """Its path in the model, as `named_modules` gives it."""
    path = re.sub(r"^[LG]\['\w+'\]|\._modules|\.__self__|getattr\(|[\"')\]]", "", step.site.title)
    return re.sub(r"\[|, ", ".", path).strip(".") or "model"


def _declined(layer: Layer | Attention, operands: Sequence[Tensor]) -> str:
    try:
        problem = layer.problem(*operands)
    except ProblemError as error:
        return str(error)
    if problem is None or (isinstance(layer, Attention) and layer.order[-1] != 3):
        return "no kernel takes operands of these shapes and layouts"
    return "its own library is expected to be faster" if problem.flops else "it is empty"


def _pytorch_calls(graph: Graph) -> list[Node]:
    """Leaves out Python's own work on sizes, tuples and settings."""
    return [
        node
        for node in graph.nodes
        if node.op.startswith("call")
        and node.meta.keys().isdisjoint(("operation", "constants", "formula"))
        and (_calls.holds_tensors(node) or _calls.name(node) == "item")
        and (_calls.example(node) is not None or any(map(_is_tensor, node.all_input_nodes)))
        and (node.target is not operator.getitem or _is_tensor(node.args[0]))
    ]


def _is_tensor(node: Node) -> bool:
    return isinstance(_calls.example(node), Tensor)


def _name(node: Node) -> str:
    if "restores" in node.meta:
        return "copy"
    return _calls.name(node) or str(getattr(node.target, "__name__", node.target))


def _reason(node: Node, weights: set[Node], no_stretches: str | None) -> str:
    called = _calls.name(node)
    tensors = [_calls.example(each) for each in (node, *node.all_input_nodes) if _is_tensor(each)]
    if "restores" in node.meta:
        return "a value goes back to PyTorch's layout"
    if _WITH_WEIGHTS.fullmatch(called):
        call = _calls.arguments(node, "input weight bias")
        if not {call["weight"], call["bias"]} <= weights | {None}:
            return "its weight or bias is not fixed by the model's parameters"
    if _WITH_WEIGHTS.fullmatch(called) or _WITHOUT_WEIGHTS.fullmatch(called):
        return "no kernel takes these arguments on this device"
    if not _lowering.has_rule(called):
        return "it has no native form"
    if device := next((each.device for each in tensors if not each.is_cpu), None):
        return f"its native form is for the CPU, not {device.type}"
    if dtype := next((each.dtype for each in tensors if each.dtype != torch.float32), None):
        return f"its native form is for float32, not {spelled(dtype)}"
    reason: str = no_stretches or node.meta.get("reason", "its native form lacks these arguments")
    return reason
