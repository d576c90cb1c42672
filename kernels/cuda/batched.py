"""Batches of small products: a thread, part of a warp, a warp or a block to a matrix."""

from typing import NamedTuple

from ..devices import Device
from ..dtypes import ITEMSIZE, accumulator
from ..operations import Matmul
from . import costs
from .arrays import GpuArray
from .base import MatmulKernel, Multiply, exceeds
from .costs import ceil_div
from .driver import CHUNK_BYTES
from .elementwise import Epilogue
from .programs import CTYPE, Int, Long, Pointer, Program, Word, instance

# Small enough for several blocks on a multiprocessor, so that one loads while another multiplies.
_SHARED_BYTES = 20 << 10
_MAX_THREADS = 256


class Stack(NamedTuple):
    data: Pointer
    batch_stride: Long
    line_stride: Long
    dense: Int


class Batch(NamedTuple):
    a: Stack
    b: Stack
    c: Stack
    products: Word


def _stack(matrices: GpuArray, transposed: bool) -> Stack:
    stored = matrices.swapaxes(1, 2) if transposed else matrices
    dense = stored.is_dense() and stored.address % CHUNK_BYTES == 0
    return Stack(stored.address, stored.steps[0], stored.steps[1], dense)


def _team_bytes(p: Matmul) -> int:
    """The shared memory of one product, as batched.cu pads it."""

    def spacing(rows: int, columns: int, transposed: bool = False) -> int:
        return (columns * (rows | 1) if transposed else rows * (columns | 1)) | 1

    operands = spacing(p.m, p.k, p.trans_a) + spacing(p.k, p.n, p.trans_b)
    return max(operands, spacing(p.m, p.n)) * ITEMSIZE[accumulator(p.dtype)]


class SmallProducts(MatmulKernel):
    """Compiled for each m, n and k. A team of `down` x `across` threads takes one matrix."""

    family = "batched"

    def __init__(self, team: str, down: int, across: int, sizes: range) -> None:
        super().__init__(team)
        self._down, self._across, self._sizes = down, across, sizes

    def _teams(self, problem: Matmul) -> int:
        team = self._down * self._across
        teams = _MAX_THREADS // team
        while teams * team > 32 and teams > 1 and teams * _team_bytes(problem) > _SHARED_BYTES:
            teams //= 2
        return teams

    def declines(self, problem: Matmul, device: Device) -> str | None:
        sizes = self._sizes
        if max(problem.m, problem.n, problem.k) not in sizes:
            return f"the largest of m, n and k must be from {sizes[0]} to {sizes[-1]}"
        if problem.batch < 2:
            return "it is compiled for each size, which only a batch repays"
        teams = self._teams(problem)
        return exceeds(device, teams * _team_bytes(problem), ceil_div(problem.batch, teams))

    def workspace(self, problem: Matmul, device: Device) -> int:
        return 0

    def estimate_ms(self, problem: Matmul, device: Device) -> float:
        rows, columns = ceil_div(problem.m, self._down), ceil_div(problem.n, self._across)
        teams = self._teams(problem)
        threads = costs.whole_waves(device, ceil_div(problem.batch, teams)) * teams
        threads *= self._down * self._across
        # A read of shared memory takes as long as four multiply-adds.
        flops = 2 * threads * problem.k * max(rows * columns, 4 * (rows + columns))
        return costs.roofline_ms(device, flops, accumulator(problem.dtype), 0.7, problem.nbytes)

    def multiplier(self, problem: Matmul, device: Device) -> Multiply:
        teams = self._teams(problem)
        sizes = (problem.m, problem.n, problem.k, problem.trans_a, problem.trans_b)
        program = Program(
            "batched.cu",
            instance(
                "SmallProducts", CTYPE[problem.dtype], *sizes, self._down, self._across, teams
            ),
            (Batch, Epilogue),
            teams * self._down * self._across,
            teams * _team_bytes(problem),
        ).load()

        def multiply(a: GpuArray, b: GpuArray, c: GpuArray, epilogue: Epilogue) -> None:
            stacks = _stack(a, problem.trans_a), _stack(b, problem.trans_b), _stack(c, False)
            program.launch(ceil_div(problem.batch, teams), Batch(*stacks, problem.batch), epilogue)

        return multiply


KERNELS = (
    SmallProducts("thread", 1, 1, range(1, 9)),
    SmallProducts("subwarp", 2, 4, range(3, 17)),
    SmallProducts("warp", 4, 8, range(7, 33)),
    SmallProducts("block", 8, 16, range(16, 65)),
)
