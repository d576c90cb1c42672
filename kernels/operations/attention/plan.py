"""Attention's plan, which reads heads and tokens at any strides, and broadcasts a mask."""

from typing import Any

import numpy as np

from ...devices import Device
from ...dtypes import STORAGE
from ...kernel import Array, Constants, Kernel, Runner
from ...plans import Plan
from ...problems import Operand
from .arranging import additive, check_mask
from .problem import Attention


class AttentionPlan(Plan):
    """Called as `plan(q, k, v, mask=None, out=None)`.

    A runner's inputs have a contiguous last axis, and no negative stride. Any other axis of the
    mask may have size 1.
    """

    problem: Attention

    def _prepare(self, kernel: Kernel[Any], device: Device, constants: Constants) -> Runner:
        if self.problem.depth:
            return super()._prepare(kernel, device, constants)
        backend = self._backend
        zero = backend.upload(np.zeros(1, STORAGE[self.problem.dtype]))

        def without_keys(*arrays: Array) -> Array:
            backend.copy(arrays[-1], backend.broadcast(zero, arrays[-1].shape))
            return arrays[-1]

        return without_keys

    def _arranged(self, given: Any, operand: Operand) -> Array:
        backend = self._backend
        if operand.name == "mask":
            given = backend.borrow(additive(given, operand.dtype), "mask")
            check_mask(given.shape, self.problem.scores)
            operand = operand._replace(shape=(*(1, 1, 1, 1, *given.shape)[-4:-1], operand.shape[3]))
            if given.shape != operand.shape:
                given = backend.broadcast(given, operand.shape)
        array = self._borrow(given, operand, operand.shape)
        contiguous = array.shape[3] == 1 or array.strides[3] == array.itemsize
        if contiguous and min(array.strides) >= 0 and backend.aligned(array):
            return array
        return self._dense(array, operand)
