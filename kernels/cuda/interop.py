"""CuPy arrays and torch tensors as GpuArrays, and back, without copies."""

import contextlib
import functools
import sys
from types import SimpleNamespace
from typing import Any

from ..dtypes import ITEMSIZE, STORAGE, spelled
from ..errors import OperandError
from . import driver
from .arrays import GpuArray

_spelled = functools.lru_cache(64)(spelled)  # NumPy takes microseconds to name a dtype.


def _is_tensor(operand: object) -> bool:
    return "torch" in sys.modules and isinstance(operand, driver.torch().Tensor)


def _gpu_of(operand: Any) -> int | None:
    if isinstance(operand, GpuArray):
        return operand.gpu
    if _is_tensor(operand):
        return int(operand.get_device()) if operand.is_cuda else None
    return int(operand.data.device_id) if isinstance(operand, driver.cupy().ndarray) else None


def scope(operand: object) -> contextlib.AbstractContextManager[None]:
    gpu = _gpu_of(operand)
    return contextlib.nullcontext() if gpu is None else driver.OnGpu(gpu, _is_tensor(operand))


def borrow(operand: Any, name: str) -> GpuArray:
    action = f"cannot run on cuda with this {name}"
    if (gpu := _gpu_of(operand)) is None:
        kind = "tensor that is not on a GPU" if _is_tensor(operand) else type(operand).__name__
        raise OperandError(f"{action}: it is a {kind}, not a CuPy array or a CUDA tensor")
    if gpu != (current := driver.ordinal()):
        raise OperandError(f"{action}: it is on GPU {gpu}, and the call is on GPU {current}")
    if isinstance(operand, GpuArray):
        return operand
    if (dtype := _spelled(operand.dtype)) not in STORAGE:
        raise OperandError(f"{action}: it is {dtype}, not one of {', '.join(STORAGE)}")
    if not _is_tensor(operand):
        return GpuArray(operand.data.ptr, operand.shape, operand.strides, dtype, gpu, operand)
    if _spelled(operand.layout) != "strided":
        raise OperandError(f"{action}: its layout is {operand.layout}, not torch.strided")
    tensor = operand.detach().resolve_neg()
    itemsize = ITEMSIZE[dtype]
    strides = tuple([stride * itemsize for stride in tensor.stride()])
    return GpuArray(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, gpu, tensor)


def lend(array: GpuArray, like: Any) -> Any:
    if isinstance(like, GpuArray):
        return array
    if _is_tensor(like):
        return as_tensor(array)
    return as_cupy(array, like.dtype if _spelled(like.dtype) == array.dtype else array.dtype)


def as_cupy(array: GpuArray, dtype: Any) -> Any:
    cupy = driver.cupy()
    low, high = array.bounds()
    memory = cupy.cuda.UnownedMemory(low, high - low, array.owner, array.gpu)
    first = cupy.cuda.MemoryPointer(memory, array.address - low)
    return cupy.ndarray(array.shape, dtype, first, array.strides)


def as_tensor(array: GpuArray) -> Any:
    """A torch view of an aligned array with no negative stride."""
    torch, base = driver.torch(), array.owner
    if not _is_tensor(base):
        # The interface has no bfloat16, so the memory crosses as integers. Version 2 names no
        # stream, so torch waits for none.
        low, high = array.bounds()
        interface = {
            "shape": ((high - low) // array.itemsize,),
            "typestr": f"<i{array.itemsize}",
            "data": (low, False),
            "version": 2,
        }
        exported = SimpleNamespace(__cuda_array_interface__=interface, owner=base)
        base = torch.as_tensor(exported, device=f"cuda:{array.gpu}")
        base = base.view(getattr(torch, array.dtype))
    offset = base.storage_offset() + (array.address - base.data_ptr()) // array.itemsize
    return base.as_strided(array.shape, [s // array.itemsize for s in array.strides], offset)
