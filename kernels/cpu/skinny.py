"""Products with a few rows or columns, which read their large operand once and do not pack it."""

from ..devices import Device
from ..dtypes import sum_error
from ..operations import Matmul
from .machine import Machine, ceil_div
from .native_kernel import NativeMatmul

_MOST = 32


class Rows(NativeMatmul):
    family = "skinny"
    algorithm = "skinny_rows"

    def declines(self, problem: Matmul, device: Device) -> str | None:
        if problem.m > _MOST or problem.trans_b:
            return f"it needs m of at most {_MOST}, and a row-major b"
        return None

    def error(self, problem: Matmul) -> float:
        return sum_error(problem.dtype, min(problem.k, 512) + problem.k / 4)

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        return 0

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        m, n, k = problem.m, problem.n, problem.k
        return problem.batch * (machine.product_cycles(max(m, 2), n, k, ceil_div(k, 16)) + 150)

    def tasks(self, problem: Matmul, machine: Machine) -> int | None:
        return problem.batch * ceil_div(problem.n, machine.nr)


class Dots(NativeMatmul):
    family = "skinny"
    algorithm = "skinny_dots"

    def declines(self, problem: Matmul, device: Device) -> str | None:
        if min(problem.m, problem.n) > _MOST:
            return f"it needs m or n of at most {_MOST}"
        if not problem.trans_b if problem.m <= problem.n else problem.trans_a:
            return "it needs the larger operand to be contiguous along k"
        return None

    def error(self, problem: Matmul) -> float:
        return sum_error(problem.dtype, problem.k / 2)

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        return machine.threads * min(problem.m, problem.n) * machine.block_bytes(problem.k)

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        few, many = sorted((problem.m, problem.n))
        each = 0.65 * ceil_div(problem.k, machine.lanes) + 4
        return problem.batch * (max(few, 1.5) * max(many, 4) * each + 100)

    def tasks(self, problem: Matmul, machine: Machine) -> int | None:
        return problem.batch * ceil_div(max(problem.m, problem.n), 8)


KERNELS = [Rows("rows"), Dots("dots")]
