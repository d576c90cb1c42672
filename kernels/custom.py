"""Users' own kernels: functions that are checked, timed and chosen like any other kernel."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _native
from . import registry
from .activations import activate
from .constraints import DEFAULT
from .devices import Device
from .dtypes import narrow, widen
from .errors import OperandError
from .fields import Fields
from .kernel import Array, Constants, Kernel, Runner
from .operations import OPERATIONS
from .problems import Problem

F = TypeVar("F", bound=Callable[..., Any])

_READER = Fields("register a kernel")
_NAME = re.compile(r"[a-z0-9_]{1,40}(\.[a-z0-9_]{1,40}){0,3}")
_HANDICAP = 2.0  # Untimed, it ranks behind the best built-in kernel, but not hopelessly so.


def register_kernel(
    name: str,
    op: str,
    *,
    backend: str = "cpu",
    version: int = 1,
    exact: bool = True,
    declines: Callable[[Any], str | None] | None = None,
    workspace: Callable[[Any], int] | None = None,
    error: Callable[[Any], float] | None = None,
) -> Callable[[F], F]:
    """A decorator that adds the kernel `BACKEND.custom.NAME`.

    It takes `prepare(problem)`, or `prepare(problem, weight)` if the operation has a weight. That
    returns a function of the other operands: `run(x)` for a convolution, and `run(a, b)` on arrays
    with three axes for a product. `run` returns the result, to which bias, residual and activation
    are applied. `declines`, `workspace` and `error` take a problem, and give the reason not to run
    it, bytes of scratch and a bound on relative error.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        _READER.reject(
            "name", name, "name must be lower-case letters, digits and _, joined by dots"
        )
    fields = {
        "op": _READER.one_of("op", op, OPERATIONS),
        "backend": _READER.one_of("backend", backend, registry.BACKENDS),
        "version": _READER.size("version", version, 1),
        "exact": _READER.flag("exact", exact),
    }
    hooks = {"declines": declines, "workspace": workspace, "error": error}
    for field, hook in hooks.items():
        if hook is not None and not callable(hook):
            _READER.reject(field, hook, f"{field} must be a function of the problem")

    def decorate(prepare: F) -> F:
        registry.register(CustomKernel(name, fields, prepare, hooks))
        return prepare

    return decorate


class CustomKernel(Kernel[Any]):
    family = "custom"
    dtypes = ("float32", "float64", "float16")  # NumPy and CuPy lack bfloat16.

    def __init__(
        self, name: str, fields: dict[str, Any], prepare: Callable[..., Any], hooks: dict[str, Any]
    ) -> None:
        self.__dict__.update(fields)
        super().__init__(name)
        self._prepare, self._hooks = prepare, hooks

    def declines(self, problem: Problem, device: Device) -> str | None:
        if beyond := OPERATIONS[problem.op].declines_users_kernels(problem):
            return beyond
        reason = self._hooks["declines"] and self._hooks["declines"](problem)
        return (
            (reason if isinstance(reason, str) else "it declines the problem") if reason else None
        )

    def workspace(self, problem: Problem, device: Device) -> int:
        return int(self._hooks["workspace"](problem)) if self._hooks["workspace"] else 0

    def error(self, problem: Problem) -> float:
        return (
            float(self._hooks["error"](problem)) if self._hooks["error"] else super().error(problem)
        )

    def estimate_ms(self, problem: Problem, device: Device) -> float:
        built_in = registry.backend(self.backend).kernels()
        usable = (k for k in built_in if not (k.missing() or DEFAULT.exclusion(k, problem, device)))
        return _HANDICAP * min((k.estimate_ms(problem, device) for k in usable), default=1.0)

    def prepare(self, problem: Problem, device: Device, constants: Constants) -> Runner:
        if self.backend == "cuda":
            from .cuda import users  # Loading that back end is left until it is used.

            return users.runner(self.name, self._prepare, problem, constants)
        weight, bias = (None if c is None else c.copy() for c in (constants.weight, constants.bias))
        backend, inputs = registry.backend(self.backend), problem.runner_inputs
        has_weight = any(operand.name == "weight" for operand in problem.operands)
        compute = self._prepare(problem, weight) if has_weight else self._prepare(problem)
        held = {
            each.name: backend.broadcast(weight, each.shape) for each in inputs if each.constant
        }
        if bias is not None:
            shape = [1] * len(problem.output)
            shape[OPERATIONS[problem.op].bias_axis] = -1
            bias = bias.reshape(shape)

        def run(*arrays: Array) -> Array:
            *given, result = arrays
            named = {each.name: array for each, array in zip(inputs, given, strict=True)} | held
            residual = named.pop("residual", None)
            made = backend.borrow(compute(*named.values()), f"the result of {self.name}")
            if made.shape != result.shape:
                raise OperandError(
                    f"cannot run {self.name}: it returned shape {made.shape}, not {result.shape}"
                )
            backend.copy(result, made)
            for addend in (bias, residual):
                if addend is not None:
                    result += addend
            if constants.activation:
                _activate(result, constants.activation, backend.dtype(result))
            return result

        return run


def _activate(result: Array, activation: str, dtype: str) -> None:
    if dtype != "float16":
        _native.activate(activation, dtype, result, result.size)
    else:
        result[...] = narrow(activate(widen(result), activation), dtype)
