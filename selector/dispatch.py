"""Answers from a pin, a measurement, a model or an estimate: the first with a kernel to offer."""

import functools
from pathlib import Path

from ..kernels import registry
from ..kernels.constraints import DEFAULT, Constraints
from ..kernels.devices import Device
from ..kernels.errors import DeviceError, NoKernelError
from ..kernels.problems import Problem
from .choice import Alternative, Choice


class Selector:
    def __init__(self, location: str | Path | None = None) -> None:
        self._location = location

    def reload(self) -> None:
        """Takes up what has been stored since."""

    def device(self, device: Device | str | None = None) -> Device:
        if isinstance(device, Device):
            return device
        if device is None or device in registry.BACKENDS:
            return registry.backend(device or "cpu").device()
        for known in self.devices():
            if known.name == device:
                return known
        raise DeviceError(f"there is no device named {device!r:.100}")

    def devices(self) -> list[Device]:
        described = [d for name in registry.BACKENDS for d in registry.backend(name).described()]
        return [self.device(), *described]

    def select(
        self,
        problem: Problem,
        device: Device | str | None = None,
        constraints: Constraints = DEFAULT,
        *,
        one_shot: bool = False,
        vendor: bool = True,
        explain: bool = False,
    ) -> Choice:
        where, ranked, excluded = self.device(device), [], {}
        for name, kernel in registry.kernels(where.backend, problem.op).items():
            if reason := kernel.missing() or constraints.exclusion(kernel, problem, where):
                excluded[name] = reason
            elif vendor or kernel.family != "vendor":
                extra = kernel.estimate_prepare_ms(problem, where) if one_shot else 0
                ranked.append((kernel.estimate_ms(problem, where) + extra, name))
        if not ranked:
            raise NoKernelError(f"cannot select for {problem}: every kernel is ruled out")
        (ms, name), *rest = sorted(ranked)
        others = tuple(Alternative(name, ms) for ms, name in rest[:4])
        return Choice(
            name, "heuristic", ms, others, where.name, excluded=excluded if explain else None
        )


@functools.cache
def default_selector() -> Selector:
    """The process's own. `default_selector.cache_clear()` makes the next call start afresh."""
    return Selector()
