"""Buffers for the values inside a graph, reused from layer to layer and from call to call."""

import math
import operator
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels import registry
from ..kernels.cpu.arrays import from_torch
from ..kernels.problems import Shape

# Buffers that start at one offset in a page would fall into the same sets of a cache.
_STAGGER, _PAGE = 17 * 64, 4096
_BUSY_UNTIL = operator.attrgetter("busy_until")


class _Buffer:
    def __init__(self, size: int, number: int) -> None:
        # Room to grow costs only addresses, until it is written.
        floats = (2 * size + _PAGE) // 4
        memory = registry.backend("cpu").empty((floats + _PAGE,), (4,), "float32").view(np.uint8)
        self._memory, self.size = memory[number * _STAGGER % _PAGE :], 2 * size
        self.busy_until = -1
        self.views: dict[Hashable, Tensor] = {}
        """Those of the size being laid out. A network repeats its shapes, so most recur."""

    def view(self, size: int, shape: Shape, strides: Shape, dtype: Any) -> Tensor:
        key = shape, strides, dtype
        if (tensor := self.views.get(key)) is None:
            with torch.inference_mode(False):  # A later call may write it outside that mode.
                memory = torch.from_numpy(self._memory[:size])
                tensor = self.views[key] = memory.view(dtype).as_strided(shape, strides)
        return tensor


class Arena:
    """Serves one call at a time. Every input size lays its values out in the same buffers."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._lent: dict[int, tuple[Tensor, NDArray[Any]]] = {}

    def restart(self) -> None:
        """Begins the layout for another size."""
        for buffer in self._buffers:
            buffer.busy_until, buffer.views = -1, {}
        self._lent = {}

    def owns(self, tensor: Tensor) -> bool:
        return id(tensor) in self._lent

    def array(self, tensor: Tensor) -> NDArray[Any]:
        """Any tensor as NumPy's array, which is at hand if the tensor is the arena's."""
        lent = self._lent.get(id(tensor))
        return lent[1] if lent else from_torch(tensor)

    def tensor(self, shape: Shape, strides: Shape, dtype: Any, life: tuple[int, int]) -> Tensor:
        """A dense tensor that no other value shares between two positions in the graph."""
        first, last = life
        size = math.prod(shape) * dtype.itemsize
        buffer = self._free_buffer(size, first)
        buffer.busy_until = last
        tensor = buffer.view(size, shape, strides, dtype)
        if id(tensor) not in self._lent:
            self._lent[id(tensor)] = tensor, from_torch(tensor)
        return tensor

    def _free_buffer(self, size: int, position: int) -> _Buffer:
        """The one that was read last is the likeliest to be in a cache."""
        free = [buffer for buffer in self._buffers if buffer.busy_until < position]
        if fitting := [buffer for buffer in free if buffer.size >= size]:
            return max(fitting, key=_BUSY_UNTIL)
        number = self._buffers.index(free[0]) if free else len(self._buffers)
        self._buffers[number : number + 1] = [_Buffer(size, number)]
        return self._buffers[number]
