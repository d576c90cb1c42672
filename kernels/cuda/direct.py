"""The convolution as it is defined. It is slow, and declines nothing."""

import functools
from typing import NamedTuple

from ..devices import Device
from ..dtypes import UNIT_ROUNDOFF, accumulator, varied_sum_error
from ..operations import Conv2d
from . import costs
from .arrays import GpuArray
from .convolution import ConvKernel, Convolve, is_planar
from .elementwise import Epilogue
from .programs import CTYPE, Int, Long, Pointer, Program, instance
from .snapshots import Weights

_RUN = 256


class Axis(NamedTuple):
    size: Long
    input_stride: Long
    outputs: Long
    taps: Long
    stride: Long
    dilation: Long
    padding: Long


class Convolution(NamedTuple):
    input: Pointer
    weights: Pointer
    result: Pointer
    elements: Long
    image_stride: Long
    channel_stride: Long
    filters: Long
    group_filters: Long
    group_channels: Long
    down: Axis
    across: Axis
    planar: Int


@functools.cache
def _program(dtype: str) -> Program:
    return Program("direct.cu", instance("Direct", CTYPE[dtype]), (Convolution, Epilogue))


def _axis(p: Conv2d, x: GpuArray, axis: int) -> Axis:
    sizes = (x.shape[2 + axis], x.steps[2 + axis], p.unpooled[2 + axis], p.weight[2 + axis])
    return Axis(*sizes, p.stride[axis], p.dilation[axis], p.padding[axis][0])


class Direct(ConvKernel):
    family = "direct"
    wide = True

    def error(self, problem: Conv2d) -> float:
        runs = (
            varied_sum_error("float64", problem.depth / _RUN)
            + UNIT_ROUNDOFF[accumulator(problem.dtype)]
        )
        return varied_sum_error(problem.dtype, min(problem.depth, _RUN)) + runs

    def convolution_ms(self, problem: Conv2d, device: Device) -> float:
        unit = accumulator(problem.dtype)
        return costs.roofline_ms(device, problem.flops, unit, 0.02, 2 * problem.nbytes)

    def convolver(self, problem: Conv2d, device: Device, weights: Weights) -> Convolve:
        program, dense = _program(problem.dtype).load(), weights.dense()
        filters, channels, _, _ = problem.weight

        def convolve(x: GpuArray, y: GpuArray, epilogue: Epilogue) -> None:
            convolution = Convolution(
                x.address, dense.address, y.address, y.size, x.steps[0], x.steps[1],
                filters, filters // problem.groups, channels,
                _axis(problem, x, 0), _axis(problem, x, 1), is_planar(problem),
            )  # fmt: skip
            program.cover(y.size, convolution, epilogue)

        return convolve


KERNELS = (Direct(),)
