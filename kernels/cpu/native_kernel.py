"""The bases of the kernels that are written in C++."""

import math
from abc import abstractmethod
from collections.abc import Hashable
from typing import ClassVar, NamedTuple

from ..devices import Device
from ..dtypes import STORAGE, accumulator, sum_error
from ..kernel import ACTIVATIONS, Constants, Kernel, P
from ..operations import Conv2d, Matmul
from . import _native
from .machine import Machine, ceil_div

# As in native/core/conv.cpp and matmul.cpp.
_STAGED_IMAGE_BYTES = 4 << 20
_STAGED_PRODUCT_BYTES = 1 << 20

DTYPE_CODES = {name: code for code, name in enumerate(STORAGE)}
ACTIVATION_CODES = {name: code for code, name in enumerate((None, *ACTIVATIONS))}


class Recipe(NamedTuple):
    isa: str
    algorithm: str
    tuning: tuple[int, ...]
    dtype: int
    activation: int
    threads: int
    weights: _native.Weights


def sliced_error(dtype: str, depth: int, slice_depth: int, amplification: float = 1.0) -> float:
    """The error of a sum whose slices each start from zero."""
    return sum_error(dtype, min(depth, slice_depth) + 2 * depth / slice_depth, amplification)


class NativeKernel(Kernel[P]):
    backend = "cpu"
    algorithm: ClassVar[str]
    """The name of its source file in native/conv or native/matmul."""
    tuning: tuple[int, ...] = ()
    """The parameters that the source file documents."""
    form_tuning: ClassVar[int] = 0
    """How many of them, from the first, change the form of the prepared weights."""

    @property
    def packing(self) -> Hashable:
        return self.algorithm, self.tuning[: self.form_tuning]

    def error(self, problem: P) -> float:
        return sliced_error(problem.dtype, problem.depth, 512)

    def _recipe(self, problem: P, device: Device, constants: Constants) -> Recipe:
        codes = DTYPE_CODES[problem.dtype], ACTIVATION_CODES[constants.activation]
        weights = _native.Weights()
        if constants.shared is not None:
            key = (self.packing, device.isa, getattr(problem, "trans_b", False))
            weights = constants.shared.setdefault(key, weights)
        return Recipe(device.isa, self.algorithm, self.tuning, *codes, device.threads, weights)


class NativeConv(NativeKernel[Conv2d]):
    """Adds the cost of staging to what a subclass says of its algorithm."""

    op = "conv2d"
    layout: ClassVar[str | None] = "nhwc"
    """What the algorithm computes in; None for either."""

    def pools(self, problem: Conv2d) -> bool:
        """Whether the algorithm can pool by itself."""
        return False

    @abstractmethod
    def scratch(self, problem: Conv2d, machine: Machine) -> int:
        """The most bytes that one thread uses."""

    @abstractmethod
    def cycles(self, problem: Conv2d, machine: Machine) -> float:
        """An estimate of all threads' cycles together."""

    def tasks(self, problem: Conv2d, machine: Machine) -> int | None:
        """How many pieces the work divides into, where that limits the threads."""
        return None

    def packed_weights(self, problem: Conv2d, machine: Machine) -> int:
        k = problem.weight[0]
        return problem.depth * problem.groups * machine.padded(k // problem.groups)

    def _converts(self, problem: Conv2d) -> bool:
        return self.layout not in (None, problem.layout) or problem.dtype != accumulator(
            problem.dtype
        )

    def workspace(self, problem: Conv2d, device: Device) -> int:
        machine = Machine(device, problem.dtype)
        staged = 0
        if self._converts(problem):
            staged += math.prod(problem.input[1:]) + 2 * math.prod(problem.output[1:])
        if problem.max_pool:
            staged += math.prod(problem.unpooled[1:])
        most = max(staged, min(problem.input[0] * staged, _STAGED_IMAGE_BYTES // machine.itemsize))
        padding = 4 * machine.block_bytes(0) if staged else 0
        return most * machine.itemsize + padding + machine.threads * self.scratch(problem, machine)

    def estimate_ms(self, problem: Conv2d, device: Device) -> float:
        machine = Machine(device, problem.dtype)
        moved = 0
        if self._converts(problem):
            moved += math.prod(problem.input) + math.prod(problem.output)
        if problem.max_pool and not self.pools(problem):
            moved += math.prod(problem.unpooled)
        memory = machine.stream_cycles(problem.nbytes, problem.nbytes / machine.threads)
        cycles = math.hypot(self.cycles(problem, machine), memory) + 0.6 * moved
        return machine.to_ms(cycles, self.tasks(problem, machine))

    def estimate_prepare_ms(self, problem: Conv2d, device: Device) -> float:
        machine = Machine(device, problem.dtype)
        return machine.to_ms(1.5 * self.packed_weights(problem, machine))

    def prepare(self, problem: Conv2d, device: Device, constants: Constants) -> _native.Conv:
        (top, _), (left, _) = problem.padding
        k, _, r, s = problem.weight
        sizes = (*problem.input, k, r, s, *problem.unpooled[2:], *problem.stride, top, left)
        return _native.plan_conv(
            self._recipe(problem, device, constants),
            (*sizes, *problem.dilation, problem.groups),
            problem.layout == "nhwc",
            problem.max_pool,
            constants.weight,
            constants.bias,
        )


class NativeMatmul(NativeKernel[Matmul]):
    """Adds the cost of staging the half types to what a subclass says of its algorithm."""

    op = "matmul"

    @abstractmethod
    def scratch(self, problem: Matmul, machine: Machine) -> int:
        """The most bytes that all threads use together."""

    @abstractmethod
    def cycles(self, problem: Matmul, machine: Machine) -> float:
        """An estimate of all threads' cycles together."""

    def tasks(self, problem: Matmul, machine: Machine) -> int | None:
        """How many pieces the work divides into, where that limits the threads."""
        return None

    def workspace(self, problem: Matmul, device: Device) -> int:
        machine = Machine(device, problem.dtype)
        scratch = self.scratch(problem, machine)
        if problem.dtype == accumulator(problem.dtype):
            return scratch
        whole = 2 * problem.nbytes
        one = ceil_div(whole, max(problem.batch, 1))
        staged = whole if problem.constant_b else max(one, min(whole, _STAGED_PRODUCT_BYTES))
        return scratch + staged + 3 * machine.block_bytes(0)

    def estimate_ms(self, problem: Matmul, device: Device) -> float:
        machine = Machine(device, problem.dtype)
        memory = machine.stream_cycles(problem.nbytes, problem.nbytes / machine.threads)
        cycles = math.hypot(self.cycles(problem, machine), memory)
        if problem.dtype != accumulator(problem.dtype):
            cycles += 0.3 * problem.nbytes
        return machine.to_ms(cycles, self.tasks(problem, machine))

    def prepare(self, problem: Matmul, device: Device, constants: Constants) -> _native.Matmul:
        return _native.plan_matmul(
            self._recipe(problem, device, constants),
            (problem.batch, problem.m, problem.n, problem.k),
            problem.trans_a,
            problem.trans_b,
            constants.weight,
            constants.bias,
        )
