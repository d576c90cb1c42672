"""Strategies for batches of products. gemm.py and strassen.py put all threads on one matrix."""

from ..devices import Device
from ..dtypes import sum_error
from ..operations import Matmul
from .gemm import Packed, blocked_cycles, blocked_scratch
from .machine import Machine, ceil_div
from .native_kernel import NativeMatmul


def _largest_matrix(problem: Matmul) -> int:
    return max(problem.m * problem.k, problem.k * problem.n, problem.m * problem.n)


def _turning_cycles(rows: int, columns: int, machine: Machine) -> float:
    """To transpose a matrix, a square of vectors at a time."""
    lanes = machine.lanes
    return ceil_div(rows, lanes) * ceil_div(columns, lanes) * (4 * lanes + 20)


def _uprighting_cycles(problem: Matmul, machine: Machine) -> float:
    of_a = problem.trans_a * _turning_cycles(problem.m, problem.k, machine)
    return of_a + problem.trans_b * _turning_cycles(problem.k, problem.n, machine)


class _ByMatrix(NativeMatmul):
    family = "batched"

    def __init__(self) -> None:
        super().__init__(self.algorithm)

    def tasks(self, problem: Matmul, machine: Machine) -> int | None:
        return problem.batch


class Shuffled(_ByMatrix):
    """As many whole matrices in a vector as it holds."""

    algorithm = "shuffled"

    def declines(self, problem: Matmul, device: Device) -> str | None:
        lanes = Machine(device, problem.dtype).lanes
        if _largest_matrix(problem) > lanes or problem.k > 4:
            return f"it needs matrices of at most {lanes} elements, and k of at most 4"
        return None

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        return machine.threads * machine.block_bytes(2 * machine.lanes)

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        together = machine.lanes // max(1, _largest_matrix(problem))
        return problem.batch / together * (2 + 1.5 * problem.k)


class Lanes(_ByMatrix):
    """A matrix to a lane."""

    algorithm = "lanes"

    def declines(self, problem: Matmul, device: Device) -> str | None:
        return (
            "it needs matrices of at most 144 elements" if _largest_matrix(problem) > 144 else None
        )

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        return machine.threads * machine.block_bytes(3 * _largest_matrix(problem) * machine.lanes)

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        m, n, k = problem.m, problem.n, problem.k
        turning = sum(_turning_cycles(size, 1, machine) for size in (m * k, k * n, m * n))
        return ceil_div(problem.batch, machine.lanes) * (turning + 0.8 * m * (n + 1) * k)


class Folded(_ByMatrix):
    """Several rows of the result in a vector."""

    algorithm = "folded"

    def declines(self, problem: Matmul, device: Device) -> str | None:
        most = Machine(device, problem.dtype).lanes // 2
        if max(problem.n, problem.k) > most or problem.m > 256:
            return f"it needs n and k of at most {most}, and m of at most 256"
        return None

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        return machine.threads * machine.block_bytes((problem.m + problem.n) * problem.k)

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        m, n, k = problem.m, problem.n, problem.k
        vectors = ceil_div(m, machine.lanes // max(n, k, 1))
        return problem.batch * ((vectors + 1) * (k + 2) + _uprighting_cycles(problem, machine))


class Resident(_ByMatrix):
    """B in registers."""

    algorithm = "resident"

    def declines(self, problem: Matmul, device: Device) -> str | None:
        most = Machine(device, problem.dtype).registers * 3 // 4
        if problem.k > most or max(problem.m, problem.n) > 256:
            return f"it needs k of at most {most}, and m and n of at most 256"
        return None

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        turned = (problem.trans_a * problem.m + problem.trans_b * problem.n) * problem.k
        return machine.threads * machine.block_bytes(turned)

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        m, n, k = problem.m, problem.n, problem.k
        turning = _uprighting_cycles(problem, machine)
        return problem.batch * (
            ceil_div(n, machine.lanes) * (0.6 * (m + 1) * (k + 1) + 4) + turning
        )


class Unpacked(_ByMatrix):
    algorithm = "unpacked"

    def declines(self, problem: Matmul, device: Device) -> str | None:
        return "it needs k and n of at most 512" if max(problem.n, problem.k) > 512 else None

    def error(self, problem: Matmul) -> float:
        return sum_error(problem.dtype, problem.k)

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        turned = problem.trans_b * problem.k * machine.padded(problem.n)
        return machine.threads * machine.block_bytes(turned)

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        m, n, k = problem.m, problem.n, problem.k
        spills = 1 + 0.3 * min(1, (n * k / 2**17) ** 2)
        turning = problem.trans_b * 2 * _turning_cycles(k, n, machine)
        return problem.batch * (spills * machine.product_cycles(max(m, 4), n, k) + turning + 30)


class PackedByMatrix(Packed):
    """The packed GEMM, with a matrix to a thread."""

    family = "batched"
    tuning = (1,)

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        return blocked_cycles(problem, machine)

    def tasks(self, problem: Matmul, machine: Machine) -> int | None:
        return problem.batch


class SplitK(NativeMatmul):
    """A stretch of the depth to a thread."""

    family = "batched"
    algorithm = "split_k"

    def declines(self, problem: Matmul, device: Device) -> str | None:
        if problem.k < max(problem.m, problem.n) or problem.constant_b:
            return "it needs k to be the largest size, and b to be an operand"
        return None

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        m, n, k = problem.m, problem.n, problem.k
        return machine.threads * (blocked_scratch(m, n, k, machine) + machine.block_bytes(m * n))

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        adding = problem.m * problem.n * 4 / machine.lanes + 4000
        return blocked_cycles(problem, machine) + problem.batch * machine.threads * adding


KERNELS = [
    Shuffled(),
    Lanes(),
    Folded(),
    Resident(),
    Unpacked(),
    PackedByMatrix("packed"),
    SplitK("split_k"),
]
