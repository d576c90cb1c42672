"""PyTorch's attention as the candidate on a GPU."""

import math
from typing import Any

from ..devices import Device
from ..dtypes import ITEMSIZE
from ..kernel import Array, Constants, Runner
from ..operations import Attention
from ..strides import dense_strides
from ..vendor.attention_call import attend, attention_error
from . import costs, driver
from .arrays import GpuArray
from .base import CudaKernel
from .cudnn import on_current_stream
from .interop import as_tensor
from .maths import vendor_math
from .versions import missing_torch


def _tensor(array: GpuArray) -> Any:
    """torch reads the strides of axes of size 1 too, so they get those of a dense array."""
    dense = dense_strides(array.shape, array.itemsize)
    pairs = zip(array.axes(), dense, strict=True)
    axes = [(size, stride if size > 1 else usual) for (size, stride), usual in pairs]
    return as_tensor(array.view(axes))


class TorchAttention(CudaKernel[Attention]):
    op = "attention"
    family = "vendor"
    replays = False

    def missing(self) -> str | None:
        return super().missing() or missing_torch()

    def error(self, problem: Attention) -> float:
        # As for the other CUDA kernels, this is for varied terms.
        return attention_error(problem, 2 * math.sqrt(problem.depth))

    def workspace(self, problem: Attention, device: Device) -> int:
        """Where none of its fused kernels applies, it stores the scores, widened, several times."""
        return (
            3 * math.prod(problem.scores) * max(4, ITEMSIZE[problem.dtype])
        ) + 4 * problem.nbytes

    def estimate_ms(self, problem: Attention, device: Device) -> float:
        unit = vendor_math(problem.dtype, False).unit(problem.dtype)
        return costs.vendor_ms(device, problem.flops, unit, problem.nbytes)

    def build(self, problem: Attention, device: Device, constants: Constants) -> Runner:
        functional = driver.torch().nn.functional

        def run(*arrays: Array) -> Array:
            library = "PyTorch's attention"
            with driver.attempt(f"run {library}"), on_current_stream(arrays[0].gpu, library):
                *tensors, result = (None if a is None else _tensor(a) for a in arrays)
                result.copy_(attend(problem, functional, *tensors))  # type: ignore[union-attr]
            return arrays[-1]

        return run


KERNELS = (TorchAttention("torch_attention"),)
