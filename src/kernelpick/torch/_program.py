"""Runs a fused graph: for any weights and input size, and from any number of threads."""

import contextvars
import functools
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels import plans
from ..kernels.errors import KernelpickError, KernelpickWarning
from ._arena import Arena
from ._operations import FusedOp
from ._specs import FusedOpSpec
from ._steps import SETTLE_AFTER as SETTLE_AFTER
from ._steps import CallSite, Step
from ._stretches import LayerCache, Stretch, StretchSpec, StretchStep
from ._weights import UNCOUNTED_WRITES, WeightWatch

MAX_SIZES = 32
"""Input sizes whose plans are kept."""

FusedOpCache = weakref.WeakValueDictionary[Hashable, FusedOp]

interceptor: contextvars.ContextVar[Callable[..., Tensor] | None]
interceptor = contextvars.ContextVar("interceptor", default=None)
"""If set, it is called as `interceptor(step, *operands)` in place of each step."""


@dataclass
class _Schedule:
    steps: list[Step | StretchStep]
    calls: int = 0


class _Workspace:
    """What one call has to itself."""

    def __init__(self) -> None:
        self.arena, self.layers = Arena(), LayerCache()
        self.schedules: OrderedDict[Hashable, _Schedule] = OrderedDict()


class _FallbackWarner:
    """Warns once of each kind of failure, however many layers and input sizes meet it."""

    def __init__(self) -> None:
        self._reported: set[type] = set()

    def __call__(self, error: KernelpickError) -> None:
        if type(error) not in self._reported:
            message = (
                "PyTorch runs each layer for which no kernel can run, so max_error, max_workspace "
                f"and exact do not hold there. The first: {error}"
            )
            warnings.warn(message, KernelpickWarning, stacklevel=2)
            self._reported.add(type(error))


class _BoundGraph:
    """The graph with one model's weights."""

    def __init__(
        self, operations: list[FusedOp | Stretch], weights: Sequence[Tensor], gone: Any
    ) -> None:
        self.operations, self.watch = operations, WeightWatch(weights)
        self.idle: list[_Workspace] = []
        self._references = [weakref.ref(weight, gone) for weight in weights]
        _BOUND.add(self)


_BOUND: weakref.WeakSet[_BoundGraph] = weakref.WeakSet()


def forget_plans() -> None:
    """Has every model choose its kernels again at its next call."""
    for graph in list(_BOUND):
        graph.idle = []


class Program:
    """Models of one class share a graph, whose inputs include the weights."""

    def __init__(
        self,
        forward: Callable[..., Any],
        layers: Sequence[tuple[FusedOpSpec | StretchSpec, CallSite]],
        sized: Sequence[int],
        operations: FusedOpCache,
    ) -> None:
        """`forward` takes the steps and the inputs, of which those at `sized` vary in size.
        Other graphs of the same weights find their transformed forms through `operations`."""
        self._forward, self._layers, self._sized, self._shared = forward, layers, sized, operations
        self._weights = sorted({index for spec, _ in layers for index in spec.inputs()})
        self._sites = [site for _, site in layers]
        self._warn = _FallbackWarner()
        self._instances: dict[Hashable, _BoundGraph] = {}

    def __call__(self, *inputs: Any) -> Any:
        weights = [inputs[index] for index in self._weights]
        model = tuple(map(id, weights))
        instance = self._instances.get(model)
        if instance is None:
            instance = self._instances[model] = self._instantiate(model, inputs, weights)
        elif instance.watch.changed(weights):
            # Transforming them costs more than a call, so it waits until they are used twice.
            instance = self._instances[model] = self._instantiate(model, inputs, weights)
            return self._forward([each.reference for each in instance.operations], *inputs)
        try:
            workspace = instance.idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            return self._run(instance, workspace, inputs)
        finally:
            instance.idle.append(workspace)

    def _instantiate(self, model: Hashable, inputs: Any, weights: list[Tensor]) -> _BoundGraph:
        operations: list[FusedOp | Stretch] = [
            Stretch(spec, [self._operation(layer, inputs) for layer in spec.layers])
            if isinstance(spec, StretchSpec)
            else self._operation(spec, inputs)
            for spec, _ in self._layers
        ]
        forget = functools.partial(_forget, weakref.ref(self), model)
        instance = _BoundGraph(operations, weights, forget)
        if not instance.watch.is_reliable:
            warnings.warn(UNCOUNTED_WRITES, KernelpickWarning, stacklevel=2)
        return instance

    def _operation(self, spec: FusedOpSpec, inputs: Any) -> FusedOp:
        identity = spec.identity(inputs)
        operation = self._shared.get(identity) or spec.build(inputs)
        # An identity names addresses, which must not be reused while it can be found.
        operation.sources = [inputs[i].untyped_storage() for i in spec.inputs()]
        self._shared[identity] = operation
        return operation

    def _run(self, instance: _BoundGraph, workspace: _Workspace, inputs: Sequence[Any]) -> Any:
        size = (torch.get_num_threads(), *[inputs[index].shape for index in self._sized])
        schedule = workspace.schedules.get(size)
        if schedule is None:
            return self._first_run(instance, workspace, size, inputs, reuse_weights=True)
        workspace.schedules.move_to_end(size)
        schedule.calls += 1
        steps: Sequence[Any] = schedule.steps
        if schedule.calls == SETTLE_AFTER and any(step.provisional for step in steps):
            return self._first_run(instance, workspace, size, inputs, reuse_weights=False)
        if plans.OBSERVERS or interceptor.get():
            steps = [functools.partial(step.watched, interceptor.get()) for step in steps]
        return self._forward(steps, *inputs)

    def _first_run(
        self,
        instance: _BoundGraph,
        workspace: _Workspace,
        size: Hashable,
        inputs: Any,
        reuse_weights: bool,
    ) -> Any:
        builder = _StepBuilder(
            instance.operations, self._sites, workspace, reuse_weights, self._warn
        )
        steps = [functools.partial(builder.run, number) for number in range(len(self._sites))]
        outputs = self._forward(steps, *inputs)
        workspace.schedules[size] = _Schedule(builder.steps)
        if len(workspace.schedules) > MAX_SIZES:
            workspace.schedules.popitem(last=False)
        return outputs


class _StepBuilder:
    """Makes the steps for a new size as their operands arrive, so that no shape is predicted."""

    def __init__(
        self,
        operations: list[FusedOp | Stretch],
        sites: list[CallSite],
        workspace: _Workspace,
        reuse_weights: bool,
        warn: _FallbackWarner,
    ) -> None:
        self._operations, self._sites = operations, sites
        self._warn = warn
        self._workspace, self._reuse_weights = workspace, reuse_weights
        self.steps: list[Step | StretchStep] = []
        workspace.arena.restart()

    def run(self, number: int, *operands: Any) -> Any:
        # A step's result has its place before it is computed, so the steps that take only such
        # results are made at once. Between kernels, with cold caches, that is far slower.
        waiting = operands if number == len(self.steps) else None
        while waiting:
            index = len(self.steps)
            operation = self._operations[index]
            arguments = self._sites[index], waiting, self._reuse_weights, self._warn
            step: Step | StretchStep
            if isinstance(operation, Stretch):
                step = StretchStep(operation, *arguments, self._workspace.layers)
            else:
                step = Step(operation, *arguments)
            step.place(self._workspace.arena, waiting)
            self.steps.append(step)
            waiting = self._known_operands(index + 1)
        return self.steps[number].watched(interceptor.get(), *operands)

    def _known_operands(self, number: int) -> tuple[Tensor, ...] | None:
        sources = self._sites[number].sources if number < len(self._sites) else ()
        results = tuple(None if source is None else self.steps[source].result for source in sources)
        return None if any(result is None for result in results) else results


def _forget(program: weakref.ref[Program], model: Hashable, _weight: object) -> None:
    if alive := program():
        alive._instances.pop(model, None)
