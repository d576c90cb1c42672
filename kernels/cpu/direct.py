"""The kernel of last resort: it needs no workspace, and meets the tightest error budget."""

from ..devices import Device
from ..dtypes import UNIT_ROUNDOFF, sum_error
from ..operations import Conv2d
from .machine import Machine
from .native_kernel import NativeConv


class Direct(NativeConv):
    family = algorithm = "direct"

    def error(self, problem: Conv2d) -> float:
        return sum_error("float64", problem.depth) + 0.6 * UNIT_ROUNDOFF[problem.dtype]

    def workspace(self, problem: Conv2d, device: Device) -> int:
        return 0

    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        return 0

    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        return problem.flops * (1.5 + 2 / problem.weight[1] + 20 / problem.depth)


KERNELS = [Direct()]
