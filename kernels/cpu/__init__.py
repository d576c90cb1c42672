"""The CPU back end. A kernel is registered by its line below."""

from ..vendor import numpy_blas, onednn
from . import direct, gemm, lowered, winograd
from .backend import CpuBackend

BACKEND = CpuBackend(
    *winograd.KERNELS,
    *lowered.KERNELS,
    *direct.KERNELS,
    *gemm.KERNELS,
    *numpy_blas.KERNELS,
    *onednn.KERNELS,
)
