"""What all CUDA kernels share: limits, snapshots, and the order of work between streams."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable

from ..devices import Device
from ..dtypes import ITEMSIZE
from ..errors import OperandError
from ..kernel import Array, Constants, Kernel, P, Runner
from ..operations import Matmul
from . import costs, driver
from .arrays import GpuArray
from .elementwise import Epilogue, dense_copy, epilogue_of
from .replay import remembering

# Called as multiply(a, b, c, epilogue), with operands as a Runner gets them.
Multiply = Callable[[GpuArray, GpuArray, GpuArray, Epilogue], None]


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
        return _after_snapshot(run)


def _after_snapshot(run: Runner) -> Runner:
    """The snapshot is only queued, so a call on another stream has to wait for it."""
    gpu, made_on = driver.ordinal(), driver.stream()
    if driver.capturing(made_on):
        made = None
    else:
        with driver.attempt("record an event"):
            made = driver.cupy().cuda.Event(disable_timing=True)
            made.record(made_on)

    def ordered(first: Array, second: Array, result: Array) -> Array:
        if first.gpu != gpu:
            rule = f"the operands are on GPU {first.gpu}, and the plan's weights on GPU {gpu}"
            raise OperandError(f"cannot run the plan: {rule}")
        stream = driver.stream()
        # A graph cannot depend on work from before its capture.
        if made is not None and stream.ptr != made_on.ptr and not driver.capturing(stream):
            with driver.attempt("wait for the plan's weights"):
                stream.wait_event(made)
        return run(first, second, result)

    return ordered


class MatmulKernel(CudaKernel[Matmul]):
    op = "matmul"

    @abstractmethod
    def multiplier(self, problem: Matmul, device: Device) -> Multiply: ...

    def estimate_prepare_ms(self, problem: Matmul, device: Device) -> float:
        weights = problem.k * problem.n * ITEMSIZE[problem.dtype]
        return costs.pass_ms(device, 2 * weights) if problem.constant_b else 0.0

    def build(self, problem: Matmul, device: Device, constants: Constants) -> Runner:
        multiply, held = self.multiplier(problem, device), constants.weight
        if held is not None:
            axis = 2 if problem.trans_b else 1
            held = dense_copy(held.swapaxes(1, axis)).swapaxes(1, axis)
            held = held.broadcast((problem.batch, problem.k, problem.n))
        constants = dataclasses.replace(constants, weight=None)

        def run(a: GpuArray, b: GpuArray | None, c: GpuArray) -> GpuArray:
            multiply(a, held if b is None else b, c, epilogue_of(constants))
            return c

        return run
