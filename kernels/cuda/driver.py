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
from . import gpus, versions
from .costs import round_up

CHUNK_BYTES = 16
"""The widest access of one thread."""

NO_CUPY = "CuPy is not installed: it comes with the extra cuda13, or cuda12 for an older driver"
_OLDEST_CUPY = 14

# Whether the call in progress was given a torch tensor, and so takes its memory from torch.
_ON_TORCH = contextvars.ContextVar("on_torch", default=False)

# A graph replays the addresses that it captured, and CuPy's pool knows nothing of graphs. So a call
# that is being captured gets a pool of its own, which nothing else ever draws from or frees.
_CALL: contextvars.ContextVar[object] = contextvars.ContextVar("call", default=None)
_CAPTURED: dict[object, Any] = {}

# The next free address, while a call takes its arrays from one block.
_NEXT: contextvars.ContextVar[int | None] = contextvars.ContextVar("next", default=None)


@functools.cache
def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@functools.cache
def cupy() -> Any:
    if not installed("cupy"):
        raise DeviceError(f"cannot run on cuda: {NO_CUPY}")
    versions.load_for_older_driver("cuda_nvrtc", "nvrtc")
    try:
        library = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f"cannot run on cuda: CuPy fails to import: {error}") from error
    if int(library.__version__.partition(".")[0]) < _OLDEST_CUPY:
        rule = f"CuPy is {library.__version__}, but must be {_OLDEST_CUPY} or later"
        raise DeviceError(f"cannot run on cuda: {rule}")
    if versions.driver_major():
        with attempt("load NVRTC"):
            major, _ = library.cuda.nvrtc.getVersion()
        if mismatch := versions.too_new("the NVRTC that CuPy found", major):
            raise DeviceError(f"cannot run on cuda: {mismatch}")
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


@functools.lru_cache(64)
def external_stream(gpu: int, handle: int) -> Any:
    """Another library's stream as CuPy's, which does not own it.

    `gpu` must be current: CuPy ties the stream to that, and every GPU's default stream is 0.
    """
    return cupy().cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


class OnGpu:
    """Makes `gpu` current, and with `torch_stream` also torch's stream and allocator for it.

    Every call of a plan enters one, so it is spelled out: an ExitStack costs several microseconds.
    """

    def __init__(self, gpu: int, torch_stream: bool = False) -> None:
        self._gpu, self._device = gpu, cupy().cuda.Device(gpu)
        self._handle = torch().cuda.current_stream(gpu).cuda_stream if torch_stream else None

    def __enter__(self) -> None:
        self._device.__enter__()
        self._call = _CALL.set(object())
        if self._handle is not None:
            self._callers, self._stream = stream(), external_stream(self._gpu, self._handle)
            self._stream.__enter__()
            self._on_torch = _ON_TORCH.set(True)

    def __exit__(self, *error: object) -> None:
        if self._handle is not None:
            _ON_TORCH.reset(self._on_torch)
            # Leaving goes back to the stream of the enclosing `with`, and forgets any `use()`.
            self._stream.__exit__(*error)
            self._callers.use()
        _CALL.reset(self._call)
        self._device.__exit__(*error)


def on_torch() -> bool:
    return _ON_TORCH.get()


@contextlib.contextmanager
def allocating_from(address: int) -> Iterator[None]:
    """Has `allocate` hand out consecutive pieces of a block that the caller owns."""
    token = _NEXT.set(address)
    try:
        yield
    finally:
        _NEXT.reset(token)


def allocate(count: int, dtype: str, gpu: int) -> tuple[Any, int]:
    """The owner and address of new memory from the pool of the caller's library.

    Both pools hand freed memory only to later work on the same stream, so the owner may be dropped
    as soon as the work that uses it is queued.
    """
    nbytes = count * ITEMSIZE[dtype]
    if (address := _NEXT.get()) is not None:
        _NEXT.set(address + round_up(nbytes, CHUNK_BYTES))
        return None, address
    try:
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
    except (RuntimeError, MemoryError) as error:
        raise DeviceError(f"cannot allocate {nbytes} bytes on GPU {gpu}: {error}") from error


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
