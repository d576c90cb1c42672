"""Fits problems and races to the time that a tune has."""

import itertools
import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...kernels.problems import Problem

_PROBLEMS_A_MINUTE = 280  # A longer tune takes larger problems as well as more.
_SLOW_CORE_S = 0.007
_GROWTH = 0.75
_LAG = 8  # So many problems behind or ahead of time halve or double their size.
_USUAL_SIZE, _LEAST_SIZE, _MOST_SIZE = 0.3, 1 / 32, 16


def slowness() -> float:
    """How long this interpreter now takes over its work, where a slow server core has 1."""
    seconds = timeit.repeat(lambda: sorted({n * n % 1009: n for n in range(5000)}), number=8)
    return min(max(statistics.median(seconds) / _SLOW_CORE_S, 0.2), 2.0)


class Effort(NamedTuple):
    """How thoroughly a problem is raced."""

    width: int
    """About how many kernels take part."""
    calls: int
    """About how often each runs."""
    allowance_ms: float
    """After this long, a race takes no further repeats than it must."""


THOROUGH = Effort(24, 8, math.inf)
BRISK = Effort(5, 6, 80.0)
SPARING = Effort(2, 3, 0.0)


class SamplePace:
    """Says how large the sampler's problems may be, if enough are to be timed by the deadline."""

    def __init__(self, deadline: float) -> None:
        self._start = time.monotonic()
        self._seconds = max(deadline - self._start, 1e-3)
        self._wanted = _PROBLEMS_A_MINUTE * min(minutes := self._seconds / 50, minutes**_GROWTH)
        self._usual = _USUAL_SIZE * min(minutes, 1)  # One large problem could fill a short tune.
        self.done = 0

    def size(self) -> float:
        """As a multiple of the size that the sampler usually draws."""
        ahead = self.done - self._wanted * (time.monotonic() - self._start) / self._seconds
        return min(max(self._usual * math.exp2(min(ahead / _LAG, 30)), _LEAST_SIZE), _MOST_SIZE)


class WorkloadPace:
    """Shares the time until `deadline` among problems whose calls take about `ms` each."""

    def __init__(self, ms: Callable[[Problem], float], deadline: float) -> None:
        self._ms, self._deadline = ms, deadline
        self._expected = self._taken = 3.0  # Seconds, so far. They start as if some had agreed.

    def seconds(self, problem: Problem, effort: Effort) -> float:
        """Of the calls, and of making the operands and checking each result."""
        megabytes = problem.nbytes / 1e6
        each = 1.4 * effort.calls * self._ms(problem) + 2 * megabytes + 8
        return ((effort.width + 1) * each + 6 * megabytes) / 1e3 * self._taken / self._expected

    def left(self) -> float:
        return self._deadline - time.monotonic()

    def fits(self, problems: Sequence[Problem], effort: Effort) -> bool:
        totals, left = itertools.accumulate(self.seconds(p, effort) for p in problems), self.left()
        return all(total <= left for total in totals)

    def effort(self, problems: Sequence[Problem]) -> Effort | None:
        """For the first of those that remain. None if it cannot end in time."""
        share = self.left() / len(problems)
        for effort in (THOROUGH, BRISK):
            if self.seconds(problems[0], effort) <= share or self.fits(problems, effort):
                return effort
        return SPARING if self.seconds(problems[0], SPARING) <= 2 * self.left() else None

    def took(self, problem: Problem, effort: Effort, seconds: float) -> None:
        expected = self.seconds(problem, effort) * self._expected / self._taken
        self._expected += expected
        self._taken += min(seconds, 5 * expected)  # The first may also import a library.
