"""Decides whether a stretch's convolutions work on planar images, as PyTorch's callers have them.

Channels-last kernels are the faster on most layers, but the images must be turned on the way in
and out. Around a few cheap layers, such as an image filter's, that costs more than it gains.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

from .. import _native
from ..kernels import registry
from ..kernels.devices import Device
from ..kernels.errors import NoKernelError
from ..selector.choosing.dispatch import default_selector
from ._layers import Convolution, Layer
from ._native_layers import Form, PlannedLayer

_CYCLES_TO_TURN_AN_ELEMENT = 0.8
# Beside more arithmetic than this, turning costs too little to ask the selector again.
_MOST_FLOPS_AN_ELEMENT = 256


Planned = tuple[_native.Schedule, dict[int, PlannedLayer]]


def cheaper(plan: Callable[[bool], Planned], inputs: Sequence[Form], device: Device) -> Planned:
    """`plan(planar)` plans the stretch in one layout."""
    schedule, layers = usual = plan(False)
    if not _planar_may_win(layers.values(), [*inputs, *schedule.outputs], device):
        return usual
    return min(usual, plan(True), key=lambda each: _price(each[0], each[1].values(), device))


def _planar_may_win(layers: Collection[PlannedLayer], ends: Sequence[Form], device: Device) -> bool:
    """`layers` were planned channels-last. `ends` are the stretch's inputs and results."""
    steps = [layer.step for layer in layers]
    images = [step for step in steps if isinstance(step.operation, Convolution) and step.prepared]
    if not images:
        return False
    planar = (
        shape for shape, strides in ends if len(shape) in (3, 4) and _is_planar(shape, strides)
    )
    turned = sum(map(math.prod, planar))
    flops = sum(s.prepared.plan.problem.flops for s in steps if s.prepared and s.prepared.plan)
    if flops > _MOST_FLOPS_AN_ELEMENT * turned:
        return False
    saving = _turning_ms(turned, device)
    for step in images:
        prepared, layer = step.prepared, step.operation
        assert prepared and prepared.plan and prepared.choice and isinstance(layer, Layer)
        if prepared.plan.problem.op != "conv2d" or prepared.choice.source == "pinned":
            return False
        problem = dataclasses.replace(prepared.plan.problem, layout="nchw")
        try:
            choice = default_selector().select(problem, device, layer.constraints)
        except NoKernelError:
            return False
        # A kernel that turns the images by itself would do so at every layer.
        kernel, usual = registry.kernel(choice.kernel), prepared.plan.problem
        if (planar_ms := kernel.estimate_ms(problem, device)) > kernel.estimate_ms(usual, device):
            return False
        saving += registry.kernel(prepared.plan.kernel).estimate_ms(usual, device) - planar_ms
    return saving > 0


def _price(schedule: _native.Schedule, layers: Collection[PlannedLayer], device: Device) -> float:
    """The milliseconds that are expected of its layers, and of the passes that turn an image."""
    turned = 0
    for index, (_, kind) in enumerate(schedule.instructions):
        if kind in ("copy", "element-wise"):
            *operands, (shape, strides) = (form for _, _, form in schedule.views(index))
            layouts = {_is_planar(*form) for form in operands if form[0] == shape and all(form[1])}
            turned += math.prod(shape) * bool(layouts - {_is_planar(shape, strides)})
    return _layers_ms(layers, device) + _turning_ms(turned, device)


def _is_planar(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """One channel, or one pixel, is the same in both layouts, and does not count."""
    return len(shape) > 2 and shape[1] > 1 and strides[1] > 1


def _layers_ms(layers: Collection[PlannedLayer], device: Device) -> float:
    """By the kernels' estimates, which are on one scale with the price of turning. A model knows
    which kernel wins a problem far better than it knows how two problems' times compare."""
    plans = (layer.step.prepared.plan for layer in layers if layer.step.prepared)
    return sum(registry.kernel(p.kernel).estimate_ms(p.problem, device) for p in plans if p)


def _turning_ms(elements: int, device: Device) -> float:
    return _native.Machine(device, "float32").to_ms(_CYCLES_TO_TURN_AN_ELEMENT * elements)
