"""The operations between convolutions that only move data, into reused channels-last buffers."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _native
from ..kernels.problems import Shape
from ..kernels.strides import dense_strides
from ._operations import FusedOp, PreparedCall


@functools.lru_cache(1024)
def channels_last_strides(shape: Shape) -> Shape:
    """Of images or volumes, in elements."""
    return dense_strides(shape, 1, "nhwc" if len(shape) == 4 else "ndhwc")


@dataclass(eq=False)
class MaxPool(FusedOp):
    window: Shape
    stride: Shape
    padding: Shape
    ceil_mode: bool

    def reference(self, *operands: Tensor) -> Tensor:
        geometry = self.window, self.stride, self.padding
        return functional.max_pool2d(operands[0], *geometry, ceil_mode=self.ceil_mode)

    def prepare(self, operands: Sequence[Tensor], reuse_weights: bool) -> PreparedCall | None:
        [x] = operands
        if not (x.is_cpu and x.dtype == torch.float32 and x.numel() and x.stride(1) == 1):
            return None
        shape = (*x.shape[:2], self._outputs(x.shape[2], 0), self._outputs(x.shape[3], 1))
        if min(shape) < 1:
            return None
        sizes = (*x.shape, *shape[2:], *self.window, *self.stride, *self.padding)
        threads = torch.get_num_threads()

        def run(images: Any, pooled: Any) -> None:
            _native.max_pool(images, pooled, sizes, threads)

        def arrange(images: Tensor) -> list[Tensor]:
            return [images.contiguous(memory_format=torch.channels_last)]

        return PreparedCall(shape, dense_strides(shape, 1, "nhwc"), run, True, arrange)

    def _outputs(self, size: int, axis: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        steps = (size + 2 * padding - self.window[axis] + self.ceil_mode * (stride - 1)) // stride
        # A last window that would start in the padding is dropped.
        return steps if self.ceil_mode and steps * stride >= size + padding else steps + 1


class Join(FusedOp):
    """Concatenates images or volumes by channel. An `Upsampling`'s blocks become pixels here."""

    def reference(self, *operands: Tensor) -> Tensor:
        images = [each.reshape(_image_shape(each)) for each in operands]
        return torch.cat(images, 1) if images[1:] else images[0]

    def prepare(self, operands: Sequence[Tensor], reuse_weights: bool) -> PreparedCall | None:
        shapes = [_image_shape(each) for each in operands]
        if len({(n, *extents) for n, _, *extents in shapes}) > 1:
            return None
        if not any(each.stride(1) == 1 for each in operands):
            return None
        widths = [shape[1] for shape in shapes]
        shape = (shapes[0][0], sum(widths), *shapes[0][2:])
        sizes = [each.shape for each in operands]

        def run(*tensors: Tensor) -> None:
            *parts, joined = tensors
            for part, size, place in zip(parts, sizes, joined.split(widths, 1), strict=True):
                place.view(size).copy_(part)

        return PreparedCall(shape, channels_last_strides(shape), run, False)


def _image_shape(images: Tensor) -> Shape:
    if images.ndim <= 5:
        return tuple(images.shape)
    n, k, *blocks = images.shape
    return n, k, *map(operator.mul, blocks[::2], blocks[1::2])
