"""Checks and times some kernels on one problem, in this process."""

import math
import statistics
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
from ...kernels.plans import make_plan
from ...kernels.problems import Problem
from ...kernels.strides import dense_strides
from ..store.records import Timing
from .trial import Trial

# A kernel leaves the race once its best repeat is this many times the leader's median: after one
# round, after two, and so on. The last figure ends the race.
_DROP_AT = (2.5, 1.5, 1.25, 1.15, 1.1, 1.1, 0.0)
_STALL_MS = 5.0
_SAMPLE_MS = 0.2  # Shorter calls are timed several at once.
_SELF_WARMING_MS = 4.0  # A call this long hides what the kernel before it left in the caches.
HOPELESS = 6.0  # Times the best estimate.


def contenders(
    problem: Problem, device: Device, kernels: Iterable[Kernel[Any]]
) -> list[Kernel[Any]]:
    """The kernels that are worth timing, most promising first.

    The best exact kernel and the best vendor kernel always are: callers and reports ask for them.
    """
    usable = [k for k in kernels if not ANY_ERROR.exclusion(k, problem, device)]
    estimates = {kernel: kernel.estimate_ms(problem, device) for kernel in usable}
    usable.sort(key=estimates.__getitem__)
    allowed = [k for k in usable if not DEFAULT.exclusion(k, problem, device)] or usable
    kept = [k for k in allowed if k.exact][:1] + [k for k in allowed if k.family == "vendor"][:1]
    return [k for k in usable if k in kept or estimates[k] <= HOPELESS * estimates[allowed[0]]]


@dataclass
class _Entrant:
    kernel: Kernel[Any]
    record: Timing
    stopwatch: Stopwatch | None = None
    """None once the kernel is out of the race, which frees its plan."""
    samples: list[float] = field(default_factory=list)

    def sample(self) -> None:
        assert self.stopwatch
        if not self.samples:
            first = self.stopwatch(1)
            if first >= _SAMPLE_MS:
                self.samples.append(first)
                return
        elif (first := min(self.samples)) < _SELF_WARMING_MS:
            self.stopwatch(1)
        self.samples.append(self.stopwatch(math.ceil(_SAMPLE_MS / max(first, 1e-3))))

    def doubt_ms(self) -> float:
        """A stall of the host can spoil one repeat, so short ones get a second chance."""
        return _STALL_MS if len(self.samples) == 1 else 0.0

    def result(self) -> Timing:
        if self.record.failure:
            return self.record
        low, high = np.percentile(self.samples, (25, 75))
        median = statistics.median_low(self.samples)  # Noise only ever adds time.
        return self.record._replace(
            time_ms=_rounded(median, 5),
            spread=_rounded((high - low) / median, 2) if len(self.samples) > 1 else None,
            repeats=len(self.samples),
        )


def measure(
    problem: Problem,
    device: Device,
    kernels: Sequence[Kernel[Any]],
    announce: Callable[[int], None] = lambda index: None,
) -> list[Timing]:
    """A timing for each kernel, of the plan's call as a user makes it.

    Repeats are interleaved, so that a noisy spell falls on all kernels alike. `announce` gets a
    kernel's index before that kernel runs. Raises DeviceError if one leaves the device unusable.
    """
    backend, trial = registry.backend(device.backend), Trial(problem)
    operands = [backend.upload(array) for array in trial.operands]
    weight, bias = (None if c is None else backend.upload(c) for c in (trial.weight, trial.bias))
    strides = dense_strides(
        problem.output, operands[0].itemsize, getattr(problem, "layout", "nchw")
    )
    out = backend.empty(problem.output, strides, problem.dtype)
    poison = backend.broadcast(backend.upload(trial.nan()), problem.output)
    entrants = [
        _Entrant(k, Timing(k.name, k.version, None, k.workspace(problem, device))) for k in kernels
    ]
    # Kernels that need a wider error budget do not set the pace for those that do not.
    pacers = [e for e in entrants if not DEFAULT.exclusion(e.kernel, problem, device)] or entrants

    def enter(entrant: _Entrant) -> None:
        start = time.perf_counter()
        plan = make_plan(entrant.kernel, problem, device, weight, bias)
        prepare_ms = _rounded((time.perf_counter() - start) * 1e3, 3)
        backend.copy(out, poison)
        plan(*operands, out=out)
        error, failure = trial.verdict(backend.download(out), entrant.kernel.error(problem))
        entrant.record = entrant.record._replace(
            error=error and _rounded(error, 2), prepare_ms=prepare_ms, failure=failure
        )
        if not failure:
            entrant.stopwatch = backend.stopwatch(plan, operands)
            entrant.stopwatch(1)
            entrant.sample()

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
            entrant.stopwatch, entrant.samples = None, []

    def drop(factor: float) -> None:
        lead = min(
            (statistics.median_low(e.samples) for e in pacers if e.samples), default=math.inf
        )
        for entrant in entrants:
            if entrant.samples and min(entrant.samples) > factor * lead + entrant.doubt_ms():
                entrant.stopwatch = None

    for index in range(len(entrants)):
        attempt(index, enter)
        drop(_DROP_AT[0])
    for turn, factor in enumerate(_DROP_AT[1:]):
        racing = [index for index, entrant in enumerate(entrants) if entrant.stopwatch]
        if turn > 1 and len(racing) < 2:
            break
        for index in racing[:: -1 if turn % 2 == 0 else 1]:
            attempt(index, _Entrant.sample)
        drop(factor)
    return [entrant.result() for entrant in entrants]


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
