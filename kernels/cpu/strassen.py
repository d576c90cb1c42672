"""Large products by all threads together: classical, Strassen's, and Winograd's form of his."""

from typing import ClassVar

from ..devices import Device
from ..operations import Matmul
from .gemm import KC_BYTES, MC
from .machine import MR, Machine, ceil_div, round_up
from .native_kernel import NativeMatmul, sliced_error

_NC = 4096  # As in native/core/team.cpp.


class _Team(NativeMatmul):
    amplification: ClassVar[float] = 1.0
    """How much each level magnifies the rounding errors."""
    terms: ClassVar[float] = 1.0
    """How many times each level multiplies the memory traffic of a product."""

    def __init__(self, levels: int, *variant: str) -> None:
        super().__init__(*variant)
        self.levels, self.tuning = levels, (levels,)

    def declines(self, problem: Matmul, device: Device) -> str | None:
        least = 2**self.levels
        if self.levels and min(problem.m, problem.n, problem.k) < least:
            return f"it needs m, n and k of at least {least}"
        return None

    def error(self, problem: Matmul) -> float:
        return sliced_error(problem.dtype, problem.k, 512, self.amplification**self.levels)

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        kc = min(problem.k, KC_BYTES // machine.itemsize)
        blocks = machine.threads * round_up(min(problem.m, MC), MR) * machine.block_bytes(kc)
        return blocks + machine.block_bytes(kc * round_up(min(problem.n, _NC), machine.nr))

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        m, n, k = (size >> self.levels for size in (problem.m, problem.n, problem.k))
        slices = ceil_div(k * machine.itemsize, KC_BYTES)
        products = machine.product_cycles(round_up(m, MR), round_up(n, machine.nr), k, slices)
        moved = (m * k + 2 * k * n + m * n) * machine.itemsize * self.terms**self.levels
        one = products + machine.stream_cycles(moved, problem.nbytes)
        # Small products are ruled out by far more than their time: they are not worth profiling.
        meetings = slices * machine.threads * 2e4 * 4**self.levels
        return float(problem.batch * 7**self.levels * (one + meetings))


class Shared(_Team):
    """The classical product, over a block of B that the threads pack together and share."""

    family = "gemm"
    algorithm = "strassen"


class Fused(_Team):
    family = algorithm = "strassen"
    exact = False
    amplification = 2.2
    terms = 12 / 7


class WinogradForm(_Team):
    family = "strassen"
    algorithm = "strassen_winograd"
    exact = False
    amplification = 3.6
    terms = 2.5

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        total = super().scratch(problem, machine)
        for level in range(1, self.levels + 1):
            m, n, k = (size >> level for size in (problem.m, problem.n, problem.k))
            total += machine.block_bytes(m * max(k, n)) + machine.block_bytes(k * n)
        return total


KERNELS = [
    Shared(0, "shared"),
    *(Fused(levels, "fused", f"l{levels}") for levels in (1, 2)),
    *(WinogradForm(levels, "winograd", f"l{levels}") for levels in (1, 2)),
]
