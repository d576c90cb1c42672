"""The TorchDynamo back end."""

import dataclasses
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import Graph, GraphModule, Node

from ..kernels.constraints import DEFAULT, Constraints
from ..kernels.fields import Fields
from . import _autocast, _calls, _reasons
from ._aliasing import RETYPING, Aliasing
from ._attention import Attention
from ._constants import fixed_values, fold_constants
from ._fusion import fuse
from ._hosting import HostedGraph
from ._layers import Convolution, Upsampling
from ._masks import convert_masks
from ._moves import Join, MaxPool
from ._opening import open_calls
from ._partition import form_stretches
from ._program import FusedOpCache, Program
from ._rewrites import drop_repeats, merge_linear_layers, put_heads_side_by_side
from ._steps import CallSite
from ._transposed import TransposedConvolution

_SHARED = FusedOpCache()
_CHANNELS_LAST = (Convolution, TransposedConvolution, Upsampling, Join, MaxPool)
_BATCH_NORM = "input running_mean running_var weight bias training"
_LAYERS_WITH_FLOATS = ("batch_norm", "layer_norm", "hardtanh", "dropout", "pad", "leaky_relu")
# Random numbers are drawn in memory order, and channels-last statistics lose digits.
_LAYOUT_BOUND = re.compile(
    r"rand\w*_like|bernoulli|normal|poisson|gumbel_softmax|(native_)?group_norm"
)


def backend(
    graph_module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="kernelpick")` calls for each graph that it captures.

    `options` may hold `max_workspace`, `max_error` and `exact`. `mode` has no effect.
    """
    for option in options or ():
        Fields("compile").one_of(
            "option", option, [f.name for f in dataclasses.fields(Constraints)]
        )
    return compile_graph(graph_module, example_inputs, Constraints(**options or {}), _SHARED)


def options_of(compiled: Any) -> Mapping[str, Any]:
    """The options with which `torch.compile` made this module, if it did so for this back end."""
    context = getattr(compiled, "dynamo_ctx", None)
    wrapper = context and innermost_backend(context.callback)
    ours = getattr(wrapper, "compiler_fn", None) is backend
    return (ours and getattr(wrapper, "kwargs", {}).get("options")) or {}


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    constraints: Constraints,
    operations: FusedOpCache,
) -> Callable[..., Any]:
    # The selector answers fastest for this very object.
    constraints = DEFAULT if constraints == DEFAULT else constraints
    graph = Graph()  # A copy, since Dynamo goes on reading its own.
    graph.output(graph.graph_copy(module.graph, {}))
    if reason := _why_left_whole(graph, example_inputs):
        return HostedGraph(module, _reasons.parts_of_whole(module.graph, reason), module)
    _fix_floats(graph)
    _drop_dropout(graph)
    _autocast.mark_regions(graph)
    open_calls(graph)
    casts = _autocast.insert_casts(graph)
    transparent = Aliasing(graph).is_transparent()
    fuse(graph, constraints, fixed_values(graph))
    _autocast.drop_unfused_casts(casts)
    if not any("operation" in node.meta for node in graph.nodes):
        return HostedGraph(module, _reasons.parts_of(module.graph, _reasons.NO_LAYER), module)
    if transparent:
        drop_repeats(graph)
    convert_masks(graph, for_stretches=transparent)
    fold_constants(graph)
    if transparent:
        merge_linear_layers(graph)
        put_heads_side_by_side(graph)
    moved = _keep_layouts(graph, transparent)
    if transparent:
        form_stretches(graph, moved)
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    sized = [index for index, node in enumerate(inputs) if _varies(_calls.example(node))]
    parts = _reasons.parts_of(graph, None if transparent else _reasons.NOT_TRANSPARENT)
    layers = _call_steps(graph, transparent)
    for node in graph.nodes:
        node.meta.clear()
    hosted = HostedGraph(GraphModule(module, graph), parts, module)
    return Program(hosted, layers, sized, operations)


def _why_left_whole(graph: Graph, example_inputs: Sequence[Any]) -> str | None:
    if any(map(_is_foreign, example_inputs)):
        return "its graph takes a subclass of Tensor"
    if any(map(_trains, graph.nodes)):
        return "its graph trains, is differentiated or uses torch.func"
    retyping = (called for called in map(_calls.name, graph.nodes) if called in RETYPING)
    return next((f"its graph changes a tensor itself, with {called}" for called in retyping), None)


def _is_foreign(value: object) -> bool:
    """A subclass gives operators a meaning of its own."""
    return isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter)


def _trains(node: Node) -> bool:
    called, value = _calls.name(node), _calls.example(node)
    if "functorch" in (getattr(node.target, "__module__", None) or "") or "dual_level" in called:
        return True
    if called == "batch_norm":
        call = _calls.arguments(node, _BATCH_NORM)
        if call["training"] and call["running_mean"] is not None:
            return True
    if "dropout" in called and not _is_idle_dropout(node):
        return True
    computed = node.op != "placeholder" and isinstance(value, Tensor)
    return computed and value.requires_grad and value.grad_fn is not None


def _is_idle_dropout(node: Node) -> bool:
    call = _calls.arguments(node, "input p training", training=True)
    return call.get("train", call["training"]) is False or call["p"] == 0


def _fix_floats(graph: Graph) -> None:
    """With `dynamic=True`, a layer's eps or bounds arrive as inputs. Traces again without them."""
    symbols = [
        str(value.node._expr)
        for node in graph.nodes
        if isinstance(value := _calls.example(node), torch.SymFloat)
        and any(_calls.name(user) in _LAYERS_WITH_FLOATS for user in node.users)
        and _calls.name(node) == "item"
        and node.all_input_nodes[0].op == "placeholder"
        and value.node.hint is not None
    ]
    if fresh := [symbol for symbol in symbols if not TensorifyState.should_specialize(symbol)]:
        for symbol in fresh:
            TensorifyState.specialize(symbol)
        raise TensorifyScalarRestartAnalysis


def _drop_dropout(graph: Graph) -> None:
    for node in list(graph.nodes):
        if _calls.name(node).startswith("dropout") and node.args:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _varies(value: object) -> bool:
    return isinstance(value, Tensor) and any(isinstance(s, torch.SymInt) for s in value.shape)


def _keep_layouts(graph: Graph, transparent: bool) -> set[Node]:
    """Lets images stay channels-last inside the graph, and gives its caller PyTorch's layouts.

    In a graph that could tell the difference, every result goes back to PyTorch's layout.
    Returns the values whose layout may not be PyTorch's.
    """
    moved, shared = set[Node](), Aliasing(graph).shared_by_results() if transparent else ()
    for node in list(graph.nodes):
        spec = node.meta.get("operation")
        if "moved" in node.meta or (spec and spec.kind in _CHANNELS_LAST):
            moved.add(node)
        elif not spec and transparent and _is_layout_bound(node):
            for operand in moved.intersection(node.all_input_nodes):
                _restore(graph, operand, node)
        elif (not spec or spec.kind is Attention) and moved.intersection(node.all_input_nodes):
            moved.add(node)
        if node in moved and node in shared:  # A copy for each result would part them.
            moved.remove(node)
            _restore(graph, node)
        if transparent and _calls.name(node) in ("view", "view_as"):
            _view_to_reshape(node)
    if transparent:
        bases = Aliasing(graph).bases
        for node in moved.intersection(graph.output_node().all_input_nodes):
            if not (_calls.mutates(node) and any(b.op == "placeholder" for b in bases[node])):
                _restore(graph, node, graph.output_node())
    else:
        for node in [node for node in moved if "operation" in node.meta]:
            if any("operation" not in user.meta for user in node.users):
                _restore(graph, node)
    return moved


def _is_layout_bound(node: Node) -> bool:
    if _calls.name(node) == "batch_norm":
        return bool(_calls.arguments(node, _BATCH_NORM)["training"])
    return bool(_LAYOUT_BOUND.fullmatch(_calls.name(node)))


def _view_to_reshape(node: Node) -> None:
    node.op, node.target = "call_method", _calls.name(node).replace("view", "reshape")
    node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}


def _restore(graph: Graph, node: Node, user: Node | None = None) -> None:
    """Gives one user of a value, or all, the layout that it has in PyTorch."""
    value = _calls.example(node)
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.ndim < 2:
        return
    if 0 in _calls.hints(value.stride()):
        return
    with graph.inserting_before(user or node.next):
        restored = graph.call_function(_in_order, (node, _calls.memory_order(value)))
    restored.meta.update(example_value=value, restores=True)
    node.replace_all_uses_with(restored, lambda u: u is user if user else u is not restored)


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """The tensor, dense, with its axes in memory in this order."""
    if tensor.permute(order).is_contiguous():
        return tensor
    like = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.empty_permuted(tensor.shape, order, **like).copy_(tensor)


def _call_steps(graph: Graph, transparent: bool) -> list[tuple[Any, CallSite]]:
    """Makes the graph take a list of steps before its inputs, and call one for each spec."""
    aliasing, nodes, layers = Aliasing(graph), list(graph.nodes), list[tuple[Any, CallSite]]()
    numbers: dict[Node, int] = {}
    with graph.inserting_before(nodes[0]):
        steps = graph.placeholder("kernelpick_steps")
    for position, node in enumerate(nodes):
        if spec := node.meta.get("operation"):
            reusable = transparent and not aliasing.escapes(node)
            life = (position, aliasing.last_use[node]) if reusable else None
            sources = tuple(map(numbers.get, node.args))
            numbers[node] = len(layers)
            with graph.inserting_before(node):
                step = graph.call_function(operator.getitem, (steps, len(layers)))
            node.target, node.args = operator.call, (step, *node.args)
            layers.append((spec, CallSite(spec.title, sources, life, position)))
    return layers
