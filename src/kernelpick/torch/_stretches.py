"""A stretch of a graph that runs as one native call, and its schedule for operands of one size."""

import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ..kernels import plans, registry
from ..kernels.errors import DeviceError, KernelpickError, KernelpickWarning
from . import _devices, _layouts, _ledger, _reasons
from ._arena import Arena
from ._blocks import Block, Wiring, find_blocks
from ._hosting import call_as, call_step
from ._layers import Convolution
from ._native_layers import Form, PlannedLayer
from ._operations import FusedOp
from ._specs import FusedOpSpec
from ._steps import CallSite, Step

LayerCache = weakref.WeakValueDictionary[Hashable, PlannedLayer]
"""Sizes share the layers that they have in common, as the tokens of a decoder do."""


@dataclass(eq=False)
class StretchSpec:
    """Its operands are the native graph's inputs, tensors that only PyTorch's calls need, and the
    values of the symbols in its sizes. It gives a tuple of new tensors."""

    graph: _native.Graph
    layers: list[FusedOpSpec]
    layer_of_node: dict[int, int]
    layer_dtypes: list[list[Any]]
    """Of each layer's operands."""
    wiring: list[Wiring]
    input_count: int
    varying: list[int]
    """The inputs whose sizes or strides may change from call to call."""
    tensor_count: int
    sizes: Callable[..., Any]
    """From the symbols to the graph's table, and the shapes of its inputs, results and layers."""
    reference: Callable[..., tuple[Tensor, ...]]
    """PyTorch's calls, as a function of the layers' operations and the operands."""
    title: str = ""

    def inputs(self) -> Iterator[int]:
        for layer in self.layers:
            yield from layer.inputs()


@dataclass(eq=False)
class Stretch:
    """A spec with one model's weights."""

    spec: StretchSpec
    operations: list[FusedOp]

    @functools.cached_property
    def blocks(self) -> dict[int, Block]:
        return find_blocks(self.operations, self.spec.wiring)

    def reference(self, *operands: Any) -> tuple[Tensor, ...]:
        return self.spec.reference(self.operations, *operands)


class StretchStep:
    """It is called as a `Step` is. Layers that have no native runner run as steps, between ranges
    of the schedule's instructions."""

    result = None

    def __init__(
        self,
        stretch: Stretch,
        site: CallSite,
        operands: Sequence[Any],
        reuse_weights: bool,
        report: Callable[[KernelpickError], None],
        cache: LayerCache,
    ) -> None:
        self.stretch, self.site = stretch, site
        self._spec, self._report, self._cache = stretch.spec, report, cache
        self._arena = torch.empty(0, dtype=torch.float32, device="cpu")
        self._bind(operands, reuse_weights)

    @property
    def provisional(self) -> bool:
        return any(layer.step.provisional for layer in self._layers.values())

    def _key(self, operands: Sequence[Any]) -> object:
        forms = [(operands[i].shape, operands[i].stride()) for i in self._spec.varying]
        return forms, operands[self._spec.tensor_count :]

    def _bind(self, operands: Sequence[Any], reuse_weights: bool) -> None:
        spec, self._bound_to = self._spec, self._key(operands)
        self._schedule: _native.Schedule | None = None
        self._layers: dict[int, PlannedLayer] = {}
        self._results: tuple[Tensor, ...] | None = None
        """Their places in an arena."""
        table, inputs, results, layers = spec.sizes(*operands[spec.tensor_count :])
        if any(0 in shape for shape in (*inputs, *results, *layers)):
            return
        try:
            chosen, device = _devices.current_devices("cpu")
        except DeviceError as error:
            self._report(error)
            return

        def plan(planar: bool) -> tuple[_native.Schedule, dict[int, PlannedLayer]]:
            planned: dict[int, PlannedLayer] = {}

            def plan_layer(node: int, forms: tuple[Form, ...]) -> Any:
                index = spec.layer_of_node[node]
                key = self.site.position, index, device.name, forms, planar
                layer = self._cache.get(key)
                if layer is None or not layer.reuse(reuse_weights):
                    layer = None if planar else self._plan_block(index, forms, reuse_weights)
                    layer = self._cache[key] = layer or self._plan_layer(
                        index, forms, layers[index], reuse_weights, planar
                    )
                planned[node] = layer
                return layer.native

            return spec.graph.plan(forms, table, device, plan_layer), planned

        forms = [(tuple(each.shape), each.stride()) for each in operands[: spec.input_count]]
        try:
            schedule, self._layers = _layouts.cheaper(plan, forms, chosen)
        except ValueError as error:
            if isinstance(error, KernelpickError):
                raise
            if "is empty" not in str(error):
                _warn(str(error))
            return
        if tuple(shape for shape, _ in (*forms, *schedule.outputs)) != (*inputs, *results):
            _warn("its shapes are not those that were traced")
            return
        self._schedule, self._instructions = schedule, schedule.instructions
        self._outputs = schedule.outputs
        self._hosted = [
            index
            for index, (node, kind) in enumerate(self._instructions)
            if kind == "layer" and not self._layers[node].is_native
        ]

    def _plan_block(
        self, index: int, forms: Sequence[Form], reuse_weights: bool
    ) -> PlannedLayer | None:
        if (block := self.stretch.blocks.get(index)) is None:
            return None
        title = f"{self._spec.layers[index].title} and {len(block.parts) - 1} more"
        site, dtypes = CallSite(title, (), None), [torch.float32]
        layer = PlannedLayer(block, site, forms, dtypes, forms[0][0], reuse_weights, self._report)
        return layer if layer.is_native else None

    def _plan_layer(
        self,
        index: int,
        forms: Sequence[Form],
        shape: Any,
        reuse_weights: bool,
        planar: bool = False,
    ) -> PlannedLayer:
        site = CallSite(self._spec.layers[index].title, (), None)
        operation, dtypes = self.stretch.operations[index], self._spec.layer_dtypes[index]
        if planar and isinstance(operation, Convolution):
            operation = operation.as_planar
        return PlannedLayer(operation, site, forms, dtypes, shape, reuse_weights, self._report)

    def place(self, arena: Arena, operands: Sequence[Any]) -> None:
        """Takes buffers for the values inside it, and for results that do not outlive the call."""
        if self._schedule is None:
            return
        now = self.site.position, self.site.position
        self._arena = arena.tensor((self._schedule.arena_bytes // 4 + 1,), (1,), torch.float32, now)
        if life := self.site.life:
            self._results = tuple(arena.tensor(*f, torch.float32, life) for f in self._outputs)

    def __call__(self, *operands: Any) -> tuple[Tensor, ...]:
        return self._run(operands, None)

    def watched(
        self, intercept: Callable[..., Tensor] | None, *operands: Any
    ) -> tuple[Tensor, ...]:
        return self._run(operands, intercept, observed=True)

    def _run(
        self, operands: Sequence[Any], intercept: Any, observed: bool = False
    ) -> tuple[Tensor, ...]:
        if self._key(operands) != self._bound_to:
            self._bind(operands, reuse_weights=True)
            if self._schedule and self._schedule.arena_bytes > self._arena.nbytes:
                self._arena = _private_arena(self._schedule.arena_bytes)
        schedule = self._schedule
        if schedule is None:
            return call_as(_reasons.UNPLANNED, self.stretch.reference, *operands)
        results = self._results or tuple(
            torch.empty_strided(*form, dtype=torch.float32, device="cpu") for form in self._outputs
        )
        tensors = (*operands[: self._spec.input_count], *results)
        arena, addresses, first = self._arena.data_ptr(), list(map(Tensor.data_ptr, tensors)), 0
        run: Callable[..., None] = schedule.run
        if ledger := _ledger.current.get():
            run = functools.partial(ledger.run_instructions, run, self._instructions)
        for index in self._steps() if intercept else self._hosted:
            run(arena, addresses, first, index)
            self._run_step(index, schedule.views(index), (*tensors, self._arena), intercept)
            first = index + 1
        run(arena, addresses, first, len(self._instructions))
        if observed and plans.OBSERVERS:
            for layer in self._layers.values():
                layer.step.notify()
        return results

    def _steps(self) -> list[int]:
        """The instructions that an interceptor sees: layers, and pooling."""
        return [
            index
            for index, (node, kind) in enumerate(self._instructions)
            if kind != "copy" and node in self._spec.layer_of_node
        ]

    def _run_step(self, index: int, views: Any, buffers: Sequence[Tensor], intercept: Any) -> None:
        *operands, place = (
            buffers[number].as_strided(*form, buffers[number].storage_offset() + offset)
            for number, offset, form in views
        )
        if (node := self._instructions[index][0]) not in self._layers:
            forms, layer = [form for _, _, form in views[:-1]], self._spec.layer_of_node[node]
            self._layers[node] = self._plan_layer(layer, forms, tuple(place.shape), True)
        step: Step = self._layers[node].step
        step.aim(place)
        own = len(self._spec.layer_dtypes[self._spec.layer_of_node[node]])
        operands, residual = operands[:own], operands[own:]
        result = intercept(step, *operands) if intercept else call_step(step, *operands)
        if result is not place:
            call_as(_reasons.COPY_TO_PLACE, place.copy_, result)
        if residual:  # The planner gave the layer's kernel the addition that follows it.
            place.add_(*residual)
        if views[-1][0] < len(buffers) - 1:
            step.aim(None)  # It must not keep the caller's result alive.


def _private_arena(size: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(registry.backend("cpu").empty((size // 2,), (4,), "float32"))


def _warn(reason: str) -> None:
    message = f"PyTorch runs part of the model at this size, which could not be planned: {reason}"
    warnings.warn(message, KernelpickWarning, stacklevel=2)
