"""Buffers for the values inside a graph, reused from layer to layer and from call to call."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels import registry
from ..kernels.problems import Shape

# Buffers that start at one offset in a page would fall into the same sets of a cache.
_STAGGER, _PAGE = 17 * 64, 4096


class Arena:
    """Serves one call at a time. Every input size lays its values out in the same buffers."""

    def __init__(self) -> None:
        self._buffers: list[NDArray[Any]] = []
        self._busy_until: list[int] = []
        self._lent: dict[int, Tensor] = {}

    def restart(self) -> None:
        """Begins the layout for another size."""
        self._busy_until = [-1] * len(self._buffers)
        self._lent = {}

    def owns(self, tensor: Tensor) -> bool:
        return id(tensor) in self._lent

    def tensor(self, shape: Shape, strides: Shape, dtype: Any, life: tuple[int, int]) -> Tensor:
        """A dense tensor that no other shares between two positions in the graph."""
        first, last = life
        size = math.prod(shape) * dtype.itemsize
        index = self._free_buffer(size, first)
        self._busy_until[index] = last
        with torch.inference_mode(False):  # A later call may write it outside that mode.
            memory = torch.from_numpy(self._buffers[index][:size])
            tensor = memory.view(dtype).as_strided(shape, strides)
        self._lent[id(tensor)] = tensor
        return tensor

    def _free_buffer(self, size: int, position: int) -> int:
        """The one that was read last is the likeliest to be in a cache."""
        free = [index for index, end in enumerate(self._busy_until) if end < position]
        if fitting := [index for index in free if self._buffers[index].size >= size]:
            return max(fitting, key=self._busy_until.__getitem__)
        index = free[0] if free else len(self._buffers)
        # Room to grow costs only addresses, until it is written.
        floats = (2 * size + _PAGE) // 4
        buffer = registry.backend("cpu").empty((floats + _PAGE,), (4,), "float32").view(np.uint8)
        self._buffers[index : index + 1] = [buffer[index * _STAGGER % _PAGE :]]
        self._busy_until[index : index + 1] = [-1]
        return index
