"""Plans: they bring callers' arrays into the form that a kernel's runner expects."""

import functools
import sys
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any

import numpy as np

from . import registry
from .activations import GraphActivation
from .backend import Backend
from .devices import Device
from .dtypes import STORAGE
from .errors import OperandError
from .fields import Fields
from .kernel import ACTIVATIONS, Array, Constants, Kernel, Runner
from .problems import Operand, Problem, Shape
from .strides import has_strides, strides_of

Shared = MutableMapping[Hashable, Any] | None

# Each is told of every call of a plan.
OBSERVERS: list[Callable[["Plan"], None]] = []


class _Arrays:
    """What plans need to know of a problem's arrays. A call without a plan needs it every time."""

    def __init__(self, problem: Problem) -> None:
        self.inputs, self.result = problem.runner_inputs, problem.result
        self.strides = strides_of(self.result)
        self.constants = {
            "bias" if operand.name == "bias" else "weight": (operand, _dense_form(operand))
            for operand in problem.operands
            if operand.constant
        }
        """Each with the form in which a NumPy array can go to the kernel as it is. The weight is
        the constant that is not the bias, whatever the problem calls it."""

    @functools.cached_property
    def ready(self) -> tuple[object, ...]:
        """NumPy arrays of these forms can go to the runner as they are."""
        return tuple(
            None if operand.constant or operand.optional else _dense_form(operand)
            for operand in self.inputs
        )

    @functools.cached_property
    def ready_out(self) -> object:
        return _dense_form(self.result)


_arrays_of = functools.lru_cache(1024)(_Arrays)
_strides_of = functools.lru_cache(4096)(strides_of)


class Plan:
    """A kernel prepared for one problem. Calling it only computes, from any number of threads.

    It holds a snapshot of the weight and bias: later changes to those arrays do not reach it.
    A call takes the problem's other operands, in order or by name, and `out`. So a convolution is
    called as `plan(x, out=None, residual=None)`, and a product as `plan(a, b, out=None)`, or as
    `plan(a, out=None)` if it was planned with a weight.
    """

    problem: Problem
    kernel: str
    """The kernel's name."""
    runner: Runner
    """For the library's own use: the kernel's runner, which checks nothing."""

    def __init__(
        self,
        kernel: Kernel[Any],
        problem: Problem,
        device: Device,
        weight: Any = None,
        bias: Any = None,
        activation: str | None = None,
        shared: Shared = None,
    ) -> None:
        self.problem, self.kernel = problem, kernel.name
        self._backend = backend = registry.backend(kernel.backend)
        self._arrays = arrays = _arrays_of(problem)
        self._takes_numpy = kernel.backend == "cpu"
        result = arrays.result
        self._shape, self._strides, self._dtype = result.shape, arrays.strides, result.dtype
        with backend.scope(bias if weight is None else weight):
            constants = self._constants(weight, bias, activation, shared)
            empty = 0 in self._shape
            self.runner = _nothing if empty else self._prepare(kernel, device, constants)

    def __call__(self, *operands: Any, out: Any = None, **named: Any) -> Any:
        for observe in OBSERVERS:
            observe(self)
        names = [operand.name for operand in self._arrays.inputs]
        if len(operands) > len(names) or not set(named) <= set(names[len(operands) :]):
            raise self._reject(f"it takes {', '.join(names)} and out, each at most once")
        given = (*operands, *map(named.get, names[len(operands) :]))
        ready = tuple(map(form_of, given)) == self._ready
        if ready and (result := self._ready_result(out, given)) is not None:
            return deliver(self.runner(*given, result), out)
        return self._run_any(out, given)

    def __repr__(self) -> str:
        return f"<plan of {self.kernel} for {self.problem}>"

    @functools.cached_property
    def _ready(self) -> object:
        """The forms of the inputs of a call that can go straight to the runner."""
        return self._arrays.ready if self._takes_numpy else None

    def _constants(self, weight: Any, bias: Any, activation: Any, shared: Shared) -> Constants:
        action, slots = f"plan {self.problem.op}", self._arrays.constants
        held = {}
        for name, array in (("weight", weight), ("bias", bias)):
            if name not in slots:
                if array is not None:
                    raise OperandError(f"cannot {action} with a {name}: the problem has none")
                continue
            operand, dense = slots[name]
            if array is not None:
                ready = self._takes_numpy and form_of(array) == dense
                held[name] = array if ready else self._arranged(array, operand)
            elif not operand.optional:
                raise OperandError(f"cannot {action} without {name}: a plan holds its weights")
        if activation is not None:
            if "bias" not in slots:
                rule = "an activation follows a bias, and the problem has none"
                Fields(action).reject("activation", activation, rule)
            if not isinstance(activation, GraphActivation):
                activation = Fields(action).one_of("activation", activation, ACTIVATIONS)
        return Constants(held.get("weight"), held.get("bias"), activation, shared)

    def _prepare(self, kernel: Kernel[Any], device: Device, constants: Constants) -> Runner:
        return kernel.prepare(self.problem, device, constants)

    def _ready_result(self, out: Any, inputs: Sequence[Array]) -> Array:
        """What a runner of ready inputs may write to. None if `out` needs the long way round."""
        if out is None:
            return self._backend.empty(self._shape, self._strides, self._dtype)
        if form_of(out) != self._arrays.ready_out or not out.flags.writeable:
            return None
        for array in inputs:
            if array is not None and np.may_share_memory(out, array):
                return None
        return out

    def _run_any(self, out: Any, given: Sequence[Any]) -> Any:
        """For arrays of any kind and memory order. The result is of the first one's kind."""
        backend = self._backend
        with backend.scope(given[0]):
            inputs = list(map(self._input, given, self._arrays.inputs))
            if out is None:
                return backend.lend(self._compute(inputs, None), given[0])
            self._compute(
                inputs, borrow_out(backend, out, self.problem.op, self._shape, self._dtype)
            )
            return out

    def _input(self, given: Any, operand: Operand) -> Array:
        if given is None:
            if operand.constant or operand.optional:
                return None
            raise self._reject(f"{operand.name} is required")
        if operand.constant:
            raise self._reject(f"this plan holds {operand.name} as its weight")
        return self._arranged(given, operand)

    def _arranged(self, given: Any, operand: Operand) -> Array:
        """A caller's array as a kernel gets it."""
        return self._dense(self._borrow(given, operand, operand.shape), operand)

    def _borrow(self, given: object, operand: Operand, *shapes: Shape) -> Array:
        array = self._backend.borrow(given, operand.name)
        _check(self._backend, array, self.problem.op, operand.name, operand.dtype, shapes)
        return array

    def _dense(self, array: Array, operand: Operand) -> Array:
        strides = _strides_of(operand)
        if has_strides(array, strides) and self._backend.aligned(array):
            return array
        copy = self._backend.empty(operand.shape, strides, operand.dtype)
        self._backend.copy(copy, array)
        return copy

    def _compute(self, inputs: Sequence[Array], out: Array) -> Array:
        """Runs straight into `out` where that is safe, and through a new array where not."""
        backend = self._backend
        direct = out is not None and has_strides(out, self._strides) and backend.aligned(out)
        for array in inputs:
            direct = direct and (array is None or not backend.overlaps(out, array))
        target = out if direct else backend.empty(self._shape, self._strides, self._dtype)
        result = self.runner(*inputs, target)
        if out is not None and result is not out:
            backend.copy(out, result)
        return result

    def _reject(self, rule: str) -> OperandError:
        return OperandError(f"cannot run {self.problem.op}: {rule}")


def borrow_out(backend: Backend, out: Any, op: str, shape: Shape, dtype: str) -> Array:
    """A view of a caller's `out`, through which a result of `shape` is about to be written."""
    array = backend.borrow(out, "out")
    _check(backend, array, op, "out", dtype, (shape,))
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(out, torch.Tensor)
    expanded = (
        0 in array.strides
        and 0 not in shape
        and any(size > 1 and not stride for size, stride in zip(shape, array.strides, strict=True))
    )
    # A lazily negated tensor was borrowed as a copy, which the caller would never see.
    if not backend.writable(array) or expanded or (is_tensor and out.is_neg()):
        raise OperandError(
            f"cannot run {op}: out must be writable, and not an expanded or negated view"
        )
    if torch and is_tensor:
        # Autograd then refuses to use the values that it had saved there.
        torch.autograd.graph.increment_version(out)
    return array


def _check(
    backend: Backend, array: Array, op: str, name: str, dtype: str, shapes: Sequence[Shape]
) -> None:
    if (found := backend.dtype(array)) != dtype:
        raise OperandError(f"cannot run {op}: {name} is {found}, but must be {dtype}")
    if array.shape not in shapes:
        rule = f"{name} has shape {array.shape}, but must have {shapes[0]}"
        raise OperandError(f"cannot run {op}: {rule}")


def deliver(result: Array, out: Array) -> Array:
    """A runner may return an array of its own, in place of the NumPy array that it was given."""
    if out is None or result is out:
        return result
    out[...] = result
    return out


def form_of(given: Any) -> object:
    """All that decides whether an array needs checking and arranging, in one cheap value."""
    if type(given) is np.ndarray:
        return given.shape, given.strides, given.dtype, given.flags.aligned
    return given if given is None else False


@functools.lru_cache(4096)
def _dense_form(operand: Operand) -> object:
    return operand.shape, strides_of(operand), STORAGE[operand.dtype], True


def _nothing(*arrays: Array) -> Array:
    return arrays[-1]
