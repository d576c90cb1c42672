"""The part of CuPy that the back end and its tests use, with the rules that CUDA enforces.

Work runs as soon as it is queued, unless a graph is being captured. GPUs are numbered by their
compute capability, so that nothing cached for them can be mistaken for a real GPU's.
"""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np

from kernelpick.kernels.cuda import gpus

from .machine import Fault

DEVICES = {gpus.capability(device): device for device in gpus.DESCRIBED}


class State(threading.local):
    """What CuPy keeps for each thread."""

    def __init__(self):
        self.gpu = World.default_gpu
        self.entered = [Stream(null=True)]
        self.stream = self.entered[0]


class World:
    """What all threads share. Tests set and read it."""

    machine = None
    state = None
    default_gpu = 90
    dry = False  # Launch nothing.
    edit = None  # Takes a kernel's code and options, and gives the options to compile it with.
    poisoned = False
    free_bytes = None
    log = None  # (what, stream) of everything queued or awaited.
    kernels = None  # Every RawKernel launched.
    graphs = None  # The work captured so far, by stream.

    @classmethod
    def reset(cls, machine, gpu):
        cls.machine, cls.default_gpu, cls.free_bytes = machine, gpu, 1 << 32
        cls.dry, cls.edit, cls.poisoned, cls.log, cls.kernels = False, None, False, [], []
        cls.state, cls.graphs = State(), {}
        machine.seed = 0


def queue(what, stream, work):
    if World.poisoned:
        raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")
    World.log.append((what, stream))
    if stream in World.graphs:
        World.graphs[stream].append(work)
    elif not World.dry:
        work()


def synchronize(stream):
    if stream in World.graphs:
        raise RuntimeError("cudaErrorStreamCaptureUnsupported: operation not permitted")
    queue("synchronize", stream, lambda: None)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)
        self._gpu = None

    @classmethod
    def from_external(cls, obj):
        stream = cls()
        (_, stream.ptr), stream._gpu = obj.__cuda_stream__(), World.state.gpu
        return stream

    def use(self):
        if self._gpu not in (None, World.state.gpu):
            raise RuntimeError("the stream was created on another device than the current one")
        World.state.stream = self
        return self

    def __enter__(self):
        World.state.entered.append(self.use())
        return self

    def __exit__(self, *args):
        """As in CuPy, this goes back to the enclosing `with`, whatever `use` has set since."""
        World.state.entered.pop()
        World.state.stream = World.state.entered[-1]

    def synchronize(self):
        synchronize(self.ptr)

    def wait_event(self, event):
        if self.is_capturing():
            raise RuntimeError("cudaErrorStreamCaptureIsolation: dependency on uncaptured work")
        queue(("wait for", event.stream), self.ptr, lambda: None)

    def is_capturing(self):
        return self.ptr in World.graphs

    def begin_capture(self, mode=None):
        World.graphs[self.ptr] = []

    def end_capture(self):
        captured = World.graphs.pop(self.ptr)
        return SimpleNamespace(launch=lambda stream=None: [work() for work in captured])


def get_current_stream():
    return World.state.stream


class Event:
    done = False  # Tests say when work is over.

    def __init__(self, block=False, disable_timing=False):
        self.stream = None

    def record(self, stream=None):
        self.stream = stream.ptr
        queue("record", stream.ptr, lambda: None)

    def synchronize(self):
        synchronize(self.stream)


def get_elapsed_time(start_event, end_event):
    raise Fault("the simulator gives no timings")


class Device:
    def __init__(self, device=None):
        self.id = device

    def __enter__(self):
        self._previous, World.state.gpu = World.state.gpu, self.id

    def __exit__(self, *args):
        World.state.gpu = self._previous


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


def alloc(size):
    if size > World.free_bytes:
        raise MemoryError(f"Out of memory allocating {size:,} bytes")
    owner, address = World.machine.allocate(size)
    return MemoryPointer(UnownedMemory(address, size, owner, World.state.gpu), 0)


class MemoryPool:
    """Its memory lasts as long as it does."""

    def __init__(self):
        self._blocks = []

    def malloc(self, size):
        self._blocks.append(alloc(size))
        return self._blocks[-1]


class ndarray:
    __module__ = "cupy"

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.shape, self.dtype, self.data, self.strides = shape, np.dtype(dtype), memptr, strides
        self.ndim = len(shape)

    def _host(self):
        memory = self.data.mem
        stored = World.machine.bytes_at(memory.ptr, memory.size)
        return np.ndarray(self.shape, self.dtype, stored, self.data.ptr - memory.ptr, self.strides)

    def _like(self, view):
        offset = self.data.ptr - self.data.mem.ptr + view.ctypes.data - self._host().ctypes.data
        return ndarray(view.shape, view.dtype, MemoryPointer(self.data.mem, offset), view.strides)

    def __getitem__(self, key):
        return self._like(self._host()[key])

    def transpose(self, *axes):
        return self._like(self._host().transpose(*axes))

    def set(self, arr):
        self._host()[...] = arr

    def get(self):
        return self._host().copy()


def asarray(a):
    a = np.ascontiguousarray(a)
    array = ndarray(a.shape, a.dtype, alloc(a.nbytes), a.strides)
    array.set(a)
    return array


class RawKernel:
    def __init__(self, code, name, options=()):
        self.code, self.name, self.options = code, name, options
        self.gpu = World.state.gpu
        self._shared_bytes = 48 << 10
        self._body = None

    def _allow(self, nbytes):
        if nbytes > DEVICES[self.gpu].limits["shared_bytes"]:
            raise Fault(f"a kernel asks for {nbytes} bytes of shared memory")
        self._shared_bytes = nbytes

    max_dynamic_shared_size_bytes = property(fset=_allow)

    def compile(self, log_stream=None):
        """Deferred to the first launch, whose arguments are checked against the signature."""

    def __call__(self, grid, block, args, *, shared_mem=0):
        (blocks,), (threads,), limits = grid, block, DEVICES[self.gpu].limits
        if self.gpu != World.state.gpu:
            raise Fault("a kernel is launched on another GPU than it was loaded on")
        if not (0 < blocks <= limits["blocks"] and 0 < threads <= 1024):
            raise Fault(f"a launch of {blocks} blocks of {threads} threads")
        if shared_mem > self._shared_bytes:
            raise Fault(f"a launch with {shared_mem} bytes of shared memory")
        if not all(isinstance(argument, np.ndarray) and argument.size == 1 for argument in args):
            raise Fault("CuPy passes a struct by value only as a NumPy array of one element")
        World.kernels.append(self)
        machine = World.machine

        def run():
            machine.launch(self._compiled(args), args, blocks, threads, shared_mem)

        queue(self.name, get_current_stream().ptr, run)

    def _compiled(self, args):
        if World.edit:
            options = World.edit(self.code, self.options)
            return World.machine.compile(self.code, self.name, options, self.gpu, args)
        if self._body is None:
            self._body = World.machine.compile(self.code, self.name, self.options, self.gpu, args)
        return self._body


def memcpyAsync(dst, src, size, kind, stream):
    def copy():
        target, source = (
            World.machine.bytes_at(address, size).ctypes.data if on_device else address
            for address, on_device in ((dst, kind != 2), (src, kind != 1))
        )
        ctypes.memmove(target, source, size)

    queue("copy", stream, copy)


def memsetAsync(ptr, value, size, stream):
    queue("clear", stream, lambda: World.machine.bytes_at(ptr, size).fill(value))


def getDeviceProperties(device):
    described = DEVICES[device]
    return {
        "name": described.processor.encode(),
        "major": device // 10,
        "minor": device % 10,
        "totalGlobalMem": described.limits["memory_bytes"],
    }


_ATTRIBUTES = {
    "MultiProcessorCount": lambda device: device.threads,
    "MaxSharedMemoryPerBlockOptin": lambda device: device.limits["shared_bytes"],
    "MaxGridDimX": lambda device: device.limits["blocks"],
    "L2CacheSize": lambda device: device.limits["l2_bytes"],
    "ClockRate": lambda device: device.limits["clock_khz"],
    "MemoryClockRate": lambda device: device.limits["bytes_per_second"] // 64_000,
    "GlobalMemoryBusWidth": lambda device: 256,
}


def deviceGetAttribute(attrib, device):
    return attrib(DEVICES[device])


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


cupy = SimpleNamespace(
    RawKernel=RawKernel,
    ndarray=ndarray,
    asarray=asarray,
    get_default_memory_pool=get_default_memory_pool,
    cuda=SimpleNamespace(
        Device=Device,
        Event=Event,
        MemoryPointer=MemoryPointer,
        MemoryPool=MemoryPool,
        Stream=Stream,
        UnownedMemory=UnownedMemory,
        alloc=alloc,
        get_current_stream=get_current_stream,
        get_elapsed_time=get_elapsed_time,
        compiler=SimpleNamespace(CompileException=SyntaxError),
        runtime=SimpleNamespace(
            getDevice=lambda: World.state.gpu,
            getDeviceProperties=getDeviceProperties,
            deviceGetAttribute=deviceGetAttribute,
            deviceSynchronize=lambda: synchronize(None),
            memcpyAsync=memcpyAsync,
            memsetAsync=memsetAsync,
            memcpyHostToDevice=1,
            memcpyDeviceToHost=2,
            memcpyDeviceToDevice=3,
            **{f"cudaDevAttr{name}": read for name, read in _ATTRIBUTES.items()},
        ),
    ),
)
