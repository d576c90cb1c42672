"""The CUDA back end. Only running a kernel imports CuPy."""

from . import (
    attention,
    batched,
    cublas,
    cudnn,
    cudnn_transposed,
    depthwise,
    direct,
    dot,
    gemm,
    im2col,
    im2win,
    implicit_gemm,
    split_precision,
    strassen,
    winograd,
)
from .backend import CudaBackend

BACKEND = CudaBackend(
    *gemm.KERNELS,
    *split_precision.KERNELS,
    *dot.KERNELS,
    *batched.KERNELS,
    *strassen.KERNELS,
    *cublas.KERNELS,
    *winograd.KERNELS,
    *im2win.KERNELS,
    *implicit_gemm.KERNELS,
    *im2col.KERNELS,
    *depthwise.KERNELS,
    *direct.KERNELS,
    *cudnn.KERNELS,
    *cudnn_transposed.KERNELS,
    *attention.KERNELS,
)
