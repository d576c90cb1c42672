"""Lets the selector race kernels inside a PyTorch model."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..kernels.constraints import Constraints
from ..kernels.problems import Problem
from ..selector.choosing.dispatch import default_selector
from ..selector.profiling import in_model
from . import _choosing, _devices
from ._program import forget_plans, interceptor
from ._steps import Step

Run = Callable[[], object]


def refine(run: Run, limits: Constraints) -> None:
    """`run` calls the model, whose layers then get new plans."""
    device, running = _devices.current_devices("cpu")
    selector = default_selector()
    # Times that PyTorch's fewer threads took are not stored under the name of the whole machine.
    keep = selector.record if running is device else selector.remember
    in_model.refine(TorchModel(run), selector, device, limits, keep)


@dataclasses.dataclass
class TorchModel:
    run: Run

    def problems(self) -> list[Problem]:
        found: list[Problem | None] = []

        def note(step: Step, *operands: Tensor) -> Tensor:
            found.append(_problem_of(step))
            return step(*operands)

        forget_plans()  # The last race may have changed the choices.
        _intercepted(self.run, note)
        return [problem for problem in dict.fromkeys(found) if problem]

    def timer(self, kernels: dict[Problem, str]) -> in_model.Timer:
        return _Entry(self.run, kernels).time


def _intercepted(run: Run, call: Callable[..., Tensor]) -> None:
    token = interceptor.set(call)
    try:
        run()
    finally:
        interceptor.reset(token)


def _problem_of(step: Step) -> Problem | None:
    """If one of the core's CPU kernels runs it, and not by a pin."""
    prepared = step.prepared
    if prepared and prepared.plan and prepared.choice and prepared.choice.source != "pinned":
        return prepared.plan.problem if in_model.is_native(prepared.plan.kernel) else None
    return None


@dataclasses.dataclass
class _Entry:
    """A kernel for each of some problems, and the steps that stand in for the model's own."""

    run: Run
    kernels: dict[Problem, str]
    _steps: dict[Step, Step] = dataclasses.field(default_factory=dict)
    _times: dict[Problem, list[float]] = dataclasses.field(default_factory=dict)

    def time(self) -> dict[Problem, float]:
        """The mean milliseconds of each problem's layers, in one call of the model."""
        self._times.clear()
        _intercepted(self.run, self._call)
        return {problem: statistics.fmean(times) for problem, times in self._times.items()}

    def _call(self, step: Step, *operands: Tensor) -> Tensor:
        problem = _problem_of(step)
        if problem is None or problem not in self.kernels:
            return step(*operands)
        if step not in self._steps:
            with _choosing.forcing(self.kernels[problem]):
                self._steps[step] = self._timed(step.twin(operands), problem)
        twin = self._steps[step]
        twin.aim(step.result)
        return twin(*operands)

    def _timed(self, step: Step, problem: Problem) -> Step:
        prepared, times = step.prepared, self._times
        if prepared and prepared.plan and prepared.plan.problem == problem:

            def run(*arrays: Any) -> None:
                start = time.perf_counter()
                prepared.run(*arrays)
                times.setdefault(problem, []).append((time.perf_counter() - start) * 1e3)

            step.prepared = prepared._replace(run=run)
        return step
