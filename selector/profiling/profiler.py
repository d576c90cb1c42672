"""Profiles a stream of problems into the store, within a time budget."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DeviceError
from ...kernels.kernel import Kernel
from ...kernels.problems import Problem
from ..store.database import Store
from ..store.records import Timing, Timings
from ..workloads.sampler import Task
from .measure import contenders
from .worker import KernelFailure, Worker

PATIENCE_S = 60.0  # A first step may import a library or compile a kernel.
_MAX_SETUP_FAILURES = 3


@dataclass
class Progress:
    elapsed_s: float = 0.0
    problems: int = 0
    timings: int = 0
    failures: list[tuple[Problem, Timing]] = field(default_factory=list)
    passed_over: list[tuple[Problem, str]] = field(default_factory=list)
    out_of_time: bool = False


def profile(
    store: Store,
    device: Device,
    tasks: Iterable[Task],
    budget_s: float,
    report: Callable[[Progress], None] = lambda progress: None,
    kernels: Sequence[Kernel[Any]] | None = None,
    patience_s: float = PATIENCE_S,
    worker: Worker | None = None,
) -> Progress:
    """Times whatever the store lacks. Each problem is committed before the next begins, so a run
    that is interrupted in any way loses only the problem in hand.
    """
    start, progress = time.monotonic(), Progress()
    deadline = start + budget_s
    if kernels is None:
        kernels = [k for k in registry.kernels_of(device.backend) if not k.missing()]
    stored = store.timings(device.name).rows
    setup_failures = 0
    with worker or Worker(device) as worker:
        for problem, network in tasks:
            if time.monotonic() >= deadline:
                progress.out_of_time = True
                break
            done = {row[:2] for row in stored.get(problem, ())}
            due = [
                k for k in contenders(problem, device, kernels) if (k.name, k.version) not in done
            ]
            if not due or not problem.flops:
                continue
            rows: list[Timing] = []
            try:
                measure_around_failures(worker, problem, due, patience_s, deadline, rows)
                setup_failures = 0
            except TimeoutError:
                progress.out_of_time = True
            except KernelFailure as failure:
                progress.passed_over.append((problem, str(failure)))
                setup_failures += 1
                if setup_failures == _MAX_SETUP_FAILURES:
                    raise DeviceError(f"cannot profile on {device.name}: {failure}") from failure
            if rows:
                store.add([Timings(device, {problem: rows}, {problem: network} if network else {})])
                stored.setdefault(problem, []).extend(rows)
                progress.problems += 1
                progress.timings += len(rows)
                progress.failures += [(problem, row) for row in rows if row.failure]
            progress.elapsed_s = time.monotonic() - start
            report(progress)
    return progress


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
