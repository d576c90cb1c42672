"""The packed GEMM."""

from ..operations import Matmul
from .machine import MR, Machine, ceil_div
from .native_kernel import NativeMatmul

# As in native/core/blocked.h.
KC_BYTES, MC, NC = 2048, 24 * MR, 2048


def blocked_scratch(m: int, n: int, k: int, machine: Machine) -> int:
    """What one thread's blocked product uses."""
    kc = min(k, KC_BYTES // machine.itemsize)
    nc = min(machine.padded(n), NC if m > MC else machine.nr)
    return min(m, MC) * machine.block_bytes(kc) + machine.block_bytes(kc * nc)


def blocked_cycles(problem: Matmul, machine: Machine) -> float:
    m, n, k = problem.m, problem.n, problem.k
    products = machine.product_cycles(max(m, 2), n, k, ceil_div(k * machine.itemsize, KC_BYTES))
    packing = 0 if problem.constant_b else n * k * (5 if problem.trans_b else 2)
    packing += m * k * 5 * problem.trans_a
    return problem.batch * (products + packing / machine.lanes + 250)


class Packed(NativeMatmul):
    """All threads on each matrix."""

    family = "gemm"
    algorithm = "packed"
    tuning = (0,)

    def scratch(self, problem: Matmul, machine: Machine) -> int:
        m, n, k = problem.m, problem.n, problem.k
        turned = problem.trans_a * min(m, MC) * machine.block_bytes(k)
        if problem.constant_b:
            return machine.threads * turned
        own = blocked_scratch(m, n, k, machine)
        if problem.batch == 1:
            return machine.threads * own
        return machine.threads * max(own, turned) + machine.block_bytes(k * machine.padded(n))

    def cycles(self, problem: Matmul, machine: Machine) -> float:
        return blocked_cycles(problem, machine) + problem.batch * machine.threads * 200


KERNELS = [Packed("packed")]
