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
from ..kernels.errors import KernelpickWarning
from ._arena import Arena
from ._fusion import Recipe
from ._operations import Operation
from ._steps import Site, Step
from ._weights import Watch

MAX_SIZES = 32
"""Input sizes whose plans are kept."""
SETTLE_AFTER = 8
"""Calls at one size, after which weights are transformed again for a faster kernel."""

Operations = weakref.WeakValueDictionary[Hashable, Operation]

interceptor: contextvars.ContextVar[Callable[..., Tensor] | None]
interceptor = contextvars.ContextVar("interceptor", default=None)
"""If set, it is called as `interceptor(step, *operands)` in place of each step."""


@dataclass
class _Schedule:
    steps: list[Step]
    calls: int = 0


class _Workspace:
    """What one call has to itself."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.schedules: OrderedDict[Hashable, _Schedule] = OrderedDict()


class _Instance:
    """The graph with one model's weights."""

    def __init__(self, operations: list[Operation], weights: Sequence[Tensor], gone: Any) -> None:
        self.operations, self.watch = operations, Watch(weights)
        self.idle: list[_Workspace] = []
        self._references = [weakref.ref(weight, gone) for weight in weights]


class Program:
    """Models of one class share a graph, whose inputs include the weights."""

    def __init__(
        self,
        forward: Callable[..., Any],
        layers: Sequence[tuple[Recipe, Site]],
        sized: Sequence[int],
        operations: Operations,
    ) -> None:
        """`forward` takes the steps and the inputs, of which those at `sized` vary in size.
        Other graphs of the same weights find their transformed forms through `operations`."""
        self._forward, self._layers, self._sized, self._shared = forward, layers, sized, operations
        self._weights = sorted({index for recipe, _ in layers for index in recipe.inputs()})
        self._instances: dict[Hashable, _Instance] = {}

    def __call__(self, *inputs: Any) -> Any:
        weights = [inputs[index] for index in self._weights]
        model = tuple(map(id, weights))
        instance = self._instances.get(model)
        if instance is None or instance.watch.changed(weights):
            instance = self._instances[model] = self._instantiate(model, inputs, weights)
        try:
            workspace = instance.idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            return self._run(instance, workspace, inputs)
        finally:
            instance.idle.append(workspace)

    def _instantiate(self, model: Hashable, inputs: Any, weights: list[Tensor]) -> _Instance:
        operations = []
        for recipe, _ in self._layers:
            identity = recipe.identity(inputs)
            operation = self._shared.get(identity) or recipe.build(inputs)
            # An identity names addresses, which must not be reused while it can be found.
            operation.sources = [inputs[i].untyped_storage() for i in recipe.inputs()]
            self._shared[identity] = operation
            operations.append(operation)
        forget = functools.partial(_forget, weakref.ref(self), model)
        instance = _Instance(operations, weights, forget)
        if not instance.watch.is_reliable:
            warnings.warn(
                "these weights were made under torch.inference_mode, where PyTorch does not count "
                "writes: kernelpick may miss a change to them, even by load_state_dict. "
                "Build the model outside inference_mode, or optimize it again after a change",
                KernelpickWarning,
                stacklevel=2,
            )
        return instance

    def _run(self, instance: _Instance, workspace: _Workspace, inputs: Sequence[Any]) -> Any:
        size = (torch.get_num_threads(), *[inputs[index].shape for index in self._sized])
        schedule = workspace.schedules.get(size)
        if schedule is None:
            return self._first_run(instance, workspace, size, inputs, thrifty=True)
        workspace.schedules.move_to_end(size)
        schedule.calls += 1
        steps: Sequence[Any] = schedule.steps
        if schedule.calls == SETTLE_AFTER and any(s.task and s.task.provisional for s in steps):
            return self._first_run(instance, workspace, size, inputs, thrifty=False)
        if plans.OBSERVERS or interceptor.get():
            steps = [functools.partial(_watched, step) for step in steps]
        return self._forward(steps, *inputs)

    def _first_run(
        self, instance: _Instance, workspace: _Workspace, size: Hashable, inputs: Any, thrifty: bool
    ) -> Any:
        """Each step is made when its operands arrive, so no shape has to be predicted."""
        steps: list[Step] = []

        def bind(operation: Operation, site: Site, *operands: Tensor) -> Tensor:
            steps.append(step := Step(operation, site, operands, thrifty))
            step.place(workspace.arena, operands)
            return _watched(step, *operands)

        workspace.arena.restart()
        pairs = zip(instance.operations, self._layers, strict=True)
        binders = [functools.partial(bind, operation, site) for operation, (_, site) in pairs]
        outputs = self._forward(binders, *inputs)
        workspace.schedules[size] = _Schedule(steps)
        if len(workspace.schedules) > MAX_SIZES:
            workspace.schedules.popitem(last=False)
        return outputs


def _forget(program: weakref.ref[Program], model: Hashable, _weight: object) -> None:
    if alive := program():
        alive._instances.pop(model, None)


def _watched(step: Step, *operands: Tensor) -> Tensor:
    intercept = interceptor.get()
    result = intercept(step, *operands) if intercept else step(*operands)
    if step.task and step.task.plan and step.task.takes_arrays:  # It went round the plan's call.
        for observe in plans.OBSERVERS:
            observe(step.task.plan)
    return result
