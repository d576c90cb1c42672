"""Every back end and kernel, by name."""

import difflib
import functools
import importlib
from typing import Any

from .backend import Backend
from .errors import DeviceError, NoKernelError
from .kernel import Kernel

# Each is a package beside this file that defines BACKEND.
BACKENDS = ("cpu",)


@functools.cache
def backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise DeviceError(f"cannot run on {name!r}: the back ends are {', '.join(BACKENDS)}")
    found: Backend = importlib.import_module(f"{__package__}.{name}").BACKEND
    return found


def backend_of(operand: object) -> Backend:
    """The back end in whose memory a caller's array lies."""
    on_gpu = getattr(operand, "is_cuda", False) or type(operand).__module__.startswith("cupy")
    return backend("cuda" if on_gpu else "cpu")


@functools.cache
def kernels(backend_name: str, op: str) -> dict[str, Kernel[Any]]:
    return {kernel.name: kernel for kernel in backend(backend_name).kernels() if kernel.op == op}


@functools.cache
def all_kernels() -> dict[str, Kernel[Any]]:
    return {kernel.name: kernel for name in BACKENDS for kernel in backend(name).kernels()}


def kernel(name: str) -> Kernel[Any]:
    known = all_kernels()
    if not isinstance(name, str) or name not in known:
        close = difflib.get_close_matches(str(name)[:100], known, n=1)
        hint = f"did you mean {close[0]}?" if close else "`kernelpick kernels` lists them"
        raise NoKernelError(f"there is no kernel named {name!r:.100}: {hint}")
    return known[name]
