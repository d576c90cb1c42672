"""The CPU back end: the catalog that native/ builds, and other libraries' kernels."""

from ... import _native
from ..vendor import numpy_blas, onednn, torch_attention, torch_transposed
from .backend import CpuBackend
from .native_kernel import NativeKernel

BACKEND = CpuBackend(
    *map(NativeKernel, _native.cpu_kernels()),
    *numpy_blas.KERNELS,
    *onednn.KERNELS,
    *torch_attention.KERNELS,
    *torch_transposed.KERNELS,
)
