"""Races each layer's best few kernels inside the running model, and gives the selector the times.

There a layer finds the caches as the layers before it leave them, which scratch data cannot show.
"""

import contextlib
import dataclasses
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..kernels import registry
from ..kernels.constraints import Constraints
from ..kernels.devices import Device
from ..kernels.errors import NoKernelError
from ..kernels.problems import Problem
from ..selector.choosing.dispatch import default_selector
from ..selector.store.records import Timing
from . import _choosing, _devices
from ._program import forget_plans, interceptor
from ._steps import Step

_RIVALS = 4
_HOPELESS = 1.6  # A kernel that is predicted to take so many times the pick's time is not tried.
_PAIRS = 7

Run = Callable[[], object]


def refine(run: Run, limits: Constraints) -> None:
    """`run` calls the model, whose layers then get new plans."""
    device, running = _devices.current_devices("cpu")
    selector = default_selector()
    # Times that PyTorch's fewer threads took are not stored under the name of the whole machine.
    keep = selector.record if running is device else selector.remember
    raced: dict[Problem, set[str]] = defaultdict(set)
    while True:
        # A kernel may now lead by an older timing alone, and must then take its turn too.
        fields = {
            problem: _field(problem, device, limits, raced[problem])
            for problem in _problems(run)
            if selector.select(problem, device, limits).kernel not in raced[problem]
        }
        if not (fields := {problem: names for problem, names in fields.items() if names[1:]}):
            return
        for problem, timings in _race(run, fields, running).items():
            keep(device, problem, timings)
        for problem, names in fields.items():
            raced[problem].update(names)
        forget_plans()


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
        return prepared.plan.problem if _is_ours(prepared.plan.kernel) else None
    return None


def _is_ours(kernel: str) -> bool:
    return bool(registry.kernel(kernel).native)


def _problems(run: Run) -> list[Problem]:
    found: list[Problem | None] = []

    def note(step: Step, *operands: Tensor) -> Tensor:
        found.append(_problem_of(step))
        return step(*operands)

    _intercepted(run, note)
    return [problem for problem in dict.fromkeys(found) if problem]


def _field(problem: Problem, device: Device, limits: Constraints, raced: set[str]) -> list[str]:
    """The pick, its nearest rivals, and the winner of any race so far."""
    select = default_selector().select
    choice = select(problem, device, limits, explain=True)
    if not _is_ours(choice.kernel):
        return []
    limit = _HOPELESS * (choice.predicted_ms or 0)
    near = [name for name, ms in choice.alternatives if ms and ms <= limit and _is_ours(name)]
    winner = [name for name, _ in choice.alternatives if name in raced][:1]
    names = [choice.kernel, *[name for name in near if name not in raced][:_RIVALS], *winner]
    # The times will answer callers without limits too, so their kernel must take part.
    with contextlib.suppress(NoKernelError):
        names.append(select(problem, device, vendor=False).kernel)
    return [name for name in dict.fromkeys(names) if _is_ours(name)]


def _race(
    run: Run, fields: Mapping[Problem, list[str]], device: Device
) -> dict[Problem, list[Timing]]:
    """One rival at a time takes turns with the pick, so that few forms of the weights are held."""
    picks = _Entry({problem: names[0] for problem, names in fields.items()})
    ratios: dict[Problem, dict[str, list[float]]] = {
        p: {names[0]: [1.0]} for p, names in fields.items()
    }
    own_ms: dict[Problem, list[float]] = defaultdict(list)
    picks.time(run)
    for place in range(1, max(map(len, fields.values()))):
        rivals = _Entry({p: names[place] for p, names in fields.items() if names[place:]})
        rivals.time(run)  # This call plans them.
        for _ in range(_PAIRS):
            ours, theirs = picks.time(run), rivals.time(run)
            for problem in ours.keys() & theirs.keys():
                own_ms[problem].append(ours[problem])
                ratio = theirs[problem] / ours[problem]
                ratios[problem].setdefault(rivals.kernels[problem], []).append(ratio)
    return {p: list(_timings(p, own_ms[p], ratios[p], device)) for p in own_ms}


def _timings(
    problem: Problem, own_ms: list[float], ratios: Mapping[str, list[float]], device: Device
) -> Iterator[Timing]:
    """The machine's speed drifts, so a rival's time is taken relative to the pick's beside it."""
    for name, each in ratios.items():
        kernel, time_ms = registry.kernel(name), statistics.median(own_ms) * statistics.median(each)
        workspace = kernel.workspace(problem, device)
        yield Timing(name, kernel.version, time_ms, workspace, repeats=_PAIRS)


@dataclasses.dataclass
class _Entry:
    """A kernel for each of some problems, and the steps that stand in for the model's own."""

    kernels: dict[Problem, str]
    _steps: dict[Step, Step] = dataclasses.field(default_factory=dict)
    _times: dict[Problem, list[float]] = dataclasses.field(default_factory=dict)

    def time(self, run: Run) -> dict[Problem, float]:
        """The mean milliseconds of each problem's layers, in one call of the model."""
        self._times.clear()
        _intercepted(run, self._call)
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
