"""Races each layer's best few kernels inside a running model, and gives the selector the times.

There a layer finds the caches as the layers before it leave them, which scratch data cannot show.
"""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from ...kernels import registry
from ...kernels.constraints import Constraints
from ...kernels.devices import Device
from ...kernels.errors import NoKernelError
from ...kernels.problems import Problem
from ..choosing.dispatch import Selector
from ..store.records import Timing

_RIVALS = 4
_HOPELESS = 1.6  # A kernel that is predicted to take so many times the pick's time is not tried.
_PAIRS = 7

Timer = Callable[[], Mapping[Problem, float]]
"""Calls the model once, and gives the mean milliseconds of each problem's layers."""

Keep = Callable[[Device, Problem, list[Timing]], None]


class RunningModel(Protocol):
    def problems(self) -> Iterable[Problem]:
        """Those that it runs with the selector's present choices, but for the pinned ones."""

    def timer(self, kernels: dict[Problem, str]) -> Timer:
        """For a form of the model that runs those kernels. It times only their problems."""


def refine(
    model: RunningModel, selector: Selector, device: Device, limits: Constraints, keep: Keep
) -> None:
    """`keep` is the selector's `record` or `remember`."""
    raced: dict[Problem, set[str]] = defaultdict(set)
    while True:
        # A kernel may now lead by an older timing alone, and must then take its turn too.
        fields = {
            problem: _field(selector, problem, device, limits, raced[problem])
            for problem in model.problems()
            if selector.select(problem, device, limits).kernel not in raced[problem]
        }
        if not (fields := {problem: names for problem, names in fields.items() if names[1:]}):
            return
        for problem, timings in race(model, fields, device).items():
            keep(device, problem, timings)
        for problem, names in fields.items():
            raced[problem].update(names)


def is_native(kernel: str) -> bool:
    return bool(registry.kernel(kernel).native)


def _field(
    selector: Selector, problem: Problem, device: Device, limits: Constraints, raced: set[str]
) -> list[str]:
    """The pick, its nearest rivals, and the winner of any race so far."""
    choice = selector.select(problem, device, limits, explain=True)
    limit = _HOPELESS * (choice.predicted_ms or 0)
    near = [name for name, ms in choice.alternatives if ms and ms <= limit and is_native(name)]
    winner = [name for name, _ in choice.alternatives if name in raced][:1]
    names = [choice.kernel, *[name for name in near if name not in raced][:_RIVALS], *winner]
    # The times will answer callers without limits too, so their kernel must take part.
    with contextlib.suppress(NoKernelError):
        names.append(selector.select(problem, device, vendor=False).kernel)
    return [name for name in dict.fromkeys(names) if is_native(name)]


def race(
    model: RunningModel, fields: Mapping[Problem, list[str]], device: Device
) -> dict[Problem, list[Timing]]:
    """One rival at a time takes turns with the pick, so that few forms of the weights are held."""
    picks = model.timer({problem: names[0] for problem, names in fields.items()})
    ratios = {problem: {names[0]: [1.0]} for problem, names in fields.items()}
    own_ms: dict[Problem, list[float]] = defaultdict(list)
    picks()
    for place in range(1, max(map(len, fields.values()))):
        kernels = {problem: names[place] for problem, names in fields.items() if names[place:]}
        rivals = model.timer(kernels)
        rivals()  # This call plans them.
        for _ in range(_PAIRS):
            ours, theirs = picks(), rivals()
            for problem in ours.keys() & theirs.keys():
                own_ms[problem].append(ours[problem])
                ratio = theirs[problem] / ours[problem]
                ratios[problem].setdefault(kernels[problem], []).append(ratio)
    return {p: list(_timings(p, own_ms[p], ratios[p], device)) for p in own_ms}


def _timings(
    problem: Problem, own_ms: list[float], ratios: Mapping[str, list[float]], device: Device
) -> Iterator[Timing]:
    """The machine's speed drifts, so a rival's time is taken relative to the pick's beside it."""
    for name, each in ratios.items():
        kernel, time_ms = registry.kernel(name), statistics.median(own_ms) * statistics.median(each)
        workspace = kernel.workspace(problem, device)
        yield Timing(name, kernel.version, time_ms, workspace, repeats=_PAIRS)
