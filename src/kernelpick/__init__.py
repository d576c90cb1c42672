"""Picks the fastest convolution or matrix-product kernel for any shape, and runs it."""

import importlib
from typing import TYPE_CHECKING, Any

from .api import attention, candidates, conv2d, conv3d, conv_transpose2d, matmul, plan
from .kernels.custom import register_kernel
from .kernels.errors import (
    DataError,
    DeviceError,
    KernelpickError,
    KernelpickWarning,
    NoKernelError,
    OperandError,
    ProblemError,
)
from .kernels.operations import Attention, Conv2d, Conv3d, ConvTranspose2d, Matmul
from .kernels.plans import Plan
from .selection import allow, deny, freeze, pin, reload, select, tune, use_frozen
from .selector.choosing.choice import Alternative, Choice

__version__ = "0.1.0"

__all__ = [
    "Alternative",
    "Attention",
    "Choice",
    "Client",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "DataError",
    "DeviceError",
    "KernelpickError",
    "KernelpickWarning",
    "Matmul",
    "NoKernelError",
    "OperandError",
    "Plan",
    "ProblemError",
    "Workload",
    "allow",
    "attention",
    "candidates",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "deny",
    "freeze",
    "matmul",
    "pin",
    "plan",
    "read_workload",
    "record",
    "register_kernel",
    "reload",
    "select",
    "tune",
    "use_frozen",
]

_LAZY = {
    "Client": ".client",
    "Workload": ".selector.workloads.workload",
    "read_workload": ".selector.workloads.files",
    "record": ".selector.workloads.recording",
}

# Type checkers get the real names. They must not see `__getattr__`, which would let any name pass.
if TYPE_CHECKING:
    from . import onnx as onnx
    from . import torch as torch
    from .client import Client
    from .selector.workloads.files import read_workload
    from .selector.workloads.recording import record
    from .selector.workloads.workload import Workload
else:

    def __getattr__(name: str) -> Any:
        """These import large libraries, so they load on first use."""
        if name in ("onnx", "torch"):
            return importlib.import_module(f".{name}", __name__)
        if name in _LAZY:
            return getattr(importlib.import_module(_LAZY[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]
