"""cuBLAS: the binding, and the library as a candidate.

The library is called directly, because CuPy's binding refuses to run while a graph is captured.
The handles are our own, so no setting of the host's is read or changed.
"""

import ctypes
import functools
import importlib
import threading
from typing import Any

import numpy as np

from ..devices import Device
from ..dtypes import ITEMSIZE, UNIT_ROUNDOFF, accumulator
from ..errors import DeviceError
from ..operations import Matmul
from . import costs, driver, gpus, versions
from .arrays import GpuArray, empty
from .base import MatmulKernel, Multiply
from .elementwise import Epilogue, finish
from .maths import HALVES, TF32_ROUNDOFF, vendor_math
from .tiling import Extent

# From library_types.h and cublas_api.h.
_DATA_TYPE = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_TYPE = {"float32": 68, "float64": 70, "tf32": 77}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_MATRICES = (_POINTER, _INT, _INT, ctypes.c_longlong)  # Data, type, line stride, batch stride.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (_POINTER,),
    "cublasSetMathMode": (_POINTER, _INT),
    "cublasSetStream_v2": (_POINTER, _POINTER),
    "cublasSetWorkspace_v2": (_POINTER, _POINTER, ctypes.c_size_t),
    "cublasGemmStridedBatchedEx": (
        *(_POINTER, _INT, _INT, _INT, _INT, _INT),  # Handle, two transposes, m, n, k.
        *(_POINTER, *_MATRICES, *_MATRICES, _POINTER, *_MATRICES),  # Alpha, A, B, beta, C.
        *(_INT, _INT, _INT),  # Batch, compute type, algorithm.
    ),
}

# A handle holds one stream and one workspace at a time.
_LOCK = threading.Lock()


def library_path() -> str:
    """Where CuPy would find cuBLAS, unless that may be too new for the driver."""
    if older := versions.load_for_older_driver("cublas", "cublasLt", "cublas"):
        return older
    with driver.attempt("load cuBLAS"):
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
    return str(found.abs_path)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(library_path())
    for name, arguments in PROTOTYPES.items():
        getattr(library, name).argtypes = arguments
    library.cublasGetStatusString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise DeviceError(
            f"cannot call {name}: {_library().cublasGetStatusString(status).decode()}"
        )


@functools.cache
def _handle(gpu: int) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    _call("cublasSetMathMode", handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle


def load() -> None:
    """Makes the current GPU's handle, which cannot be done while a graph is captured."""
    _handle(driver.ordinal())


def workspace_bytes(device: Device) -> int:
    """What NVIDIA recommends."""
    return (32 if gpus.capability(device) >= 90 else 4) << 20


def _matrices(stack: GpuArray, transposed: bool) -> tuple[int, int, int, int]:
    stored = stack.swapaxes(1, 2) if transposed else stack
    batch_stride, line_stride, _ = stored.steps
    if line_stride >= 2**31:
        raise DeviceError(
            f"cannot call cuBLAS on lines {line_stride} elements apart: 2**31 or more"
        )
    return stack.address, _DATA_TYPE[stack.dtype], line_stride or stored.shape[2], batch_stride


def gemm(
    a: GpuArray,
    b: GpuArray,
    c: GpuArray,
    trans: tuple[bool, bool] = (False, False),
    *,
    tf32: bool = False,
    accumulate: bool = False,
) -> None:
    """c = a b, or c += a b, for stacks of matrices. `c` is row-major, and may have gaps."""
    batch, m, n = c.shape
    sums = accumulator(a.dtype)
    alpha, beta = np.array(1, sums), np.array(accumulate, sums)
    workspace = empty((workspace_bytes(driver.describe(c.gpu)) // 4,), "float32")
    with _LOCK:
        handle = _handle(c.gpu)
        _call("cublasSetStream_v2", handle, driver.stream().ptr)  # This forgets the workspace.
        _call("cublasSetWorkspace_v2", handle, workspace.address, workspace.nbytes)
        # cuBLAS is column-major, so it is asked for the transpose of c, which is b' a'.
        _call(
            "cublasGemmStridedBatchedEx", handle, int(trans[1]), int(trans[0]), n, m, a.shape[2],
            alpha.ctypes.data, *_matrices(b, trans[1]), *_matrices(a, trans[0]),
            beta.ctypes.data, *_matrices(c, False),
            batch, _COMPUTE_TYPE["tf32" if tf32 else sums], _DEFAULT_ALGORITHM,
        )  # fmt: skip


def vendor_error(dtype: str, terms: int, tf32: bool, amplification: float = 1.0) -> float:
    """A library may truncate to TF32, and rounds half types once more before our epilogue."""
    added = TF32_ROUNDOFF if tf32 else 0.4 * UNIT_ROUNDOFF[dtype] if dtype in HALVES else 0.0
    return vendor_math(dtype, tf32).error(dtype, terms, amplification) + added


def gemm_ms(device: Device, extent: Extent, tf32: bool = False) -> float:
    """cuBLAS is taken to have tiles down to 32 x 32, and to split the depth when that helps."""
    batch, m, n, k, dtype = extent
    flops = 2 * batch * costs.round_up(m, 32) * costs.round_up(n, 32) * costs.round_up(k, 8)
    nbytes = ITEMSIZE[dtype] * batch * (m * k + k * n + m * n)
    unit = vendor_math(dtype, tf32).unit(dtype)
    return costs.vendor_ms(device, flops, unit, nbytes)


class Cublas(MatmulKernel):
    family = "vendor"
    replays = False

    def __init__(self, tf32: bool) -> None:
        super().__init__("cublas", *["tf32"] * tf32)
        self._tf32 = tf32

    def declines(self, problem: Matmul, device: Device) -> str | None:
        return vendor_math(problem.dtype, self._tf32).declines(problem.dtype, device)

    def workspace(self, problem: Matmul, device: Device) -> int:
        return workspace_bytes(device)

    def arithmetic(self, problem: Matmul) -> str:
        return vendor_math(problem.dtype, self._tf32).arithmetic(problem.dtype)

    def error(self, problem: Matmul) -> float:
        return vendor_error(problem.dtype, problem.k, self._tf32)

    def estimate_ms(self, problem: Matmul, device: Device) -> float:
        return gemm_ms(device, Extent.of(problem), self._tf32)

    def multiplier(self, problem: Matmul, device: Device) -> Multiply:
        load()

        def multiply(a: GpuArray, b: GpuArray, c: GpuArray, epilogue: Epilogue) -> None:
            gemm(a, b, c, (problem.trans_a, problem.trans_b), tf32=self._tf32)
            finish(c, c, epilogue, 2)

        return multiply


KERNELS = (Cublas(tf32=False), Cublas(tf32=True))
