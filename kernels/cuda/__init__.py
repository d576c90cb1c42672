"""The CUDA back end. Only running a kernel imports CuPy."""

from .backend import CudaBackend

BACKEND = CudaBackend()
