"""torch's CPU build, with tensors that lie in the simulator's memory and claim to be CUDA's."""

import contextlib
import math
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch as real

from kernelpick.kernels import registry
from kernelpick.kernels.cuda import BACKEND, interop

from .fake_cublas import to_tf32
from .fake_cupy import World
from .machine import GLOBAL_BIT


class CudaTensor(real.Tensor):
    is_cuda = True

    def data_ptr(self):
        return super().data_ptr() | GLOBAL_BIT

    def get_device(self):
        return World.state.gpu

    def cpu(self):
        return self.as_subclass(real.Tensor).clone()


def _tensor_at(address, nbytes, dtype, owner):
    if nbytes == 0:
        return real.empty(0, dtype=dtype).as_subclass(CudaTensor)
    memory = World.machine.bytes_at(address, nbytes)
    weakref.finalize(memory, id, owner)  # Keeps the owner for as long as the tensor's storage.
    return real.from_numpy(memory).view(dtype).as_subclass(CudaTensor)


def empty(*size, dtype, device):
    assert device in ("cuda", f"cuda:{World.state.gpu}")
    nbytes = math.prod(size) * dtype.itemsize
    owner, address = World.machine.allocate(nbytes)
    return _tensor_at(address, nbytes, dtype, owner).view(size)


def as_tensor(data, device):
    if isinstance(data, real.Tensor):
        flat = empty(data.numel(), dtype=data.dtype, device=device)
        return flat.as_strided(data.shape, data.stride()).copy_(data)
    interface = data.__cuda_array_interface__
    dtype = np.dtype(interface["typestr"])
    nbytes = math.prod(interface["shape"]) * dtype.itemsize
    return _tensor_at(interface["data"][0], nbytes, getattr(real, dtype.name), data)


@contextlib.contextmanager
def plain_tensors_on_the_gpu():
    """Has kernelpick take torch's own CPU tensors for the GPU's, so that whole models can run."""
    borrow, gpu_of, lent = interop.borrow, interop._gpu_of, {}

    def borrowed(operand, name):
        array = borrow(operand, name)
        if isinstance(operand, real.Tensor) and not array.address & GLOBAL_BIT:
            storage = operand.untyped_storage()
            if storage.data_ptr() not in lent:
                lent[storage.data_ptr()] = World.machine.adopt(storage), storage
            array.address |= GLOBAL_BIT
            array.owner = array.owner.as_subclass(CudaTensor)
        return array

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(real.Tensor, "is_cpu", property(lambda tensor: False))
        patch.setattr(registry, "backend_of", lambda operand: BACKEND)
        patch.setattr(interop, "borrow", borrowed)
        patch.setattr(interop, "_gpu_of", lambda operand: gpu_of(operand) or World.state.gpu)
        yield
    for release, _ in lent.values():
        release()


class Stream:
    def __init__(self, pointer=None):
        self.cuda_stream = id(self) if pointer is None else pointer


_streams = [Stream(0)]


@contextlib.contextmanager
def stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def _cudnn_convolution(x, weight, padding, stride, dilation, groups, *modes, out):
    """torch's CPU build has the operator's schema, which checks the arguments, but no body."""
    World.log.append((("cudnn", *modes), _streams[-1].cuda_stream))
    if World.dry:
        return out
    x, weight = (tensor.double() for tensor in (x, weight))
    if modes[-1]:
        x, weight = (real.from_numpy(to_tf32(t.float().numpy())).double() for t in (x, weight))
    convolve = real.conv2d if x.ndim == 4 else real.conv3d
    return out.copy_(convolve(x, weight, None, stride, padding, dilation, groups))


def _cudnn_transposed(x, weight, padding, output_padding, stride, dilation, groups, *modes, out):
    World.log.append((("cudnn", *modes), _streams[-1].cuda_stream))
    if World.dry:
        return out
    x, weight = (tensor.double() for tensor in (x, weight))
    if modes[-1]:
        x, weight = (real.from_numpy(to_tf32(t.float().numpy())).double() for t in (x, weight))
    geometry = stride, padding, output_padding, groups, dilation
    return out.copy_(real.conv_transpose2d(x, weight, None, *geometry))


_library = real.library.Library("aten", "IMPL")
_library.impl("cudnn_convolution.out", _cudnn_convolution, "CPU")
_library.impl("cudnn_convolution_transpose.out", _cudnn_transposed, "CPU")


class Torch:
    empty = staticmethod(empty)
    as_tensor = staticmethod(as_tensor)
    cuda = SimpleNamespace(
        Stream=Stream,
        stream=stream,
        current_stream=lambda device: _streams[-1],
        get_stream_from_external=lambda data_ptr, device: Stream(data_ptr),
        empty_cache=lambda: None,
        memory_allocated=lambda: World.machine.allocated,
        max_memory_allocated=lambda: World.machine.peak,
        reset_peak_memory_stats=lambda: setattr(World.machine, "peak", World.machine.allocated),
    )

    def __getattr__(self, name):
        return getattr(real, name)


torch = Torch()
