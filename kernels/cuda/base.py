"""What all CUDA kernels share: limits, and the steps of preparing one."""

import contextlib
import dataclasses
from abc import abstractmethod
from collections.abc import Callable

from ..devices import Device
from ..dtypes import ITEMSIZE
from ..errors import ProblemError
from ..kernel import Constants, Kernel, P, Runner
from ..operations import Matmul
from . import costs, driver
from .arrays import GpuArray
from .elementwise import Epilogue, dense_copy, epilogue_of
from .replay import remembering
from .snapshots import Weights, on_any_stream

# Called as multiply(a, b, c, epilogue), with operands as a Runner gets them.
Multiply = Callable[[GpuArray, GpuArray, GpuArray, Epilogue], None]

# A first trial is on the problem itself up to these sizes, and else on the least that is taken.
_CHEAP_BYTES, _CHEAP_FLOPS = 16 << 20, 2e9
_TRIAL_SIDES = (32, 256, 2048)


def shortened(size: int, side: int) -> int:
    """About `side`, if `size` is far more, and as aligned as `size` is."""
    return size if size <= 2 * side else side + size % 8


def exceeds(device: Device, shared_bytes: int = 0, blocks: int = 0) -> str | None:
    """Why `device` cannot make such a launch."""
    if shared_bytes > (most := device.limits["shared_bytes"]):
        return f"it needs {shared_bytes} bytes of shared memory, and {device.name} has {most}"
    if blocks > (most := device.limits["blocks"]):
        return f"it needs {blocks} blocks, and {device.name} launches at most {most}"
    return None


class CudaKernel(Kernel[P]):
    backend = "cuda"
    dtypes = ("float32", "float64", "float16", "bfloat16")
    replays = True
    """Whether `remembering` suits it. It does not if it calls a library, or works in passes."""

    def missing(self) -> str | None:
        return None if driver.installed("cupy") else driver.NO_CUPY

    def shrunk(self, problem: P, side: int) -> P:
        """The problem with its long axes cut to about `side`. May raise ProblemError."""
        return problem

    def first_trial(self, problem: P, device: Device) -> P | None:
        if self.family == "vendor":
            return None
        if problem.nbytes > _CHEAP_BYTES or problem.flops > _CHEAP_FLOPS:
            for side in _TRIAL_SIDES:
                with contextlib.suppress(ProblemError):
                    if not self.declines(smaller := self.shrunk(problem, side), device):
                        return smaller
        return problem

    @abstractmethod
    def build(self, problem: P, device: Device, constants: Constants) -> Runner:
        """As `prepare`, but the bias is already a copy. The runner keeps it alive."""

    def prepare(self, problem: P, device: Device, constants: Constants) -> Runner:
        if constants.bias is not None:
            constants = dataclasses.replace(constants, bias=dense_copy(constants.bias))
        run = self.build(problem, device, constants)
        if self.replays:
            run = remembering(run, self.workspace(problem, device))
        if constants.weight is None and constants.bias is None:
            return run
        return on_any_stream(run)


class MatmulKernel(CudaKernel[Matmul]):
    op = "matmul"

    @abstractmethod
    def multiplier(self, problem: Matmul, device: Device) -> Multiply: ...

    def shrunk(self, problem: Matmul, side: int) -> Matmul:
        m, n, k = (shortened(size, side) for size in (problem.m, problem.n, problem.k))
        batch = min(problem.batch, max(2, 2**18 // side**2))
        return dataclasses.replace(problem, m=m, n=n, k=k, batch=batch)

    def estimate_prepare_ms(self, problem: Matmul, device: Device) -> float:
        weights = problem.k * problem.n * ITEMSIZE[problem.dtype]
        return costs.pass_ms(device, 2 * weights) if problem.constant_b else 0.0

    def build(self, problem: Matmul, device: Device, constants: Constants) -> Runner:
        multiply, held = self.multiplier(problem, device), constants.weight
        if held is not None:
            axis = 2 if problem.trans_b else 1
            stored = Weights(held.swapaxes(1, axis), constants.shared)
            held = stored.formed(("matrices", axis), dense_copy).swapaxes(1, axis)
            held = held.broadcast((problem.batch, problem.k, problem.n))
        constants = dataclasses.replace(constants, weight=None, shared=None)

        def run(a: GpuArray, b: GpuArray | None, c: GpuArray) -> GpuArray:
            multiply(a, held if b is None else b, c, epilogue_of(constants))
            return c

        return run
