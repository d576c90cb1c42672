"""Asks the selector on behalf of a layer that runs inside PyTorch."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from ..kernels import registry
from ..kernels.constraints import Constraints
from ..kernels.devices import Device
from ..kernels.dtypes import ITEMSIZE
from ..kernels.kernel import Kernel
from ..kernels.problems import Problem
from ..kernels.vendor.bfloat16 import has_bfloat16
from ..selector.choosing.choice import Alternative, Choice
from ..selector.choosing.dispatch import default_selector
from ..selector.choosing.first_use import select_to_run

_TF32_ERROR = 1e-3
# A vendor's kernel allocates its result, which is then copied, and generates code for each size.
_VENDOR_HANDICAP = 1.15
# Weights that are kept go to new pages, whose first touch costs more than their transform.
_PAGING = 4
# Packing a byte of weights costs about as much as copying this many.
_PACKING = 4
# Estimates are rough, so a kernel must lead PyTorch's by this much to be expected to win.
_MARGIN = 1.1


class Eager(NamedTuple):
    """How PyTorch itself runs a kind of layer."""

    cpu_kernel: str
    """The vendor's kernel that makes the same call."""
    cuda_setting: Any
    """Its `fp32_precision` says whether TF32 is allowed."""
    repacks: bool
    """Whether on the CPU it packs the weights in every call, which the vendor's kernel spares."""


CONVOLUTIONS = Eager("cpu.vendor.onednn", torch.backends.cudnn.conv, repacks=True)
VOLUMES = CONVOLUTIONS._replace(cpu_kernel="cpu.vendor.onednn.3d")
PRODUCTS = Eager("cpu.vendor.torch", torch.backends.cuda.matmul, repacks=False)


class Pick(NamedTuple):
    kernel: Kernel[Any]
    choice: Choice
    provisional: bool = False


_forced: contextvars.ContextVar[Pick | None] = contextvars.ContextVar("forced", default=None)


@contextlib.contextmanager
def forcing(kernel: str) -> Iterator[None]:
    """Has the layers that this thread prepares meanwhile take that kernel."""
    token = _forced.set(Pick(registry.kernel(kernel), Choice(kernel, "pinned", None, (), "")))
    try:
        yield
    finally:
        _forced.reset(token)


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
    if forced := _forced.get():
        return forced
    asked, limits = limits, _with_tf32(limits, problem, device, eager)
    if limits is not asked and _vendor_leads(problem, device, limits):
        return None
    choice = select_to_run(default_selector(), problem, device, limits)
    best = registry.kernel(choice.kernel)
    if choice.source == "pinned":
        return Pick(best, choice)
    if best.family == "vendor" and device.backend == "cpu":
        choice = _picked(choice, min(_ranked(choice), key=functools.partial(_cost, eager)))
        best = registry.kernel(choice.kernel)
    if _may_lose(best, problem, device, eager):
        choice = default_selector().select(problem, device, limits, explain=True)
        if not (proven := _proven(choice, eager)):
            return None
        choice, best = _picked(choice, proven), registry.kernel(proven.kernel)
    if best.family == "vendor" and not _improves_on(eager, best, problem):
        return None
    if best.packing not in packed and packed:
        limit = (choice.predicted_ms or 0) + _PAGING * best.estimate_prepare_ms(problem, device)
        for other in choice.alternatives:
            kernel = registry.kernel(other.kernel)
            near = kernel.packing in packed and _cost(eager, other) <= limit
            if near and not _may_lose(kernel, problem, device, eager):
                return Pick(kernel, _picked(choice, other), provisional=True)
    return Pick(best, choice)


def is_fast_half(dtype: str, device: Device) -> bool:
    """Whether it is a half type that PyTorch multiplies with oneDNN, and not with plain loops."""
    if device.backend != "cpu" or ITEMSIZE[dtype] > 2:
        return False
    return (dtype == "bfloat16" and has_bfloat16(device)) or dtype in _onednn_halves()


@functools.cache
def _onednn_halves() -> set[str]:
    if not torch.backends.mkldnn.is_available():
        return set()
    onednn = torch.ops.mkldnn
    tests = {
        "bfloat16": onednn._is_mkldnn_bf16_supported,
        "float16": onednn._is_mkldnn_fp16_supported,
    }
    return {dtype for dtype, supported in tests.items() if supported()}


def _may_lose(kernel: Kernel[Any], problem: Problem, device: Device, eager: Eager) -> bool:
    """Whether PyTorch's half type may be as fast, by the estimates. A model cannot be trusted with
    that: it has seen few half problems, and perhaps on a processor without their instructions."""
    if kernel.family == "vendor" or not is_fast_half(problem.dtype, device):
        return False
    theirs = problem
    if problem.dtype == "float16" and torch.cpu._is_amx_fp16_supported():
        theirs = dataclasses.replace(problem, dtype="bfloat16")  # AMX takes both at one speed.
    eager_ms = registry.kernel(eager.cpu_kernel).estimate_ms(theirs, device)
    return _MARGIN * kernel.estimate_ms(problem, device) > eager_ms


def _proven(explained: Choice, eager: Eager) -> Alternative | None:
    """The winner of a race that the vendor's kernel was in, or else that kernel, if it may run."""
    ranked, sources = _ranked(explained), explained.sources or {}
    if sources.get(eager.cpu_kernel) == "measured":
        timed = [option for option in ranked if sources[option.kernel] == "measured"]
        return min(timed, key=functools.partial(_cost, eager))
    return next((option for option in ranked if option.kernel == eager.cpu_kernel), None)


def _improves_on(eager: Eager, vendor: Kernel[Any], problem: Problem) -> bool:
    """Whether a vendor's kernel is anything more than the call that PyTorch would make."""
    if vendor.backend != "cpu":
        return False
    if vendor.arithmetic(problem) != problem.dtype:
        return True
    if not eager.repacks or ITEMSIZE[problem.dtype] > 2:
        return eager.repacks
    # Half types compute so fast that copying the result may cost more than packing the weights.
    held = sum(operand.nbytes for operand in problem.operands if operand.constant)
    return _PACKING * held >= problem.result.nbytes


def _with_tf32(limits: Constraints, problem: Problem, device: Device, eager: Eager) -> Constraints:
    """TF32 is allowed where PyTorch is set to use it, as it is for convolutions by default."""
    if device.backend != "cuda" or problem.dtype != "float32" or limits.max_error is not None:
        return limits
    allowed = eager.cuda_setting.fp32_precision == "tf32"
    return dataclasses.replace(limits, max_error=_TF32_ERROR) if allowed else limits


def _vendor_leads(problem: Problem, device: Device, limits: Constraints) -> bool:
    """PyTorch's own call with TF32 is what the user has anyway, whatever cuDNN's bound for it."""
    choice = default_selector().select(problem, device, dataclasses.replace(limits, max_error=1))
    return choice.source != "pinned" and registry.kernel(choice.kernel).family == "vendor"


def _ranked(choice: Choice) -> list[Alternative]:
    return [Alternative(choice.kernel, choice.predicted_ms), *choice.alternatives]


def _cost(eager: Eager, option: Alternative) -> float:
    kernel = registry.kernel(option.kernel)
    if option.predicted_ms is None or kernel.own_threads:
        return float("inf")
    copies = eager.repacks and (kernel.backend, kernel.family) == ("cpu", "vendor")
    return option.predicted_ms * (_VENDOR_HANDICAP if copies else 1)


def _picked(choice: Choice, option: Alternative) -> Choice:
    others = tuple(other for other in _ranked(choice) if other.kernel != option.kernel)
    source = (choice.sources or {}).get(option.kernel, choice.source)
    return dataclasses.replace(choice, **option._asdict(), source=source, alternatives=others)
