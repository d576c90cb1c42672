"""The CPU back end. A kernel is registered by its line below."""

from ..vendor import numpy_blas, onednn
from . import batched, channelwise, direct, gemm, lowered, skinny, strassen, winograd
from .backend import CpuBackend

BACKEND = CpuBackend(
    *winograd.KERNELS,
    *lowered.KERNELS,
    *direct.KERNELS,
    *channelwise.KERNELS,
    *gemm.KERNELS,
    *batched.KERNELS,
    *skinny.KERNELS,
    *strassen.KERNELS,
    *numpy_blas.KERNELS,
    *onednn.KERNELS,
)
