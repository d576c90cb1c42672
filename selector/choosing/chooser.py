"""Hands what is known of one device to the native ranking, and makes choices of its answers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import _native
from ...kernels import registry
from ...kernels.constraints import ANY_ERROR, DEFAULT, Constraints
from ...kernels.devices import Device
from ...kernels.errors import NoKernelError
from ...kernels.kernel import Kernel
from ...kernels.operations import OPERATIONS
from ...kernels.problems import Problem
from ..store.records import Timing
from .choice import Alternative, Choice
from .first_use import FAILED
from .frozen import Frozen
from .sources import warn
from .state import DeviceState, is_here


class Request(NamedTuple):
    constraints: Constraints = DEFAULT
    one_shot: bool = False
    """Whether preparing the weights counts as well."""
    vendor: bool = True
    """Whether vendor libraries may answer."""


class Facts(NamedTuple):
    """What is stored about one problem."""

    pins: Sequence[str] = ()
    """Most binding first."""
    denied: Sequence[str] = ()
    timings: Sequence[Timing] = ()


class Chooser:
    """Reads nothing but its own memory, from any number of threads.

    A request of None is the default one.
    """

    def __init__(self, state: DeviceState, frozen: Frozen | None) -> None:
        self.state, self.device = state, state.device
        self.cache: dict[object, Choice] = {}
        """Where the selector keeps answers. New timings replace it with an empty one, so an answer
        that another thread is still making goes into the old one, and is dropped with it."""
        self._frozen = frozen
        self._by_op = {op: _native_chooser(state, op) for op in OPERATIONS}
        self._warned: set[str] = set()
        self._facts = {problem: Facts(timings=rows) for problem, rows in state.timings.items()}
        pins = frozen.pins(self.device) if frozen else []
        for action, kernel, problem in (*state.rules, *pins):
            if problem is not None:
                facts = self._facts.get(problem, Facts())
                if action == "pin":
                    self._facts[problem] = facts._replace(pins=(kernel, *facts.pins))
                else:
                    self._facts[problem] = facts._replace(denied=(*facts.denied, kernel))

    def remember(self, problem: Problem, timings: Sequence[Timing]) -> None:
        facts, fresh = self._facts.get(problem, Facts()), {row.kernel for row in timings}
        rows = [*timings, *(row for row in facts.timings if row.kernel not in fresh)]
        self.state.timings[problem] = rows
        self._facts[problem] = facts._replace(timings=rows)
        self.cache = {}

    def choose(self, problem: Problem, request: Request | None) -> Choice:
        facts = self._facts.get(problem) if self._facts else None
        if self._frozen:
            self._check_plan_file(self._frozen, problem, request)
        if facts and not self.device.imported:
            self._check_stored(problem, facts)
        native, question = self._by_op[problem.op], (problem, request, facts)
        choice: Choice | None = native.choose(question)
        if choice is None:
            raise self._nothing_for(problem, dict(native.excluded(question)))
        return choice

    def explain(self, problem: Problem, request: Request | None) -> Choice:
        """With every kernel that may run as an alternative, and the reason against each other."""
        choice = self.choose(problem, request)
        native, question = self._by_op[problem.op], (problem, request, self._facts.get(problem))
        entries = native.entries(question)
        return dataclasses.replace(
            choice,
            alternatives=tuple(Alternative(k, ms) for k, ms, _ in entries if k != choice.kernel),
            excluded=dict(native.excluded(question)),
            sources={kernel: source for kernel, _, source in entries},
        )

    def _exclusion(self, kernel: str, problem: Problem, request: Request | None) -> str | None:
        question = (problem, request, self._facts.get(problem))
        return self._by_op[problem.op].exclusion(question, kernel)

    def _check_plan_file(self, frozen: Frozen, problem: Problem, request: Request | None) -> None:
        """Warns of a frozen kernel that is passed over, unless the caller's limits ask for that."""
        if (name := frozen.kernels.get(problem)) is None:
            return
        reason = None
        if not frozen.covers(self.device):
            # A select must not start a GPU's driver: the service makes it on its event loop.
            started = not self.device.imported and registry.backend(self.device.backend).started()
            if started and is_here(self.device):
                reason = f"it was frozen for {frozen.device.name}"
        elif self._exclusion(name, problem, request):
            reason = self._exclusion(name, problem, None)
        if reason:
            self._warn_once(name, f"the plan file's {name} on {self.device.name}: {reason}")

    def _check_stored(self, problem: Problem, facts: Facts) -> None:
        """Warns of a kernel that has been renamed since, and of a pinned one that cannot run."""
        kernels = registry.kernels(self.device.backend, problem.op)
        for name in (*facts.pins, *(row.kernel for row in facts.timings)):
            reason = None
            if (kernel := kernels.get(name)) is None:
                reason = _native.UNKNOWN_KERNEL
            elif name in facts.pins:
                reason = ANY_ERROR.exclusion(kernel, problem, self.device)
                reason = reason or _lacking(kernel, self.device)
            if reason:
                self._warn_once(name, f"what is stored for {name} on {self.device.name}: {reason}")

    def _warn_once(self, kernel: str, what: str) -> None:
        if kernel not in self._warned:
            self._warned.add(kernel)
            warn(f"passing over {what}")

    def _nothing_for(self, problem: Problem, excluded: dict[str, str]) -> NoKernelError:
        failed = f"cannot select for {problem} on {self.device.name}"
        if not excluded:
            if not self.device.imported:
                return NoKernelError(f"{failed}: no kernel computes {problem.op} there")
            return NoKernelError(
                f"{failed}: it has no {problem.op} model; `kernelpick train` makes one"
            )
        kernels = {} if self.device.imported else registry.kernels(self.device.backend, problem.op)

        def never_runs(name: str) -> bool:
            return name in kernels and bool(
                ANY_ERROR.exclusion(kernels[name], problem, self.device)
            )

        reasons = "; ".join(
            f"{name}: {excluded[name]}" for name in sorted(excluded, key=never_runs)[:3]
        )
        return NoKernelError(f"{failed}: all {len(excluded)} kernels are ruled out ({reasons})")


def _lacking(kernel: Kernel[Any], device: Device) -> str | None:
    """What this installation lacks to run it, which says nothing of another machine's GPU."""
    if failed := FAILED.get((device.name, kernel.name)):
        return failed
    missing = kernel.missing()
    return missing if missing and (device.backend == "cpu" or is_here(device)) else None


def _native_chooser(state: DeviceState, op: str) -> _native.Chooser:
    device, model = state.device, state.model_of(op)
    kernels = [] if device.imported else registry.kernels(device.backend, op).values()
    return _native.Chooser(
        device,
        [(kernel, _lacking(kernel, device) or "") for kernel in kernels],
        [rule.kernel for rule in state.rules if rule.action == "deny" and rule.problem is None],
        model.rankers[op].native if model else None,
        model.device if model else device,
        Choice,
    )
