"""Convolutions in which every filter reads one channel."""

import functools
import math
from typing import NamedTuple

from ..devices import Device
from ..dtypes import accumulator
from ..operations import Conv2d
from . import costs
from .arrays import GpuArray, quad
from .convolution import ConvKernel, Convolve, is_planar
from .elementwise import Epilogue, dense_copy
from .programs import CTYPE, Divisor, Pointer, Program, Word, divisor, instance
from .snapshots import Weights
from .windows import Images, Sliding, Windows, grouped, images_of

# A column of the filter is unrolled, and stays in registers.
_MAX_TAPS, _MAX_SPAN, _MAX_STRIDE = 11, 25, 4


class Strips(NamedTuple):
    weights: Pointer
    threads: Word
    vectors: Divisor
    multiplier: Divisor


@functools.cache
def _program(dtype: str, *parameters: int) -> Program:
    depthwise = instance("Depthwise", CTYPE[dtype], *parameters)
    return Program("depthwise.cu", depthwise, (Windows, Strips, Images, Epilogue))


class Depthwise(ConvKernel):
    family = "depthwise"

    def __init__(self, strip: int) -> None:
        super().__init__(f"strip{strip}")
        self._strip = strip

    def refuses(self, problem: Conv2d, device: Device) -> str | None:
        _, channels, taps, _ = problem.weight
        if channels > 1:
            return f"each filter must read one channel, not {channels}"
        span = (taps - 1) * problem.dilation[0] + 1
        if taps > _MAX_TAPS or span > _MAX_SPAN or problem.stride[0] > _MAX_STRIDE:
            limits = f"{_MAX_TAPS} rows over {_MAX_SPAN}, and a stride of {_MAX_STRIDE}"
            return f"a filter has at most {limits}"
        return None

    def convolution_ms(self, problem: Conv2d, device: Device) -> float:
        n, k, height, width = problem.unpooled
        _, _, r, s = problem.weight
        strips = n * k * costs.ceil_div(height, self._strip) * width
        loads = (self._strip - 1) * problem.stride[0] + 2 * r
        # A load takes as long as four multiply-adds.
        flops = 2 * strips * s * (self._strip * r + 4 * loads)
        return costs.roofline_ms(device, flops, accumulator(problem.dtype), 0.7, problem.nbytes)

    def convolver(self, problem: Conv2d, device: Device, weights: Weights) -> Convolve:
        planar, filters, dtype = is_planar(problem), problem.weight[0], problem.dtype
        multiplier, sliding = filters // problem.groups, Sliding.of(problem)
        down, across = sliding.counts
        sliding = sliding._replace(counts=(costs.ceil_div(down, self._strip), across))
        widest = 1 if planar or multiplier > 1 or filters % quad(dtype) else quad(dtype)
        column = (problem.weight[2], problem.stride[0], problem.dilation[0], self._strip)
        _program(dtype, planar, widest, *column).load()
        taps = weights.formed("filters last", lambda each: dense_copy(each.transpose(2, 3, 1, 0)))

        def convolve(x: GpuArray, y: GpuArray, epilogue: Epilogue) -> None:
            addresses = math.gcd(x.address, y.address, epilogue.residual)
            width = 1 if addresses % (widest * x.itemsize) else widest
            windows = sliding.over(grouped(x, 1))
            threads = windows.count * filters // width
            strips = Strips(taps.address, threads, divisor(filters // width), divisor(multiplier))
            images = images_of(y, problem, epilogue)
            _program(dtype, planar, width, *column).cover(
                threads, windows, strips, images, epilogue
            )

        return convolve


KERNELS = (Depthwise(4), Depthwise(8))
