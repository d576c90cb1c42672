"""The current GPU, stream and memory pool. This is the one place that imports CuPy and torch."""

import contextlib
import contextvars
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from ..devices import Device
from ..dtypes import ITEMSIZE
from ..errors import DeviceError
from . import gpus

NO_CUPY = "CuPy is not installed: it comes with the extra cuda13, or cuda12 for an older driver"
_OLDEST_CUPY = 14

# Whether the call in progress was given a torch tensor, and so takes its memory from torch.
_ON_TORCH = contextvars.ContextVar("on_torch", default=False)

# A graph replays the addresses that it captured, and CuPy's pool knows nothing of graphs. So a call
# that is being captured gets a pool of its own, which nothing else ever draws from or frees.
_CALL: contextvars.ContextVar[object] = contextvars.ContextVar("call", default=None)
_CAPTURED: dict[object, Any] = {}


@functools.cache
def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@functools.cache
def cupy() -> Any:
    if not installed("cupy"):
        raise DeviceError(f"cannot run on cuda: {NO_CUPY}")
    try:
        library = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f"cannot run on cuda: CuPy fails to import: {error}") from error
    if int(library.__version__.partition(".")[0]) < _OLDEST_CUPY:
        rule = f"CuPy is {library.__version__}, but must be {_OLDEST_CUPY} or later"
        raise DeviceError(f"cannot run on cuda: {rule}")
    return library


def torch() -> Any:
    return importlib.import_module("torch")


@contextlib.contextmanager
def attempt(action: str) -> Iterator[None]:
    """Turns the errors of CUDA, CuPy and torch into a DeviceError."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise DeviceError(f"cannot {action}: {error}") from error


def ordinal() -> int:
    """The number of the current GPU."""
    try:
        return int(cupy().cuda.runtime.getDevice())
    except RuntimeError as error:
        raise DeviceError(f"cannot run on cuda: no NVIDIA GPU is usable ({error})") from error


@functools.cache
def describe(gpu: int) -> Device:
    runtime = cupy().cuda.runtime

    def attribute(name: str) -> int:
        return int(runtime.deviceGetAttribute(getattr(runtime, f"cudaDevAttr{name}"), gpu))

    with attempt(f"describe GPU {gpu}"):
        properties = runtime.getDeviceProperties(gpu)
        name, capability = (
            properties["name"].decode(),
            properties["major"] * 10 + properties["minor"],
        )
        if capability < gpus.OLDEST:
            rule = f"it is sm_{capability}, and the kernels need sm_{gpus.OLDEST} (Turing) or later"
            raise DeviceError(f"cannot run on {name}: {rule}")
        transfers = 2 * 1000 * attribute("MemoryClockRate")
        return gpus.describe(
            name,
            capability,
            attribute("MultiProcessorCount"),
            attribute("MaxSharedMemoryPerBlockOptin"),
            attribute("MaxGridDimX"),
            attribute("L2CacheSize"),
            properties["totalGlobalMem"],
            attribute("ClockRate"),
            max(1, transfers * attribute("GlobalMemoryBusWidth") // 8),
        )


def stream() -> Any:
    return cupy().cuda.get_current_stream()


def capturing(on: Any) -> bool:
    """The default stream cannot be captured, and asking it while another is would be an error."""
    return bool(on.ptr and on.is_capturing())


@contextlib.contextmanager
def on_gpu(gpu: int, torch_stream: bool) -> Iterator[None]:
    """Makes `gpu` current, and with `torch_stream` also torch's stream and allocator for it."""
    cuda = cupy().cuda
    with contextlib.ExitStack() as stack:
        stack.enter_context(cuda.Device(gpu))
        stack.callback(_CALL.reset, _CALL.set(object()))
        if torch_stream:
            handle = torch().cuda.current_stream(gpu).cuda_stream
            foreign = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
            stack.enter_context(cuda.Stream.from_external(foreign))
            stack.callback(_ON_TORCH.reset, _ON_TORCH.set(True))
        yield


def on_torch() -> bool:
    return _ON_TORCH.get()


def allocate(count: int, dtype: str, gpu: int) -> tuple[Any, int]:
    """The owner and address of new memory from the pool of the caller's library.

    Both pools hand freed memory only to later work on the same stream, so the owner may be dropped
    as soon as the work that uses it is queued.
    """
    nbytes = count * ITEMSIZE[dtype]
    with attempt(f"allocate {nbytes} bytes on GPU {gpu}"):
        if on_torch():
            library = torch()
            tensor = library.empty(count, dtype=getattr(library, dtype), device=f"cuda:{gpu}")
            return tensor, tensor.data_ptr()
        cuda = cupy().cuda
        if capturing(stream()):
            pool = _CAPTURED.setdefault(_CALL.get() or object(), cuda.MemoryPool())
            memory = pool.malloc(nbytes)
        else:
            memory = cuda.alloc(nbytes)
        return memory, memory.ptr


def transfer(target: int, source: int, nbytes: int, direction: str) -> None:
    """Queues a copy. One that involves the host is complete on return."""
    if nbytes:
        runtime, queue = cupy().cuda.runtime, stream()
        with attempt(f"copy {nbytes} bytes"):
            kind = getattr(runtime, f"memcpy{direction}")
            runtime.memcpyAsync(target, source, nbytes, kind, queue.ptr)
            if "Host" in direction:
                queue.synchronize()


def clear(address: int, nbytes: int) -> None:
    with attempt(f"clear {nbytes} bytes"):
        cupy().cuda.runtime.memsetAsync(address, 0, nbytes, stream().ptr)


def healthy() -> bool:
    """A kernel's fault is sticky: every later call fails, until the process ends."""
    library = cupy()
    try:
        library.cuda.runtime.deviceSynchronize()
        library.get_default_memory_pool().free_all_blocks()
    except RuntimeError:
        return False
    return True
