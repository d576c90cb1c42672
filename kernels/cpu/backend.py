"""Arrays and clocks on the CPU."""

import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import _native
from ..backend import Backend, Stopwatch
from ..devices import Device
from ..dtypes import BFLOAT16, NAMES, STORAGE
from ..errors import DataError, OperandError
from ..kernel import Array, Kernel
from ..problems import Shape
from .arrays import from_torch, to_torch
from .host import MAX_THREADS, describe_host

_ALIGN_FROM = 4096  # Elements. Below it, aligning costs more than split stores do.


class CpuBackend(Backend):
    name = "cpu"
    profile_max_flops = 2e10
    profile_dtypes = ("float32",) * 15 + ("float16", "bfloat16") * 2 + ("float64",)

    def __init__(self, *kernels: Kernel[Any]) -> None:
        self._kernels = kernels

    def kernels(self) -> Sequence[Kernel[Any]]:
        return self._kernels

    @functools.cached_property
    def _host(self) -> Device:
        return describe_host()

    def device(self) -> Device:
        return self._host

    def check(self, device: Device) -> None:
        if device.isa not in _native.INSTRUCTION_SETS or not 1 <= device.threads <= MAX_THREADS:
            raise DataError(
                f"cannot use the description of {device.name}: a CPU has 1 to {MAX_THREADS} "
                f"threads, and an isa among {', '.join(_native.INSTRUCTION_SETS)}"
            )

    def borrow(self, operand: object, name: str) -> Array:
        if isinstance(operand, np.ndarray):
            array = np.asarray(operand)
            extension = array.dtype.kind == "V" and array.dtype.name == "bfloat16"  # ml_dtypes'
            return array.view(BFLOAT16) if extension else array
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(operand, torch.Tensor):
            kind = type(operand).__qualname__
            raise OperandError(
                f"cannot use {name}, a {kind}, on the CPU: pass a NumPy or torch array"
            )
        try:
            return from_torch(operand)
        except (TypeError, RuntimeError) as error:
            raise OperandError(f"cannot use {name} on the CPU: {error}") from error

    def lend(self, array: Array, like: object) -> Any:
        if not isinstance(like, np.ndarray):
            return to_torch(array)
        return array.view(like.dtype) if array.dtype == BFLOAT16 else array

    def dtype(self, array: Array) -> str:
        return NAMES.get(array.dtype) or str(array.dtype)

    def empty(self, shape: Shape, strides: Shape, dtype: str) -> Array:
        storage, size = STORAGE[dtype], math.prod(shape)
        if size < _ALIGN_FROM:
            return np.ndarray(shape, storage, None, 0, strides if size else None)
        memory = np.empty(size + _native.CACHE_LINE, storage)
        return np.ndarray(shape, storage, memory, _native.bytes_to_cache_line(memory), strides)

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source)

    def broadcast(self, array: Array, shape: Shape) -> Array:
        return np.broadcast_to(array, shape)

    def overlaps(self, first: Array, second: Array) -> bool:
        return np.may_share_memory(first, second)

    def aligned(self, array: Array) -> bool:
        return bool(array.flags.aligned)

    def writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def upload(self, array: NDArray[Any]) -> Array:
        copy = self.empty(array.shape, array.strides, self.dtype(array))
        self.copy(copy, array)
        return copy

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def stopwatch(self, plan: Callable[..., Any], operands: Sequence[Array]) -> Stopwatch:
        """In a network, the other layers drive a layer's weights out of the caches, while its input
        is fresh from the layer before. So a runner's weights are evicted before each call.
        """
        spans = getattr(getattr(plan, "runner", None), "spans", ())
        spans = [(address, nbytes) for address, nbytes in spans if nbytes]

        def time_calls(calls: int) -> float:
            seconds = 0.0
            for _ in range(calls):
                for address, nbytes in spans:
                    _native.evict(address, nbytes, self._host.threads)
                start = time.perf_counter()
                plan(*operands)
                seconds += time.perf_counter() - start
            return seconds * 1e3 / calls

        return time_calls
