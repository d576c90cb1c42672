"""Users' own kernels: functions that are checked, timed and chosen like any other kernel."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from . import registry
from .activations import activate
from .backend import Backend
from .constraints import DEFAULT
from .cpu import _native
from .cpu.native_kernel import ACTIVATION_CODES, DTYPE_CODES
from .devices import Device
from .dtypes import narrow, widen
from .errors import OperandError
from .fields import Fields
from .kernel import Array, Constants, Kernel, Runner
from .operations import OPERATIONS, Conv2d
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

    It takes `prepare(problem, weight)`, which returns `run(x)` for a convolution. For a product it
    takes `prepare(problem)`, which returns `run(a, b)` on arrays with three axes. `run` returns the
    result; bias, activation and pooling are added to it. `declines`, `workspace` and `error` take
    a problem, and give the reason not to run it, bytes of scratch and a bound on relative error.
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

    def __init__(
        self, name: str, fields: dict[str, Any], prepare: Callable[..., Any], hooks: dict[str, Any]
    ) -> None:
        self.__dict__.update(fields)
        super().__init__(name)
        self._prepare, self._hooks = prepare, hooks

    def declines(self, problem: Problem, device: Device) -> str | None:
        if isinstance(problem, Conv2d) and problem.max_pool:
            return "it cannot pool"
        if problem.dtype == "bfloat16":
            return "a user's kernel cannot take bfloat16, which NumPy and CuPy lack"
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
        weight, bias = (None if c is None else c.copy() for c in (constants.weight, constants.bias))
        backend, is_conv = registry.backend(self.backend), isinstance(problem, Conv2d)
        compute = self._prepare(problem, weight) if is_conv else self._prepare(problem)
        if is_conv and bias is not None:
            bias = bias[:, None, None]
        elif not is_conv and weight is not None:
            weight = backend.broadcast(weight, (problem.output[0], *weight.shape[1:]))

        def run(first: Array, second: Array, result: Array) -> Array:
            made = (
                compute(first) if is_conv else compute(first, weight if second is None else second)
            )
            made = backend.borrow(made, f"the result of {self.name}")
            if made.shape != result.shape:
                raise OperandError(
                    f"cannot run {self.name}: it returned shape {made.shape}, not {result.shape}"
                )
            backend.copy(result, made)
            for addend in (bias, second if is_conv else None):
                if addend is not None:
                    result += addend
            if constants.activation:
                _activate(backend, result, constants.activation, problem.dtype)
            return result

        return run


def _activate(backend: Backend, result: Array, activation: str, dtype: str) -> None:
    if backend.name == "cpu" and dtype != "float16":
        _native.activate(ACTIVATION_CODES[activation], DTYPE_CODES[dtype], result, result.size)
    else:
        values = activate(widen(backend.download(result)), activation)
        backend.copy(result, backend.upload(narrow(values, dtype)))
