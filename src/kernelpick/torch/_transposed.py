"""Transposed convolution on a selected kernel."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.operations import ConvTranspose2d
from ..kernels.problems import Problem, Shape
from . import _choosing
from ._layers import Convolution

_EAGER = _choosing.Eager("cpu.vendor.torch_transposed", torch.backends.cudnn.conv, repacks=False)
_transposed = functools.lru_cache(1024)(ConvTranspose2d)


@dataclass(eq=False, kw_only=True)
class TransposedConvolution(Convolution):
    """In one or two dimensions. Its operands and its result are a convolution's."""

    padding: Shape
    output_padding: Shape

    @property
    def eager(self) -> _choosing.Eager:
        return _EAGER

    def _multiply(self, *operands: Tensor) -> Tensor:
        is_line = self.weight.ndim == 3
        convolve = functional.conv_transpose1d if is_line else functional.conv_transpose2d
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve(operands[0], self.weight, self.bias, *geometry)

    def _constants(self) -> tuple[Any, Tensor | None]:
        weight, bias = self.weight, self.bias
        if self.norm is not None or self.affine:
            weight, bias = self._folded(_channels_swapped(weight, self.groups))
            weight = _channels_swapped(weight, self.groups)
        return (weight if weight.ndim == 4 else weight.unsqueeze(2)).contiguous(), bias

    def problem(self, *operands: Tensor) -> Problem | None:
        x, *residual = operands
        sizes, weight = tuple(x.shape), tuple(self.weight.shape)
        stride, dilation = self.stride, self.dilation
        padding, extra = self.padding, self.output_padding
        if x.ndim == 3:
            sizes, weight = ((*shape[:2], 1, shape[2]) for shape in (sizes, weight))
            stride, dilation, padding, extra = (
                (1, *stride),
                (1, *dilation),
                (0, *padding),
                (0, *extra),
            )
        layout = "nchw" if self.planar else "nhwc"
        problem = _transposed(
            sizes, weight, stride, padding, extra, self.groups, dilation, x.dtype, layout
        )
        broadcasts = residual and residual[0].shape != self._result(problem, x)[0]
        return None if broadcasts else problem


def _channels_swapped(weight: Tensor, groups: int) -> Tensor:
    """(C, K/groups, …) as (K, C/groups, …), or the reverse."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
