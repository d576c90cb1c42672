"""Checks and times some kernels on one problem, in this process."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...kernels import registry
from ...kernels.backend import Stopwatch
from ...kernels.constraints import ANY_ERROR, DEFAULT
from ...kernels.devices import Device
from ...kernels.errors import DeviceError
from ...kernels.kernel import Kernel
from ...kernels.operations import make_plan
from ...kernels.problems import Problem
from ...kernels.strides import strides_of
from ..store.records import Timing
from . import race
from .budgets import WORTH_TIMING, Rivalry
from .trial import Trial

_FAVOURITES = 4  # By their estimates. Kernels in a narrower arithmetic have as many again.
_SAMPLE_MS = 0.2  # Shorter calls are timed several at once.
_MOST_CALLS = 32
_SELF_WARMING_MS = 4.0  # A call this long hides what the kernel before it left in the caches.
_BRISK_WARMING_MS = 1.0  # In a brisk race, the checked call is the only warm-up of a longer one.
_BRISK_FAVOURITES = 2
HOPELESS = 6.0  # Times the best estimate of a kernel's rivals.


def contenders(
    problem: Problem, device: Device, kernels: Iterable[Kernel[Any]]
) -> list[Kernel[Any]]:
    """The kernels that are worth timing, most promising first.

    The best exact kernel and the best vendor kernel always are: callers and reports ask for them.
    """
    usable = [k for k in kernels if not ANY_ERROR.exclusion(k, problem, device)]
    estimates = {kernel.name: kernel.estimate_ms(problem, device) for kernel in usable}
    usable.sort(key=lambda kernel: estimates[kernel.name])
    allowed = [k for k in usable if not DEFAULT.exclusion(k, problem, device)] or usable
    kept = [k for k in allowed if k.exact][:1] + [k for k in allowed if k.family == "vendor"][:1]
    pace = Rivalry(problem, device, usable).pace
    return [
        k for k in usable if k in kept or estimates[k.name] <= HOPELESS * pace(k.name, estimates)
    ]


@dataclass(eq=False)
class _Entrant:
    kernel: Kernel[Any]
    record: Timing
    stopwatch: Stopwatch | None = None
    """None once the kernel is out for good, which frees its plan."""
    repeats: dict[int, float] = field(default_factory=dict)

    def sample(self, turn: int, brisk: bool = False) -> None:
        assert self.stopwatch
        fastest = min(self.repeats.values(), default=None)
        if fastest is None:
            # One stall must not put a kernel out of the race, so the warm-up may count instead.
            fastest = self.stopwatch(1)
            if not brisk or fastest < _BRISK_WARMING_MS:
                fastest = min(fastest, self.stopwatch(1))
            self.repeats[turn] = fastest
            if fastest >= _SAMPLE_MS:
                return
        elif fastest < _SELF_WARMING_MS:
            self.stopwatch(1)
        calls = min(_MOST_CALLS, math.ceil(_SAMPLE_MS / max(fastest, 1e-3)))
        self.repeats[turn] = self.stopwatch(calls)

    def result(self, time_ms: float | None) -> Timing:
        if time_ms is None:
            return self.record
        low, middle, high = np.percentile(list(self.repeats.values()), (25, 50, 75))
        return self.record._replace(
            time_ms=rounded(time_ms, 5),
            spread=rounded((high - low) / middle, 2) if len(self.repeats) > 1 else None,
            repeats=len(self.repeats),
        )


def measure(
    problem: Problem,
    device: Device,
    kernels: Sequence[Kernel[Any]],
    announce: Callable[[int], None] = lambda index: None,
    skip_outrun: bool = False,
    allowance_ms: float = math.inf,
) -> list[Timing]:
    """A timing for each kernel, of the plan's call as a user makes it. The likeliest come first.

    `announce` gets a kernel's index before that kernel runs. Raises DeviceError if one leaves the
    device unusable. With `skip_outrun`, a kernel gets no timing if its counterpart's shows that it
    would lose. With an allowance the race is brisk: once that is spent, it ends as soon as it may.
    """
    began, brisk = time.perf_counter(), math.isfinite(allowance_ms)
    favoured = _BRISK_FAVOURITES if brisk else _FAVOURITES
    backend, trial = registry.backend(device.backend), Trial(problem)
    operands = [backend.upload(array) for array in trial.operands]
    weight, bias = (None if c is None else backend.upload(c) for c in (trial.weight, trial.bias))
    out = backend.empty(problem.output, strides_of(problem.result), problem.result.dtype)
    poison = backend.broadcast(backend.upload(trial.nan()), problem.output)
    entrants = [
        _Entrant(k, Timing(k.name, k.version, None, k.workspace(problem, device))) for k in kernels
    ]
    rivalry = Rivalry(problem, device, kernels)
    plain = [index for index, kernel in enumerate(kernels) if not kernel.counterpart]
    narrow = [index for index, kernel in enumerate(kernels) if kernel.counterpart]
    favourites = set(plain[:favoured])

    def enter(entrant: _Entrant) -> None:
        start = time.perf_counter()
        plan = make_plan(entrant.kernel, problem, device, weight, bias)
        prepare_ms = rounded((time.perf_counter() - start) * 1e3, 3)
        backend.copy(out, poison)
        plan(*operands, out=out)
        error, failure = trial.verdict(backend.download(out), entrant.kernel.error(problem))
        entrant.record = entrant.record._replace(
            error=error and rounded(error, 2), prepare_ms=prepare_ms, failure=failure
        )
        if not failure:
            entrant.stopwatch = backend.stopwatch(plan, operands)
            entrant.sample(0, brisk)

    def attempt(index: int, step: Callable[[_Entrant], None]) -> None:
        entrant = entrants[index]
        announce(index)
        try:
            step(entrant)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}".splitlines()[0][:300]
            if not backend.healthy():
                raise DeviceError(failure) from error
            entrant.record = entrant.record._replace(failure=failure)
            entrant.stopwatch = None
            entrant.repeats.clear()

    def standings() -> dict[str, float]:
        return race.standings({e.kernel.name: e.repeats for e in entrants if e.repeats})

    def within(margin: float) -> list[int]:
        times = standings()

        def stays(index: int) -> bool:
            name, repeats = kernels[index].name, entrants[index].repeats
            limit = margin * rivalry.pace(name, times)
            return race.stays(repeats, times[name], limit, index in favourites)

        return [index for index, e in enumerate(entrants) if e.stopwatch and stays(index)]

    def is_decided(racing: list[int], margin: float) -> bool:
        """Whether only the winners of different budgets are left, and they are far apart."""
        times, names = standings(), {kernels[index].name for index in racing}
        gaps = itertools.pairwise(sorted(times[name] for name in names))
        return names <= rivalry.leaders(times) and all(slow > margin * fast for fast, slow in gaps)

    def join(index: int) -> None:
        attempt(index, enter)
        for hopeless in set(range(len(entrants))) - set(within(race.FIRST_MARGIN)):
            entrants[hopeless].stopwatch = None

    backend.precompile(problem, device, kernels)
    for index in plain:
        join(index)
    times = standings()
    narrow.sort(key=lambda index: rivalry.inferred_ms(kernels[index].name, times) or math.inf)
    favourites.update(narrow[:favoured])
    for index in narrow:
        if not (skip_outrun and rivalry.is_outrun(kernels[index].name, standings(), WORTH_TIMING)):
            join(index)
    for turn, margin in race.rounds({e: e.repeats for e in entrants}):
        spent_ms = (time.perf_counter() - began) * 1e3
        if brisk and race.may_end_briskly(turn, standings(), spent_ms > allowance_ms):
            break
        racing = within(margin)
        if turn > (2 if brisk else 3) and (len(racing) < 2 or is_decided(racing, margin)):
            break
        for index in racing[:: -1 if turn % 2 else 1]:
            attempt(index, functools.partial(_Entrant.sample, turn=turn))
    times = standings()
    return [e.result(times.get(e.kernel.name)) for e in entrants if e.repeats or e.record.failure]


def rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
