"""Runs a graph's Python code. Under a ledger, it runs a twin that charges each call to its part."""

import functools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from . import _ledger
from ._ledger import Part, T
from ._reasons import part_of_step
from ._steps import Step

INSIDE = Part("inside graphs", "Python: sizes, allocation, and entering native calls")


class HostedGraph:
    """It is called as the module is."""

    def __init__(self, module: GraphModule, parts: dict[str, Part], traced: GraphModule) -> None:
        """`parts` are PyTorch's calls, by the nodes' names. `traced` is TorchDynamo's module."""
        _LazyGraphModule.force_recompile(module)
        self._module, self._forward, self._parts = module, module.forward, parts
        self._graph_break = _graph_break(traced)

    def __call__(self, *inputs: Any) -> Any:
        if (ledger := _ledger.current.get()) is None:
            return self._forward(*inputs)
        if self._graph_break:
            ledger.graph_breaks.append(self._graph_break)
        return ledger.charge(INSIDE, self._charging, *inputs)

    @functools.cached_property
    def _charging(self) -> Any:
        graph, copies = Graph(), dict[Any, Any]()
        graph.output(graph.graph_copy(self._module.graph, copies))
        for original, node in copies.items():
            if part := self._parts.get(original.name):
                call = node.target
                if node.op == "call_method":
                    call = functools.partial(_call_method, node.target)
                elif node.op == "call_module":
                    call = self._module.get_submodule(node.target)
                node.op, node.target = "call_function", _charged(part, call)
            elif node.target is operator.call:
                node.target = call_step
        return GraphModule(self._module, graph).forward


def call_step(step: Callable[..., Any], *operands: Tensor) -> Any:
    """A stretch is just called, since it charges its own parts."""
    ledger = _ledger.current.get()
    if ledger is None:
        return step(*operands)
    own = getattr(step.func, "__self__", None) if isinstance(step, functools.partial) else step
    if not isinstance(own, Step):
        return step(*operands)
    return ledger.charge(part_of_step(own, operands), step, *operands)


def call_as(part: Part, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Makes the call, and charges it to `part` if there is a ledger."""
    ledger = _ledger.current.get()
    return ledger.charge(part, call, *args, **kwargs) if ledger else call(*args, **kwargs)


def _charged(part: Part, call: Callable[..., Any]) -> Callable[..., Any]:
    def charged(*args: Any, **kwargs: Any) -> Any:
        return call_as(part, call, *args, **kwargs)

    return charged


def _call_method(method: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, method)(*args, **kwargs)


def _graph_break(traced: GraphModule) -> str | None:
    """Where and why TorchDynamo ended this graph, if that was before the function's end."""
    ending = getattr(traced, "compile_subgraph_reason", None)
    if not ending or not ending.graph_break:
        return None
    places = [f"{Path(each.filename).name}:{each.lineno}: " for each in ending.user_stack[-1:]]
    return "".join([*places, ending.reason.strip().partition("\n")[0]])
