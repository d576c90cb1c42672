"""NVIDIA GPUs from Turing on, through CuPy."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Backend, Stopwatch
from ..devices import Device
from ..dtypes import NAMES, STORAGE
from ..errors import DeviceError
from ..kernel import Constants, Kernel
from ..problems import Problem, Shape
from . import arrays, driver, elementwise, gpus, interop, programs
from .arrays import GpuArray
from .base import CudaKernel
from .stopwatch import EventStopwatch


class CudaBackend(Backend):
    name = "cuda"
    profile_max_flops = 3e11  # Checking results on the host, not the GPU, sets this limit.
    profile_dtypes = ("float32",) * 4 + ("float16",) * 2 + ("bfloat16",) * 2 + ("float64",)

    def __init__(self, *kernels: Kernel[Any]) -> None:
        self._kernels = kernels

    def kernels(self) -> Sequence[Kernel[Any]]:
        return self._kernels

    def device(self) -> Device:
        return driver.describe(driver.ordinal())

    def described(self) -> Sequence[Device]:
        """Well-known GPUs, for which any machine can answer queries."""
        return gpus.DESCRIBED

    def check(self, device: Device) -> None:
        gpus.check(device)

    def scope(self, operand: object) -> contextlib.AbstractContextManager[object]:
        return interop.scope(operand)

    def borrow(self, operand: object, name: str) -> GpuArray:
        return interop.borrow(operand, name)

    def lend(self, array: GpuArray, like: object) -> Any:
        return interop.lend(array, like)

    def dtype(self, array: GpuArray) -> str:
        return array.dtype

    def empty(self, shape: Shape, strides: Shape, dtype: str) -> GpuArray:
        return arrays.allocate(shape, strides, dtype)

    def copy(self, target: GpuArray, source: GpuArray) -> None:
        elementwise.copy(target, source)

    def broadcast(self, array: GpuArray, shape: Shape) -> GpuArray:
        return array.broadcast(shape)

    def overlaps(self, first: GpuArray, second: GpuArray) -> bool:
        lows, highs = zip(first.bounds(), second.bounds(), strict=True)
        return bool(max(lows) < min(highs))

    def aligned(self, array: GpuArray) -> bool:
        return math.gcd(array.address, *array.strides) % array.itemsize == 0

    def writable(self, array: GpuArray) -> bool:
        """GPU arrays have no read-only flag, but the elements of a broadcast one coincide."""
        return array.size == 0 or all(stride or size == 1 for size, stride in array.axes())

    def upload(self, array: NDArray[Any]) -> GpuArray:
        uploaded = arrays.allocate(array.shape, array.strides, NAMES[array.dtype])
        driver.transfer(uploaded.address, array.ctypes.data, array.nbytes, "HostToDevice")
        return uploaded

    def download(self, array: GpuArray) -> NDArray[Any]:
        if array.size == 0:
            return np.empty(array.shape, STORAGE[array.dtype])
        low, high = array.bounds()
        if high - low > 2 * array.nbytes:
            return self.download(elementwise.dense_copy(array))
        memory = np.empty(high - low, np.uint8)
        driver.transfer(memory.ctypes.data, low, high - low, "DeviceToHost")
        offset = array.address - low
        return np.ndarray(array.shape, STORAGE[array.dtype], memory, offset, array.strides)

    def precompile(self, problem: Problem, device: Device, kernels: Sequence[Kernel[Any]]) -> None:
        """Side by side, since NVRTC takes about a second a kernel. Nothing is launched, and a
        kernel that fails here is left to fail when it is planned.
        """
        gpu = driver.ordinal()

        def build(kernel: CudaKernel[Any]) -> None:
            with contextlib.suppress(DeviceError), driver.OnGpu(gpu), programs.deferred():
                weights = (each for each in problem.operands if each.name == "weight")
                weight = next((arrays.empty(each.shape, each.dtype) for each in weights), None)
                kernel.build(problem, device, Constants(weight))

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(build, (kernel for kernel in kernels if isinstance(kernel, CudaKernel))))

    def stopwatch(self, plan: Callable[..., Any], operands: Sequence[GpuArray]) -> Stopwatch:
        return EventStopwatch(plan, operands)

    def started(self) -> bool:
        return driver.describe.cache_info().currsize > 0

    def may_wait(self) -> bool:
        return not driver.capturing(driver.stream())

    def healthy(self) -> bool:
        return driver.healthy()
