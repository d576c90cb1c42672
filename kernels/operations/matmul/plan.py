"""A product's plan, which takes single or shared matrices, and rows with gaps between them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...devices import Device
from ...dtypes import STORAGE
from ...kernel import Array, Constants, Kernel, Runner
from ...plans import OBSERVERS, Plan, Shared, borrow_out, deliver, form_of
from ...problems import Operand
from ...strides import is_blas_ready
from .problem import Matmul


class MatmulPlan(Plan):
    problem: Matmul

    def __call__(self, a: Any, b: Any = None, out: Any = None) -> Any:  # type: ignore[override]
        for observe in OBSERVERS:
            observe(self)
        ready = (form_of(a), form_of(b)) == self._ready
        if ready and (c := self._ready_result(out, (a, b))) is not None:
            return deliver(self.runner(a, b, c), out)
        return self._run_any(out, (a, b))

    def _constants(self, weight: Any, bias: Any, activation: Any, shared: Shared) -> Constants:
        self._may_be_flat = self.problem.batch == 1 and getattr(weight, "ndim", 2) == 2
        return super()._constants(weight, bias, activation, shared)

    def _prepare(self, kernel: Kernel[Any], device: Device, constants: Constants) -> Runner:
        """With k = 0 only the epilogue is left, which is the product of zeros with k = 1."""
        if self.problem.k:
            return super()._prepare(kernel, device, constants)
        (batch, m, n), dtype = self.problem.output, self.problem.dtype
        zeros = self._backend.upload(np.zeros((1, max(m, n)), STORAGE[dtype]))
        a = self._batched(zeros[:, :m].reshape(1, m, 1))
        b = self._batched(zeros[:, :n].reshape(1, 1, n))
        problem = Matmul(m, n, 1, batch, dtype=dtype)
        run = kernel.prepare(problem, device, dataclasses.replace(constants, weight=None))
        return lambda _a, _b, c: run(a, b, c)

    def _run_any(self, out: Any, given: Sequence[Any]) -> Any:
        """The result has no batch axis if no operand has one."""
        backend, (a, b), shape = self._backend, given, self._shape
        with backend.scope(a):
            left, right = self._arrays.inputs
            inputs = self._batched(self._input(a, left)), self._batched(self._input(b, right))
            flat = self._may_be_flat and a.ndim == 2 and (b is None or b.ndim == 2)
            if out is None:
                result = self._compute(inputs, None)
                return backend.lend(result[0] if flat else result, a)
            target = borrow_out(backend, out, "matmul", shape[1:] if flat else shape, self._dtype)
            self._compute(inputs, target[None] if flat else target)
            return out

    def _arranged(self, given: Any, operand: Operand) -> Array:
        """Matrices get three axes, of which the first has size 1 if the batch shares them."""
        if operand.name == "bias":
            return super()._arranged(given, operand)
        size = operand.shape[1:]
        array = self._borrow(given, operand, operand.shape, size, (1, *size))
        if array.ndim == 2:
            array = array[None]
        stored = array.swapaxes(1, 2) if operand.order else array
        if is_blas_ready(stored) and self._backend.aligned(stored):
            return array
        return self._dense(array, operand._replace(shape=array.shape))

    def _batched(self, matrices: Array) -> Array:
        batch = self.problem.batch
        if matrices is None or matrices.shape[0] == batch:
            return matrices
        return self._backend.broadcast(matrices, (batch, *matrices.shape[1:]))
