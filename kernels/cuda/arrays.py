"""Views of GPU memory, whichever library owns it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..dtypes import ITEMSIZE
from ..errors import OperandError
from ..problems import Shape
from ..strides import dense_strides, has_strides
from . import driver
from .driver import CHUNK_BYTES


@dataclass(slots=True, eq=False)
class GpuArray:
    """The part of NumPy's interface that makes views. Strides are in bytes."""

    is_cuda: ClassVar[bool] = True

    address: int
    shape: Shape
    strides: Shape
    dtype: str
    gpu: int
    owner: Any

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def steps(self) -> Shape:
        """The strides in elements, with 0 for an axis of size 1."""
        itemsize = self.itemsize
        return tuple([0 if size == 1 else stride // itemsize for size, stride in self.axes()])

    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def bounds(self) -> tuple[int, int]:
        """The first address, and the one past the last."""
        if self.size == 0:
            return self.address, self.address
        low = high = self.address
        for size, stride in self.axes():
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + self.itemsize

    def in_vectors(self, width: int, axis: int = -1) -> bool:
        """Whether the contiguous `axis` is made of whole, aligned vectors of `width` elements."""
        others = list(self.steps)
        del others[axis]
        return (
            self.address % (width * self.itemsize) == 0
            and math.gcd(self.shape[axis], *others) % width == 0
        )

    def view(self, axes: Sequence[tuple[int, int]], offset: int = 0) -> "GpuArray":
        """The same memory under other sizes and strides."""
        shape, strides = zip(*axes, strict=True) if axes else ((), ())
        return GpuArray(self.address + offset, shape, strides, self.dtype, self.gpu, self.owner)

    def __getitem__(self, key: Any) -> "GpuArray":
        if key is None:
            return self.view([(1, 0), *self.axes()])
        keys = list(key) if isinstance(key, tuple) else [key]
        rest = keys.index(...) if ... in keys else len(keys)
        named = sum(item is not None and item is not ... for item in keys)
        keys[rest : rest + 1] = [slice(None)] * (self.ndim - named)
        old, new, offset = iter(self.axes()), [], 0
        for item in keys:
            size, stride = (1, 0) if item is None else next(old)
            picked: Any = range(size)[slice(None) if item is None else item]
            if isinstance(picked, range):
                new.append((len(picked), stride * picked.step))
                picked = picked.start if picked else 0
            offset += picked * stride
        return self.view(new, offset)

    def transpose(self, *order: Any) -> "GpuArray":
        axes = self.axes()
        listed = order[0] if len(order) == 1 and not isinstance(order[0], int) else order
        return self.view([axes[axis] for axis in listed] if order else axes[::-1])

    def swapaxes(self, first: int, second: int) -> "GpuArray":
        axes = self.axes()
        axes[first], axes[second] = axes[second], axes[first]
        return self.view(axes)

    def broadcast(self, shape: Shape) -> "GpuArray":
        axes = [(1, 0)] * (len(shape) - self.ndim) + self.axes()
        pairs = zip(shape, axes, strict=True)
        return self.view([(size, stride if had == size else 0) for size, (had, stride) in pairs])

    def reshape(self, *sizes: Any) -> "GpuArray":
        """A view where the strides allow one, and else a copy."""
        shape = tuple(sizes[0] if len(sizes) == 1 and not isinstance(sizes[0], int) else sizes)
        if shape == self.shape:
            return self
        if -1 in shape:
            shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        if math.prod(shape) != self.size:
            raise OperandError(f"cannot reshape {self.shape} to {shape}: the sizes differ")
        if self.size == 0:
            return self.view([(size, 0) for size in shape])
        runs, axes = [(size, stride) for size, (stride,) in merged_axes(self)][::-1], []
        for size in reversed(shape):
            left, stride = runs.pop() if runs else (1, self.itemsize)
            if left % size:
                break
            axes.append((size, stride))
            if left > size:
                runs.append((left // size, stride * size))
        if runs or len(axes) < len(shape):
            from .elementwise import dense_copy  # It is built on this module.

            return dense_copy(self).reshape(shape)
        return self.view(axes[::-1])

    def is_dense(self, layout: str = "nchw") -> bool:
        return has_strides(self, dense_strides(self.shape, self.itemsize, layout))


def merged_axes(*arrays: GpuArray) -> list[tuple[int, Shape]]:
    """The fewest (size, strides) that walk arrays of one shape in step, the last axis first."""
    merged: list[tuple[int, Shape]] = []
    for axis in reversed(range(arrays[0].ndim)):
        size, strides = arrays[0].shape[axis], tuple(array.strides[axis] for array in arrays)
        if merged and strides == tuple(merged[-1][0] * stride for stride in merged[-1][1]):
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        elif size != 1:
            merged.append((size, strides))
    return merged


def chunk(dtype: str) -> int:
    """The elements in the widest access."""
    return CHUNK_BYTES // ITEMSIZE[dtype]


def quad(dtype: str) -> int:
    """The most elements whose sums fit in the widest access."""
    return min(4, chunk(dtype))


def allocate(shape: Shape, strides: Shape, dtype: str) -> GpuArray:
    gpu = driver.ordinal()
    owner, address = driver.allocate(math.prod(shape), dtype, gpu)
    return GpuArray(address, shape, strides, dtype, gpu, owner)


def empty(shape: Shape, dtype: str, layout: str = "nchw") -> GpuArray:
    return allocate(shape, dense_strides(shape, ITEMSIZE[dtype], layout), dtype)


def zeros(shape: Shape, dtype: str, layout: str = "nchw") -> GpuArray:
    array = empty(shape, dtype, layout)
    driver.clear(array.address, array.nbytes)
    return array


def address_of(array: GpuArray | None) -> int:
    return 0 if array is None else array.address
