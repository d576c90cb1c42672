"""Every back end and kernel, by name."""

import difflib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from .backend import Backend
from .errors import DeviceError, KernelpickWarning, NoKernelError, ProblemError
from .kernel import Kernel

# Each is a package beside this file that defines BACKEND.
BACKENDS = ("cpu", "cuda")

ENTRY_POINTS = "kernelpick.kernels"

observers: list[Callable[[], None]] = []
"""Called after a user's kernel is registered, or a kernel fails its first check."""

_added: dict[str, Kernel[Any]] = {}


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


def kernels_of(backend_name: str) -> list[Kernel[Any]]:
    """The back end's own kernels, and then users'."""
    load_entry_points()
    added = [kernel for kernel in _added.values() if kernel.backend == backend_name]
    return [*backend(backend_name).kernels(), *added]


def register(kernel: Kernel[Any]) -> None:
    """Adds a user's kernel. It replaces an earlier one of its name, but never a built-in one."""
    if any(kernel.name == own.name for own in backend(kernel.backend).kernels()):
        raise ProblemError(
            f"cannot register {kernel.name}: a built-in kernel has that name", "name"
        )
    _added[kernel.name] = kernel
    kernels.cache_clear()
    all_kernels.cache_clear()
    for observer in observers:
        observer()


def load_entry_points() -> None:
    """Importing an entry point's module registers its kernels."""
    for entry in _pending_entry_points():
        try:
            entry.load()
        except Exception as error:
            message = f"passing over the kernels of {entry.value}: {error!r}"
            warnings.warn(message, KernelpickWarning, stacklevel=2)


@functools.cache
def _pending_entry_points() -> Iterator[Any]:
    """One iterator for the process, so that each loads once, even if loading comes back here."""
    from importlib import metadata

    return iter(metadata.entry_points(group=ENTRY_POINTS))


@functools.cache
def kernels(backend_name: str, op: str) -> dict[str, Kernel[Any]]:
    return {kernel.name: kernel for kernel in kernels_of(backend_name) if kernel.op == op}


@functools.cache
def all_kernels() -> dict[str, Kernel[Any]]:
    return {kernel.name: kernel for name in BACKENDS for kernel in kernels_of(name)}


def kernel(name: str) -> Kernel[Any]:
    known = all_kernels()
    if not isinstance(name, str) or name not in known:
        close = difflib.get_close_matches(str(name)[:100], known, n=1)
        hint = f"did you mean {close[0]}?" if close else "`kernelpick kernels` lists them"
        raise NoKernelError(f"there is no kernel named {name!r:.100}: {hint}")
    return known[name]
