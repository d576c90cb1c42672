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
# A vendor's kernel allocates its result, which is then copied, and generates code for each size.
_VENDOR_HANDICAP = 1.15
# Weights that are kept go to new pages, whose first touch costs more than their transform.
_PAGING = 4


class Eager(NamedTuple):
    """How PyTorch itself runs a kind of layer."""

    cuda_setting: Any
    """Its `fp32_precision` says whether TF32 is allowed."""
    repacks: bool
    """Whether on the CPU it packs the weights in every call, which the vendor's kernel spares."""


CONVOLUTIONS = Eager(torch.backends.cudnn.conv, repacks=True)
PRODUCTS = Eager(torch.backends.cuda.matmul, repacks=False)


class Pick(NamedTuple):
    kernel: Kernel[Any]
    choice: Choice
    provisional: bool = False


def choose(
    problem: Problem,
    device: Device,
    limits: Constraints,
    packed: Collection[Hashable],
    eager: Eager,
) -> Pick | None:
    """The kernel to plan, or None if PyTorch's own call is the fastest.

    A kernel whose form of the weights is among `packed` is taken over a faster one, unless one
    call's gain would pay for the other's transform.
    """
    choice = default_selector().select(problem, device, _with_tf32(limits, problem, device, eager))
    best = registry.kernel(choice.kernel)
    if choice.source == "pinned":
        return Pick(best, choice)
    if best.family == "vendor":
        choice = _picked(choice, min(_ranked(choice), key=functools.partial(_cost, eager)))
        best = registry.kernel(choice.kernel)
    if best.family == "vendor" and not _improves_on(eager, best):
        return None
    if best.packing not in packed and packed:
        limit = (choice.predicted_ms or 0) + _PAGING * best.estimate_prepare_ms(problem, device)
        for other in choice.alternatives:
            kernel = registry.kernel(other.kernel)
            if kernel.packing in packed and _cost(eager, other) <= limit:
                return Pick(kernel, _picked(choice, other), provisional=True)
    return Pick(best, choice)


def _improves_on(eager: Eager, vendor: Kernel[Any]) -> bool:
    """Whether a vendor's kernel is anything more than the call that PyTorch would make."""
    return vendor.backend == "cpu" and eager.repacks


def _with_tf32(limits: Constraints, problem: Problem, device: Device, eager: Eager) -> Constraints:
    """TF32 is allowed where PyTorch is set to use it, as it is for convolutions by default."""
    if device.backend != "cuda" or problem.dtype != "float32" or limits.max_error is not None:
        return limits
    allowed = eager.cuda_setting.fp32_precision == "tf32"
    return dataclasses.replace(limits, max_error=_TF32_ERROR) if allowed else limits


def _ranked(choice: Choice) -> list[Alternative]:
    return [Alternative(choice.kernel, choice.predicted_ms), *choice.alternatives]


def _cost(eager: Eager, option: Alternative) -> float:
    kernel = registry.kernel(option.kernel)
    if option.predicted_ms is None or kernel.own_threads:
        return float("inf")
    copies = kernel.family == "vendor" and _improves_on(eager, kernel)
    return option.predicted_ms * (_VENDOR_HANDICAP if copies else 1)


def _picked(choice: Choice, option: Alternative) -> Choice:
    others = tuple(other for other in _ranked(choice) if other.kernel != option.kernel)
    return dataclasses.replace(choice, **option._asdict(), alternatives=others)
