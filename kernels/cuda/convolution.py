"""What all CUDA convolutions share: limits, pooling, and passes over part of a batch."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from ..devices import Device
from ..dtypes import ITEMSIZE
from ..kernel import Constants, Runner
from ..operations import Conv2d
from . import costs
from .arrays import GpuArray, empty
from .base import CudaKernel, shortened
from .driver import CHUNK_BYTES
from .elementwise import Epilogue, epilogue_of
from .programs import CTYPE, Long, Pointer, Program, instance
from .snapshots import Weights

# Called as convolve(x, y, epilogue), with both dense in the problem's layout.
Convolve = Callable[[GpuArray, GpuArray, Epilogue], None]

# Kernels index with 32 bits, and round some counts up to whole tiles.
MAX_ELEMENTS = 2**31 - 2**20
_MAX_DEPTH = 2**24
_PASS_BYTES = 1 << 30


class Planes(NamedTuple):
    input: Pointer
    result: Pointer
    elements: Long
    height: Long
    width: Long
    inner: Long


@functools.cache
def _pool_program(dtype: str) -> Program:
    return Program("direct.cu", instance("MaxPool", CTYPE[dtype]), (Planes,))


def is_planar(problem: Conv2d) -> bool:
    return problem.layout == "nchw"


def images_per_pass(problem: Conv2d, bytes_per_image: int) -> int:
    """Kernels whose workspace grows with the batch take it in passes of equal size."""
    images = max(1, problem.input[0])
    return costs.ceil_div(images, costs.ceil_div(images, max(1, _PASS_BYTES // bytes_per_image)))


def in_passes(convolve: Convolve, images: int) -> Convolve:
    def passes(x: GpuArray, y: GpuArray, epilogue: Epilogue) -> None:
        for first in range(0, x.shape[0], images):
            part = y[first : first + images]
            residual = epilogue.residual and epilogue.residual + part.address - y.address
            convolve(x[first : first + images], part, epilogue._replace(residual=residual))

    return passes


class ConvKernel(CudaKernel[Conv2d]):
    """Subclasses describe the convolution. Unless they pool themselves, a second pass does."""

    op = "conv2d"
    pools = False
    wide = False
    """Whether it indexes with 64 bits."""

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        return None

    def scratch(self, problem: Conv2d, device: Device) -> int:
        return 0

    @abstractmethod
    def convolution_ms(self, problem: Conv2d, device: Device) -> float: ...

    @abstractmethod
    def convolver(self, problem: Conv2d, device: Device, weights: Weights) -> Convolve:
        """It may keep only what it has `formed` of the weights."""

    def _unpooled_bytes(self, problem: Conv2d) -> int:
        apart = problem.max_pool and not self.pools
        nbytes = math.prod(problem.unpooled) * ITEMSIZE[problem.dtype]
        return costs.round_up(nbytes, CHUNK_BYTES) if apart else 0

    def declines(self, problem: Conv2d, device: Device) -> str | None:
        if not self.wide:
            n, c, *sizes = problem.input
            padded = (size + sum(sides) for size, sides in zip(sizes, problem.padding, strict=True))
            tensors = ((n or 1, c, *padded), problem.weight, problem.unpooled)
            if max(map(math.prod, tensors)) > MAX_ELEMENTS:
                return f"it indexes with 32 bits, and a tensor has over {MAX_ELEMENTS} elements"
            if max(problem.depth, *problem.stride, *problem.dilation) > _MAX_DEPTH:
                return f"a filter's size, its stride and its dilation must not exceed {_MAX_DEPTH}"
        return self.refuses(problem, device)

    def workspace(self, problem: Conv2d, device: Device) -> int:
        return self.scratch(problem, device) + self._unpooled_bytes(problem)

    def estimate_ms(self, problem: Conv2d, device: Device) -> float:
        unpooled = self._unpooled_bytes(problem)
        pooling = costs.pass_ms(device, 2 * unpooled) if unpooled else 0.0
        return self.convolution_ms(problem, device) + pooling

    def shrunk(self, problem: Conv2d, side: int) -> Conv2d:
        images, channels, *plane = problem.input
        height, width = (shortened(size, side) for size in plane)
        return dataclasses.replace(problem, input=(min(images, 2), channels, height, width))

    def estimate_prepare_ms(self, problem: Conv2d, device: Device) -> float:
        return costs.pass_ms(device, 2 * math.prod(problem.weight) * ITEMSIZE[problem.dtype])

    def build(self, problem: Conv2d, device: Device, constants: Constants) -> Runner:
        convolve = self.convolver(problem, device, Weights(constants.weight, constants.shared))
        constants = dataclasses.replace(constants, weight=None, shared=None)
        pool = _pool_program(problem.dtype).load() if self._unpooled_bytes(problem) else None
        _, filters, height, width = problem.unpooled
        inner = 1 if is_planar(problem) else filters

        def run(x: GpuArray, residual: GpuArray | None, y: GpuArray) -> GpuArray:
            whole = empty(problem.unpooled, problem.dtype, problem.layout) if pool else y
            convolve(x, whole, epilogue_of(constants, residual))
            if pool:
                pool.cover(y.size, Planes(whole.address, y.address, y.size, height, width, inner))
            return y

        return run
