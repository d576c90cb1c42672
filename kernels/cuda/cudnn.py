"""cuDNN as a candidate, through torch.

torch's operator takes TF32, benchmark mode and determinism as arguments, so no global flag is ever
set. TF32 follows the kernel's name. The other two follow the host's `torch.backends.cudnn`.
"""

import contextlib
import dataclasses
import math
from typing import Any

from ..devices import Device
from ..errors import DeviceError
from ..kernel import Constants, Runner
from ..operations import Conv3d
from ..operations.convolution import Convolution, is_channels_last
from ..strides import dense_strides
from . import costs, cudnn_algorithms, driver
from .arrays import GpuArray
from .base import CudaKernel
from .convolution import MAX_ELEMENTS, ConvKernel, Convolve
from .elementwise import Epilogue, epilogue_of, finish
from .interop import as_tensor
from .maths import TF32_ROUNDOFF, vendor_math
from .snapshots import Weights
from .versions import missing_torch


def _tensor(array: GpuArray, layout: str) -> Any:
    """torch tells the layout from the strides, also from those on axes of size 1."""
    strides = dense_strides(array.shape, array.itemsize, layout)
    return as_tensor(array.view(list(zip(array.shape, strides, strict=True))))


def _winograd_size(problem: Convolution) -> int:
    geometry = problem.weight[2:], problem.stride, problem.dilation
    return cudnn_algorithms.winograd_size(problem.dtype, *geometry)


def on_current_stream(gpu: int, library: str = "cuDNN") -> Any:
    """Gives torch the caller's stream, if that is CuPy's."""
    if driver.on_torch():
        return contextlib.nullcontext()
    cuda, stream = driver.torch().cuda, driver.stream()
    if driver.capturing(stream):
        rule = "its workspace comes from torch. Pass torch tensors, or set max_workspace"
        raise DeviceError(f"cannot capture {library} in a CuPy graph: {rule}")
    return cuda.stream(cuda.get_stream_from_external(stream.ptr, gpu))


class _Cudnn(CudaKernel[Any]):
    """What its 2-D and 3-D convolutions share."""

    family = "vendor"
    replays = False
    exact = False

    def __init__(self, *variant: str, tf32: bool) -> None:
        super().__init__("cudnn", *variant, *["tf32"] * tf32)
        self._tf32 = tf32
        # cuDNN may use TF32 in one mode and not in another, so no measurement lowers this.
        self.least_error = TF32_ROUNDOFF if tf32 else 0.0

    def missing(self) -> str | None:
        return super().missing() or missing_torch()

    def refuses(self, problem: Convolution, device: Device) -> str | None:
        if any(before != after for before, after in problem.padding):
            return "it pads opposite sides equally"
        if problem.dtype == "float64" and is_channels_last(problem):
            return f"torch does not give it float64 in {problem.layout.upper()}"
        return vendor_math(problem.dtype, self._tf32).declines(problem.dtype, device)

    def scratch(self, problem: Convolution, device: Device) -> int:
        """torch takes no limit, so any max_workspace below the GPU's memory rules cuDNN out."""
        return device.limits["memory_bytes"]

    def arithmetic(self, problem: Convolution) -> str:
        return vendor_math(problem.dtype, self._tf32).arithmetic(problem.dtype)

    def error(self, problem: Convolution) -> float:
        winograd = _winograd_size(problem)
        return cudnn_algorithms.error(problem.dtype, problem.depth, self._tf32, winograd)

    def convolution_ms(self, problem: Convolution, device: Device) -> float:
        unit = vendor_math(problem.dtype, self._tf32).unit(problem.dtype)
        flops = cudnn_algorithms.flops(problem.flops, unit, _winograd_size(problem))
        return costs.vendor_ms(device, flops, unit, problem.nbytes)

    def convolver(self, problem: Convolution, device: Device, weights: Weights) -> Convolve:
        torch, layout = driver.torch(), problem.layout
        filters = _tensor(weights.dense(layout), layout)
        padding = [before for before, _ in problem.padding]
        geometry = (padding, problem.stride, problem.dilation, problem.groups)

        def convolve(x: GpuArray, y: GpuArray, epilogue: Epilogue) -> None:
            host = torch.backends.cudnn
            deterministic = host.deterministic or torch.are_deterministic_algorithms_enabled()
            modes = (host.benchmark, deterministic, self._tf32)
            with driver.attempt("run cuDNN"), on_current_stream(x.gpu):
                torch.ops.aten.cudnn_convolution.out(
                    _tensor(x, layout), filters, *geometry, *modes, out=_tensor(y, layout)
                )
            finish(y, y, epilogue, 1)

        return convolve


class Cudnn(_Cudnn, ConvKernel):
    pass


class Cudnn3d(_Cudnn):
    op = "conv3d"

    def declines(self, problem: Conv3d, device: Device) -> str | None:
        if max(map(math.prod, (problem.input, problem.weight, problem.output))) > MAX_ELEMENTS:
            return f"it indexes with 32 bits, and a tensor has over {MAX_ELEMENTS} elements"
        return self.refuses(problem, device)

    def workspace(self, problem: Conv3d, device: Device) -> int:
        return self.scratch(problem, device)

    def estimate_ms(self, problem: Conv3d, device: Device) -> float:
        return self.convolution_ms(problem, device)

    def build(self, problem: Conv3d, device: Device, constants: Constants) -> Runner:
        convolve = self.convolver(problem, device, Weights(constants.weight, constants.shared))
        constants = dataclasses.replace(constants, weight=None, shared=None)

        def run(x: GpuArray, residual: GpuArray | None, y: GpuArray) -> GpuArray:
            convolve(x, y, epilogue_of(constants, residual))
            return y

        return run


KERNELS = (
    *(Cudnn(tf32=tf32) for tf32 in (False, True)),
    *(Cudnn3d("3d", tf32=tf32) for tf32 in (False, True)),
)
