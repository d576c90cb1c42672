"""Plans: they bring callers' arrays into the form that a kernel's runner expects."""

import dataclasses
import math
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any

import numpy as np

from . import registry
from .backend import Backend
from .devices import Device
from .dtypes import ITEMSIZE, STORAGE
from .errors import OperandError
from .fields import Fields
from .kernel import ACTIVATIONS, Array, Constants, Kernel, Runner
from .operations import Conv2d, Matmul
from .problems import Problem, Shape
from .strides import dense_strides, has_strides, is_blas_ready

Shared = MutableMapping[Hashable, Any] | None

# Each is told of every call of a plan.
OBSERVERS: list[Callable[["Plan"], None]] = []


class Plan:
    """A kernel prepared for one problem. Calling it only computes, from any number of threads.

    It holds a snapshot of the weight and bias: later changes to those arrays do not reach it.
    A convolution is called as `plan(x, out=None, residual=None)`, a product as
    `plan(a, b, out=None)`, or as `plan(a, out=None)` if it was planned with a weight.
    """

    problem: Problem
    kernel: str
    """The kernel's name."""

    _run: Runner

    def __init__(self, kernel: Kernel[Any], problem: Problem, layout: str = "nchw") -> None:
        self.problem = problem
        self.kernel = kernel.name
        self._backend: Backend = registry.backend(kernel.backend)
        self._dtype = problem.dtype
        self._shape = problem.output
        self._strides = dense_strides(self._shape, ITEMSIZE[problem.dtype], layout)
        self._ready: tuple[object, object] | None = None
        """The forms of two NumPy operands that can go to the runner as they are."""
        self._ready_out = self._expected(self._shape, self._strides)

    def __call__(self, *operands: Any, **options: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<plan of {self.kernel} for {self.problem}>"

    def _expected(self, shape: Shape, strides: Shape) -> object:
        return shape, strides, STORAGE[self._dtype], True

    def _run_ready(self, first: Array, second: Array, out: Any) -> Array:
        """For operands in their ready forms. None if `out` needs the long way round."""
        if out is None:
            out = self._backend.empty(self._shape, self._strides, self._dtype)
            return self._run(first, second, out)
        if _form(out) == self._ready_out and out.flags.writeable:
            if np.may_share_memory(out, first) or np.may_share_memory(out, second):
                return None
            if (result := self._run(first, second, out)) is not out:
                out[...] = result
            return out
        return None

    def _reject(self, rule: str) -> OperandError:
        return OperandError(f"cannot run {self.problem.op}: {rule}")

    def _borrow(self, operand: object, name: str, *shapes: Shape) -> Array:
        array = self._backend.borrow(operand, name)
        if (dtype := self._backend.dtype(array)) != self._dtype:
            raise self._reject(f"{name} is {dtype}, but must be {self._dtype}")
        if array.shape not in shapes:
            raise self._reject(f"{name} has shape {array.shape}, but must have {shapes[0]}")
        return array

    def _dense(self, array: Array, layout: str = "nchw") -> Array:
        strides = dense_strides(array.shape, array.itemsize, layout)
        if has_strides(array, strides) and self._backend.aligned(array):
            return array
        copy = self._backend.empty(array.shape, strides, self._dtype)
        self._backend.copy(copy, array)
        return copy

    def _constants(
        self, weight: Array, bias: Any, width: int, activation: Any, shared: Shared
    ) -> Constants:
        if bias is not None:
            bias = self._dense(self._borrow(bias, "bias", (width,)))
        if activation is not None:
            reader = Fields(f"plan {self.problem.op}")
            activation = reader.one_of("activation", activation, ACTIVATIONS)
        return Constants(weight, bias, activation, shared)

    def _compute(self, first: Array, second: Array, out: Array) -> Array:
        """Runs straight into `out` where that is safe, and through a new array where not."""
        backend = self._backend
        if out is not None and not backend.writable(out):
            raise self._reject("out must be writable")
        direct = (
            out is not None
            and has_strides(out, self._strides)
            and backend.aligned(out)
            and not backend.overlaps(out, first)
            and (second is None or not backend.overlaps(out, second))
        )
        result = out if direct else backend.empty(self._shape, self._strides, self._dtype)
        result = self._run(first, second, result)
        if out is not None and result is not out:
            backend.copy(out, result)
        return result


class ConvPlan(Plan):
    problem: Conv2d

    def __init__(
        self,
        kernel: Kernel[Conv2d],
        problem: Conv2d,
        device: Device,
        weight: Any,
        bias: Any,
        activation: str | None,
        shared: Shared = None,
    ) -> None:
        super().__init__(kernel, problem, problem.layout)
        if weight is None:
            raise OperandError("cannot plan conv2d without weight: a plan holds its weights")
        with self._backend.scope(weight):
            weight = self._dense(self._borrow(weight, "weight", problem.weight))
            constants = self._constants(weight, bias, problem.weight[0], activation, shared)
            empty = problem.input[0] == 0
            self._run = _nothing if empty else kernel.prepare(problem, device, constants)
        strides = dense_strides(problem.input, ITEMSIZE[problem.dtype], problem.layout)
        if kernel.backend == "cpu":
            self._ready = (self._expected(problem.input, strides), None)

    def __call__(self, x: Any, out: Any = None, *, residual: Any = None) -> Any:
        for observe in OBSERVERS:
            observe(self)
        ready = (_form(x), _form(residual)) == self._ready
        if ready and (result := self._run_ready(x, None, out)) is not None:
            return result
        backend, layout = self._backend, self.problem.layout
        with backend.scope(x):
            images = self._dense(self._borrow(x, "x", self.problem.input), layout)
            if residual is not None:
                if self.problem.max_pool:
                    raise self._reject("residual cannot be combined with max_pool")
                residual = self._dense(self._borrow(residual, "residual", self._shape), layout)
            if out is None:
                return backend.lend(self._compute(images, residual, None), x)
            self._compute(images, residual, self._borrow(out, "out", self._shape))
            return out


class MatmulPlan(Plan):
    problem: Matmul

    def __init__(
        self,
        kernel: Kernel[Matmul],
        problem: Matmul,
        device: Device,
        weight: Any,
        bias: Any,
        activation: str | None,
        shared: Shared = None,
    ) -> None:
        super().__init__(kernel, problem)
        if problem.constant_b != (weight is not None):
            raise OperandError("cannot plan matmul: weight and constant_b=True go together")
        with self._backend.scope(bias if weight is None else weight):
            self._flat = problem.batch == 1 and getattr(weight, "ndim", 2) == 2
            if weight is not None:
                weight = self._matrices(weight, "weight", problem.k, problem.n, problem.trans_b)
            constants = self._constants(weight, bias, problem.n, activation, shared)
            if math.prod(problem.output) == 0:
                self._run = _nothing
            elif problem.k == 0:
                self._run = self._sum_of_nothing(kernel, device, constants)
            else:
                self._run = kernel.prepare(problem, device, constants)
        if kernel.backend == "cpu":
            b = None if problem.constant_b else self._stack(problem.k, problem.n, problem.trans_b)
            self._ready = (self._stack(problem.m, problem.k, problem.trans_a), b)

    def _stack(self, rows: int, columns: int, trans: bool) -> object:
        size = ITEMSIZE[self._dtype]
        strides = (size, rows * size) if trans else (columns * size, size)
        shape = (self.problem.batch, rows, columns)
        return self._expected(shape, (rows * columns * size, *strides))

    def __call__(self, a: Any, b: Any = None, out: Any = None) -> Any:
        for observe in OBSERVERS:
            observe(self)
        ready = (_form(a), _form(b)) == self._ready
        if ready and (result := self._run_ready(a, b, out)) is not None:
            return result
        problem, backend = self.problem, self._backend
        if problem.constant_b != (b is None):
            raise self._reject("b is required" if b is None else "this plan holds b as its weight")
        with backend.scope(a):
            left = self._batched(self._matrices(a, "a", problem.m, problem.k, problem.trans_a))
            right = None
            if b is not None:
                right = self._batched(self._matrices(b, "b", problem.k, problem.n, problem.trans_b))
            flat = self._flat and a.ndim == 2 and (b is None or b.ndim == 2)
            if out is None:
                result = self._compute(left, right, None)
                return backend.lend(result[0] if flat else result, a)
            target = self._borrow(out, "out", self._shape[1:] if flat else self._shape)
            self._compute(left, right, target[None] if flat else target)
            return out

    def _matrices(self, operand: Any, name: str, rows: int, columns: int, trans: bool) -> Array:
        """The operand with three axes, in the planned memory order."""
        shapes = ((self.problem.batch, rows, columns), (rows, columns), (1, rows, columns))
        array = self._borrow(operand, name, *shapes)
        if array.ndim == 2:
            array = array[None]
        stored = array.swapaxes(1, 2) if trans else array
        if is_blas_ready(stored) and self._backend.aligned(stored):
            return array
        stored = self._dense(stored)
        return stored.swapaxes(1, 2) if trans else stored

    def _batched(self, matrices: Array) -> Array:
        batch = self.problem.batch
        if matrices.shape[0] == batch:
            return matrices
        return self._backend.broadcast(matrices, (batch, *matrices.shape[1:]))

    def _sum_of_nothing(self, kernel: Kernel[Any], device: Device, constants: Constants) -> Runner:
        """With k = 0 only the epilogue is left, which is the product of zeros with k = 1."""
        batch, m, n = self._shape
        zeros = self._backend.upload(np.zeros((1, max(m, n)), STORAGE[self._dtype]))
        a = self._batched(zeros[:, :m].reshape(1, m, 1))
        b = self._batched(zeros[:, :n].reshape(1, 1, n))
        problem = Matmul(m, n, 1, batch, dtype=self._dtype)
        run = kernel.prepare(problem, device, dataclasses.replace(constants, weight=None))
        return lambda _a, _b, c: run(a, b, c)


def make_plan(
    kernel: Kernel[Any],
    problem: Problem,
    device: Device,
    weight: Any = None,
    bias: Any = None,
    activation: str | None = None,
    shared: Shared = None,
) -> Plan:
    """Prepares a kernel that does not decline the problem.

    Plans that are given one `shared` mapping transform their weights once. They must have the same
    weight, bias, dtype, stride and groups, and may differ in all else.
    """
    if isinstance(problem, Conv2d):
        return ConvPlan(kernel, problem, device, weight, bias, activation, shared)
    return MatmulPlan(kernel, problem, device, weight, bias, activation, shared)


def _form(operand: Any) -> object:
    if type(operand) is np.ndarray:
        return operand.shape, operand.strides, operand.dtype, operand.flags.aligned
    return operand if operand is None else False


def _nothing(_first: Array, _second: Array, result: Array) -> Array:
    return result
