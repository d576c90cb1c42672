"""A kernel of the C++ catalog, which describes itself there."""

import math
from collections.abc import Hashable
from typing import Any

from ... import _native
from .. import registry
from ..devices import Device
from ..kernel import Constants, Kernel
from ..problems import Problem


class NativeKernel(Kernel[Problem]):
    backend = "cpu"
    native: _native.CpuKernel

    def __init__(self, native: _native.CpuKernel) -> None:
        self.native = native
        for field in ("name", "op", "family", "version", "exact", "dtypes", "counterpart"):
            setattr(self, field, getattr(native, field))
        self.least_error = _native.least_error(native)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process finds it in its own catalog."""
        return registry.kernel, (self.name,)

    @property
    def packing(self) -> Hashable:
        return self.native.packing

    def arithmetic(self, problem: Problem) -> str:
        return self.native.arithmetic or super().arithmetic(problem)

    def declines(self, problem: Problem, device: Device) -> str | None:
        return self.native.declines(problem, device)

    def workspace(self, problem: Problem, device: Device) -> int:
        return math.ceil(self.native.workspace(problem, device))

    def error(self, problem: Problem) -> float:
        return self.native.error(problem)

    def estimate_ms(self, problem: Problem, device: Device) -> float:
        return self.native.estimate_ms(problem, device)

    def estimate_prepare_ms(self, problem: Problem, device: Device) -> float:
        return self.native.estimate_prepare_ms(problem, device)

    def prepare(self, problem: Problem, device: Device, constants: Constants) -> _native.Runner:
        weights = _native.Weights()
        if constants.shared is not None:
            form = self.native.weight_form(problem, device)
            weights = constants.shared.setdefault(form, weights)
        held = constants.weight, constants.bias, constants.activation
        return _native.plan(self.name, problem, device, *held, weights)
