"""Profiles a stream of problems into the store, within a time budget."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DeviceError
from ...kernels.kernel import Kernel
from ...kernels.problems import Problem
from ..store.database import Store
from ..store.records import Timing, Timings, times_of
from ..workloads.sampler import ProfilingTask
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


Shortlist = Callable[[Problem, list[Kernel[Any]]], list[Kernel[Any]]]


def profile(
    store: Store,
    device: Device,
    tasks: Iterable[ProfilingTask],
    budget_s: float,
    report: Callable[[Progress], None] = lambda progress: None,
    kernels: Sequence[Kernel[Any]] | None = None,
    patience_s: float = PATIENCE_S,
    worker: Worker | None = None,
    shortlist: Shortlist = lambda problem, kernels: kernels,
) -> Progress:
    """Times whatever the store lacks. Each problem is committed before the next begins, so a run
    that is interrupted in any way loses only the problem in hand.

    A problem that was timed in a noisy spell is timed once more, when one after it was calm.
    """
    if kernels is None:
        kernels = [k for k in registry.kernels_of(device.backend) if not k.missing()]
    with worker or Worker(device) as worker:
        run = _Run(store, device, worker, budget_s, patience_s)
        stored = store.timings(device.name).current().rows
        disturbed: deque[tuple[ProfilingTask, list[Kernel[Any]], float]] = deque(
            maxlen=_MAX_DISTURBED
        )
        for task in tasks:
            if run.out_of_time():
                break
            earlier = stored.setdefault(task.problem, [])
            if not (due := _due(task.problem, device, kernels, earlier, shortlist)):
                continue
            rows = run.measure(task, due)
            run.keep(task, rows)
            run.count(rows, earlier)
            earlier += rows
            if (noise := run.noise(task, due, rows)) > _NOISY:
                disturbed.append((task, [k for k in due if k.name in times_of(rows)], noise))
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
    shortlist: Shortlist,
) -> list[Kernel[Any]]:
    """If any kernel is new, the old winner races again: times of different days compare badly."""
    wanted = shortlist(problem, contenders(problem, device, kernels)) if problem.flops else []
    done, times = {row.kernel for row in earlier}, times_of(earlier)
    if all(kernel.name in done for kernel in wanted):
        return []
    winner = min(times, key=times.__getitem__, default=None)
    return [kernel for kernel in wanted if kernel.name not in done or kernel.name == winner]


class _Run:
    def __init__(
        self, store: Store, device: Device, worker: Worker, budget_s: float, patience_s: float
    ) -> None:
        self._store, self._device, self._worker = store, device, worker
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
            measure_around_failures(
                self._worker, task.problem, list(kernels), self._patience_s, self._deadline, rows
            )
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
        estimate = min(kernel.estimate_ms(task.problem, self._device) for kernel in kernels)
        self._slowdowns.append(min(times.values()) / max(estimate, 1e-9))
        if (excess := self._slowdowns[-1] / statistics.median(self._slowdowns)) > _IMPLAUSIBLE:
            return excess
        return statistics.median([row.spread or 0 for row in rows if (row.repeats or 0) > 2] or [0])

    def keep(self, task: ProfilingTask, rows: list[Timing]) -> None:
        if rows:
            networks = {task.problem: task.network} if task.network else {}
            self._store.add([Timings(self._device, {task.problem: rows}, networks)], replace=True)
            self.progress.failures += [(task.problem, row) for row in rows if row.failure]

    def count(self, rows: list[Timing], earlier: list[Timing]) -> None:
        self.progress.problems += bool(rows)
        self.progress.timings += len({row.kernel for row in rows} - {row.kernel for row in earlier})


def measure_around_failures(
    worker: Worker,
    problem: Problem,
    kernels: list[Kernel[Any]],
    patience_s: float,
    deadline: float,
    rows: list[Timing],
) -> None:
    """Adds to `rows`, which keeps the failures even if this raises."""
    while kernels:
        try:
            rows += worker.measure(problem, kernels, patience_s, deadline)
            return
        except KernelFailure as failure:
            if failure.index is None:
                raise
            culprit = kernels.pop(failure.index)
            rows.append(Timing(culprit.name, culprit.version, failure=str(failure)))
