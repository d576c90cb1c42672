"""Depthwise convolutions, and those of other narrow groups."""

import math

from ..devices import Device
from ..dtypes import sum_error
from ..operations import Conv2d
from .machine import Machine, ceil_div, round_up
from .native_kernel import NativeConv


class _Channelwise(NativeConv):
    def error(self, problem: Conv2d) -> float:
        return sum_error(problem.dtype, problem.depth)

    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        return 0

    def packed_weights(self, problem: Conv2d, machine: Machine) -> int:
        return math.prod(problem.weight)

    def tasks(self, problem: Conv2d, machine: Machine) -> int | None:
        return problem.input[0] * problem.unpooled[2]

    def _vectors(self, problem: Conv2d, machine: Machine) -> int:
        n, k, height, width = problem.unpooled
        return n * height * max(width, 6) * ceil_div(k, machine.lanes)


class Depthwise(_Channelwise):
    family = algorithm = "depthwise"

    def declines(self, problem: Conv2d, device: Device) -> str | None:
        if problem.weight[:2] != (problem.groups, 1):
            return "it needs one input and one output channel in each group"
        stride, dilation = problem.stride[1], problem.dilation[1]
        if problem.weight[3] not in (3, 5, 7) or stride > (2 if dilation == 1 else 1):
            return "it needs a filter 3, 5 or 7 wide, and stride 1, or 2 with no dilation"
        return "it computes in float32" if problem.dtype == "float64" else None

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        return self._vectors(problem, machine) * (0.6 * problem.depth + 2)


class NarrowGroups(_Channelwise):
    family = "grouped"
    algorithm = "narrow_groups"

    def declines(self, problem: Conv2d, device: Device) -> str | None:
        k, width = problem.weight[:2]
        most = min(8, Machine(device, problem.dtype).lanes)
        if k != problem.input[1] or width > most or width & (width - 1):
            return f"it needs groups with as many outputs as inputs: a power of two up to {most}"
        return None

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        width = problem.weight[1]
        return self._vectors(problem, machine) * (problem.depth * (0.55 + 0.4 / width) + width + 2)


class WideGroups(_Channelwise):
    family = "grouped"
    algorithm = "wide_groups"

    def declines(self, problem: Conv2d, device: Device) -> str | None:
        if problem.dtype == "float64":
            return "it computes in float32"
        k, width = problem.weight[:2]
        lanes = Machine(device, problem.dtype).lanes
        if k != problem.input[1] or width != lanes:
            return f"it needs groups of {lanes} inputs and {lanes} outputs"
        if problem.weight[3] != 3 or problem.stride[1] > (2 if problem.dilation[1] == 1 else 1):
            return "it needs a filter 3 wide, and stride 1, or 2 with no dilation"
        return None

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        n, k, height, width = problem.unpooled
        phases = problem.dilation[1]
        outputs = phases * min(round_up(ceil_div(width, phases), run) for run in (7, 8))
        return n * height * outputs * k / machine.lanes * (0.55 * problem.depth + 4)


KERNELS = [Depthwise("runs"), NarrowGroups("narrow"), WideGroups("wide")]
