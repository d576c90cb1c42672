"""Profiles a stream of problems into the store, within a time budget."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DeviceError
from ...kernels.kernel import Kernel
from ...kernels.problems import Problem
from ..store.database import Store
from ..store.records import Timing, Timings, is_disturbed, times_of
from ..workloads.sampler import ProfilingTask
from .budgets import WORTH_TIMING, Rivalry
from .measure import contenders
from .worker import KernelFailure, Worker

PATIENCE_S = 60.0  # A first step may import a library or compile a kernel.
_MAX_SETUP_FAILURES = 3
_NOISY = 0.15  # The median spread of a problem's finalists.
_IMPLAUSIBLE = 4.0  # Times what the estimates lead one to expect.
_MAX_DISTURBED = 1000


@dataclass
class Progress:
    elapsed_s: float = 0.0
    problems: int = 0
    timings: int = 0
    failures: list[tuple[Problem, Timing]] = field(default_factory=list)
    passed_over: list[tuple[Problem, str]] = field(default_factory=list)
    out_of_time: bool = False
    discarded: int = 0
    """Problems whose timings were not stored, since other work competed for the processor."""
    disturbed: set[Problem] = field(default_factory=set)
    """Those that were stored all the same."""


class Guide:
    """Says how each problem is raced. This one gives every kernel its full time."""

    def shortlist(self, problem: Problem, kernels: list[Kernel[Any]]) -> list[Kernel[Any]]:
        return kernels

    def allowance_ms(self, problem: Problem) -> float:
        """As `measure` takes it."""
        return math.inf

    def retimes(self, problem: Problem) -> bool:
        """Whether its stored timings are to be replaced."""
        return False

    def needs(self, problem: Problem) -> bool:
        """Whether disturbed timings of it are better than none."""
        return True


class _Disturbed(NamedTuple):
    """A race that fell in a noisy spell."""

    task: ProfilingTask
    kernels: list[Kernel[Any]]
    noise: float


def profile(
    store: Store,
    device: Device,
    tasks: Iterable[ProfilingTask],
    budget_s: float,
    report: Callable[[Progress], None] = lambda progress: None,
    kernels: Sequence[Kernel[Any]] | None = None,
    patience_s: float = PATIENCE_S,
    worker: Worker | None = None,
    guide: Guide | None = None,
) -> Progress:
    """Times whatever the store lacks. Each problem is committed before the next begins, so a run
    that is interrupted in any way loses only the problem in hand.

    A problem that was timed in a noisy spell is timed once more, when one after it was calm.
    Timings that other work disturbed never replace stored ones.
    """
    guide = guide or Guide()
    if kernels is None:
        kernels = [k for k in registry.kernels_of(device.backend) if not k.missing()]
    with worker or Worker(device) as worker:
        run = _Run(store, device, worker, guide, budget_s, patience_s)
        stored = store.timings(device.name).current().rows
        disturbed: deque[_Disturbed] = deque(maxlen=_MAX_DISTURBED)
        for task in tasks:
            if run.out_of_time():
                break
            problem, afresh = task.problem, guide.retimes(task.problem)
            earlier = [] if afresh else stored.get(problem, [])
            if not (due := _due(problem, device, kernels, earlier, guide)):
                continue
            rows = run.measure(task, due)
            if flattered := _flattered(problem, device, kernels, earlier, rows):
                due = [k for k in due if k.name in times_of(rows)] + flattered
                rows = [row for row in rows if row.failure] + run.measure(task, due)
            if is_disturbed(rows) and (problem in stored or not guide.needs(problem)):
                run.progress.discarded += 1
                run.keep(task, [row for row in rows if row.failure])
                report(run.progress)
                continue
            run.keep(task, rows, alone=afresh)
            run.count(rows, earlier)
            stored[problem] = list({row.kernel: row for row in (*earlier, *rows)}.values())
            if (noise := run.noise(task, due, rows)) > _NOISY:
                timed = [k for k in due if k.name in times_of(rows)]
                disturbed.append(_Disturbed(task, timed, noise))
            elif disturbed and not run.out_of_time():
                task, due, noise = disturbed.pop()
                if run.noise(task, due, rows := run.measure(task, due)) < noise:
                    run.keep(task, rows)
            report(run.progress)
    return run.progress


def _due(
    problem: Problem,
    device: Device,
    kernels: Sequence[Kernel[Any]],
    earlier: Sequence[Timing],
    guide: Guide,
) -> list[Kernel[Any]]:
    """If any kernel is new, the old winners race again: times of different days compare badly."""
    if not problem.flops:
        return []
    usable = contenders(problem, device, kernels)
    wanted, rivalry = guide.shortlist(problem, usable), Rivalry(problem, device, usable)
    done, times = {row.kernel for row in earlier}, times_of(earlier)
    new = {kernel.name for kernel in wanted} - done
    # One that an earlier race skipped is no reason for another race, unless it now seems to win.
    if all(rivalry.is_outrun(name, times, margin=1) for name in new):
        return []
    racing = {name for name in new if not rivalry.is_outrun(name, times, WORTH_TIMING)}
    racing.update(rivalry.leaders(times), sorted(times, key=times.__getitem__)[:2])
    return [kernel for kernel in dict.fromkeys((*wanted, *usable)) if kernel.name in racing]


def _flattered(
    problem: Problem,
    device: Device,
    kernels: Sequence[Kernel[Any]],
    earlier: Sequence[Timing],
    rows: Sequence[Timing],
) -> list[Kernel[Any]]:
    """The kernels that did not race, and would win with the times of a faster day."""
    now = times_of(rows)
    then = {name: ms for name, ms in times_of(earlier).items() if name not in now}
    failed = {row.kernel for row in rows if row.failure}
    if not now or not then:
        return []
    usable = [k for k in contenders(problem, device, kernels) if k.name not in failed]
    pace = Rivalry(problem, device, usable).pace
    return [k for k in usable if k.name in then and then[k.name] < pace(k.name, now)]


class _Run:
    def __init__(
        self,
        store: Store,
        device: Device,
        worker: Worker,
        guide: Guide,
        budget_s: float,
        patience_s: float,
    ) -> None:
        self._store, self._device, self._worker, self._guide = store, device, worker, guide
        self._start, self._patience_s = time.monotonic(), patience_s
        self._deadline = self._start + budget_s
        self._setup_failures = 0
        self._slowdowns: deque[float] = deque(maxlen=100)
        self.progress = Progress()

    def out_of_time(self) -> bool:
        self.progress.out_of_time |= time.monotonic() >= self._deadline
        return self.progress.out_of_time

    def measure(self, task: ProfilingTask, kernels: list[Kernel[Any]]) -> list[Timing]:
        rows: list[Timing] = []
        try:
            limits = self._patience_s, self._deadline, self._guide.allowance_ms(task.problem)
            measure_around_failures(self._worker, task.problem, list(kernels), limits, rows)
            self._setup_failures = 0
        except TimeoutError:
            self.progress.out_of_time = True
        except KernelFailure as failure:
            self.progress.passed_over.append((task.problem, str(failure)))
            self._setup_failures += 1
            if self._setup_failures == _MAX_SETUP_FAILURES:
                raise DeviceError(f"cannot profile on {self._device.name}: {failure}") from failure
        self.progress.elapsed_s = time.monotonic() - self._start
        return rows

    def noise(self, task: ProfilingTask, kernels: list[Kernel[Any]], rows: list[Timing]) -> float:
        """The finalists' median spread. A spell can also slow every repeat alike, which shows only
        against the estimates: then it is how many times too slow the winner was."""
        if not (times := times_of(rows)):
            return 0
        if is_disturbed(rows):
            return math.inf
        estimate = min(kernel.estimate_ms(task.problem, self._device) for kernel in kernels)
        self._slowdowns.append(min(times.values()) / max(estimate, 1e-9))
        if (excess := self._slowdowns[-1] / statistics.median(self._slowdowns)) > _IMPLAUSIBLE:
            return excess
        return statistics.median([row.spread or 0 for row in rows if (row.repeats or 0) > 3] or [0])

    def keep(self, task: ProfilingTask, rows: list[Timing], alone: bool = False) -> None:
        if rows:
            networks = {task.problem: task.network} if task.network else {}
            self._store.add([Timings(self._device, {task.problem: rows}, networks)], True, alone)
            if is_disturbed(rows):
                self.progress.disturbed.add(task.problem)
            elif times_of(rows):
                self.progress.disturbed.discard(task.problem)
            self.progress.failures += [(task.problem, row) for row in rows if row.failure]

    def count(self, rows: list[Timing], earlier: list[Timing]) -> None:
        self.progress.problems += bool(rows)
        self.progress.timings += len({row.kernel for row in rows} - {row.kernel for row in earlier})


def measure_around_failures(
    worker: Worker,
    problem: Problem,
    kernels: list[Kernel[Any]],
    limits: tuple[float, float, float],
    rows: list[Timing],
) -> None:
    """Adds to `rows`, which keeps the failures even if this raises. `limits` are the worker's."""
    while kernels:
        try:
            rows += worker.measure(problem, kernels, *limits)
            return
        except KernelFailure as failure:
            if failure.index is None:
                raise
            culprit = kernels.pop(failure.index)
            rows.append(Timing(culprit.name, culprit.version, failure=str(failure)))
