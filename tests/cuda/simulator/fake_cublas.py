"""cuBLAS as its manual describes it: column-major, and strict about its arguments."""

import ctypes
import functools
from types import SimpleNamespace

import numpy as np

from kernelpick.kernels import dtypes
from kernelpick.kernels.cuda.cublas import PROTOTYPES

from .fake_cupy import World, queue

_INVALID_VALUE, _NOT_SUPPORTED = 7, 15
_TYPES = {0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}
# (A and B, C, compute type)
_SUPPORTED = {(0, 0, 68), (0, 0, 77), (1, 1, 70), (2, 2, 68), (2, 0, 68), (14, 14, 68), (14, 0, 68)}

_handles = []


def to_tf32(values):
    """By truncation, the worst that a library might do."""
    return (np.ascontiguousarray(values).view(np.uint32) & 0xFFFFE000).view(np.float32)


def _on_tensor_cores(left, right):
    """TF32 products, with the sum truncated after each block of four, as warp.h does."""
    left, right = (to_tf32(stack).astype(np.float64) for stack in (left, right))
    sums = np.zeros((*left.shape[:2], right.shape[2]))
    for k in range(0, left.shape[2], 4):
        sums += left[:, :, k : k + 4] @ right[:, k : k + 4]
        sums.view(np.int64)[...] &= -1 << 29
    return sums.astype(np.float32)


def _create(result):
    if World.graphs:
        return _NOT_SUPPORTED
    _handles.append({"stream": 0, "workspace": None})
    ctypes.c_void_p.from_address(result).value = len(_handles)
    return 0


def _set(handle, **settings):
    _handles[handle - 1].update(settings)
    return 0


def _stack(data, kind, ld, stride, batch, rows, columns):
    dtype = dtypes.STORAGE[_TYPES[kind]]
    span = ((batch - 1) * stride + (columns - 1) * ld + rows) * dtype.itemsize
    strides = [step * dtype.itemsize for step in (stride, 1, ld)]
    return np.ndarray((batch, rows, columns), dtype, World.machine.bytes_at(data, span), 0, strides)


def _gemm(handle, trans_a, trans_b, m, n, k, alpha, *rest):
    a, b, beta, c, (batch, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    shapes = ((k, m) if trans_a else (m, k), (n, k) if trans_b else (k, n), (m, n))
    if any(stack[2] < max(1, rows) for stack, (rows, _) in zip((a, b, c), shapes, strict=True)):
        return _INVALID_VALUE
    if a[1] != b[1] or (a[1], c[1], compute) not in _SUPPORTED:
        return _NOT_SUPPORTED
    scalar, sums = (ctypes.c_double, "float64") if compute == 70 else (ctypes.c_float, "float32")
    alpha, beta = (scalar.from_address(address).value for address in (alpha, beta))
    settings = dict(_handles[handle - 1])

    def multiply():
        World.machine.bytes_at(*settings["workspace"])
        left, right, result = (
            _stack(*stack, batch, *shape) for stack, shape in zip((a, b, c), shapes, strict=True)
        )
        left, right = (
            dtypes.widen(stack.swapaxes(1, 1 + trans), sums)
            for stack, trans in ((left, trans_a), (right, trans_b))
        )
        product = _on_tensor_cores(left, right) if compute == 77 else left @ right
        total = alpha * product + (beta * dtypes.widen(result, sums) if beta else 0)
        result[...] = dtypes.narrow(total, _TYPES[c[1]])

    queue("cublas", settings["stream"], multiply)
    return 0


_FUNCTIONS = {
    "cublasCreate_v2": _create,
    "cublasSetMathMode": lambda handle, mode: _set(handle, mode=mode),
    "cublasSetStream_v2": lambda handle, stream: _set(handle, stream=stream or 0, workspace=None),
    "cublasSetWorkspace_v2": lambda handle, *workspace: _set(handle, workspace=workspace),
    "cublasGemmStridedBatchedEx": _gemm,
}


def _through_c(name, *arguments):
    """Passes the arguments through the back end's C prototype, as the real library gets them."""
    received = []
    ctypes.CFUNCTYPE(None, *PROTOTYPES[name])(lambda *values: received.extend(values))(*arguments)
    return _FUNCTIONS[name](*received)


library = SimpleNamespace(
    cublasGetStatusString=lambda status: f"status {status}".encode(),
    **{name: functools.partial(_through_c, name) for name in _FUNCTIONS},
)
