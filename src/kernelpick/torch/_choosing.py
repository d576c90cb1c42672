"""Asks the selector on behalf of a layer that runs inside PyTorch."""

import dataclasses
import functools
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import torch

from ..kernels import registry
from ..kernels.constraints import Constraints
from ..kernels.devices import Device
from ..kernels.kernel import Kernel
from ..kernels.problems import Problem
from ..selector.choosing.choice import Alternative, Choice
from ..selector.choosing.dispatch import default_selector

_TF32_ERROR = 1e-3
# oneDNN allocates its result, which is then copied, and generates code for each new size.
_VENDOR_CONV_HANDICAP = 1.15
# Weights that are kept go to new pages, whose first touch costs more than their transform.
_PAGING = 4


class Pick(NamedTuple):
    kernel: Kernel[Any]
    choice: Choice
    provisional: bool = False


def choose(
    problem: Problem, device: Device, limits: Constraints, packed: Collection[Hashable]
) -> Pick | None:
    """The kernel to plan, or None if PyTorch's own call is the fastest.

    A kernel whose form of the weights is among `packed` is taken over a faster one, unless one
    call's gain would pay for the other's transform.
    """
    choice = default_selector().select(problem, device, _with_tf32(limits, problem, device))
    best = registry.kernel(choice.kernel)
    if choice.source == "pinned":
        return Pick(best, choice)
    if best.family == "vendor":
        choice = _picked(choice, min(_ranked(choice), key=functools.partial(_cost, problem)))
        best = registry.kernel(choice.kernel)
    if best.family == "vendor" and (best.backend, best.op) != ("cpu", "conv2d"):
        return None
    if packed and best.packing not in packed:
        limit = (choice.predicted_ms or 0) + _PAGING * best.estimate_prepare_ms(problem, device)
        for other in choice.alternatives:
            kernel = registry.kernel(other.kernel)
            if kernel.packing in packed and _cost(problem, other) <= limit:
                return Pick(kernel, _picked(choice, other), provisional=True)
    return Pick(best, choice)


def _with_tf32(limits: Constraints, problem: Problem, device: Device) -> Constraints:
    """TF32 is allowed where PyTorch is set to use it, as it is for convolutions by default."""
    if device.backend != "cuda" or problem.dtype != "float32" or limits.max_error is not None:
        return limits
    setting = torch.backends.cudnn.conv if problem.op == "conv2d" else torch.backends.cuda.matmul
    allowed = setting.fp32_precision == "tf32"
    return dataclasses.replace(limits, max_error=_TF32_ERROR) if allowed else limits


def _ranked(choice: Choice) -> list[Alternative]:
    return [Alternative(choice.kernel, choice.predicted_ms), *choice.alternatives]


def _cost(problem: Problem, option: Alternative) -> float:
    kernel = registry.kernel(option.kernel)
    if option.predicted_ms is None or kernel.own_threads:
        return float("inf")
    onednn = (kernel.backend, kernel.family, problem.op) == ("cpu", "vendor", "conv2d")
    return option.predicted_ms * (_VENDOR_CONV_HANDICAP if onednn else 1)


def _picked(choice: Choice, option: Alternative) -> Choice:
    others = tuple(other for other in _ranked(choice) if other.kernel != option.kernel)
    return dataclasses.replace(choice, **option._asdict(), alternatives=others)
