"""The closed loop: while the machine is idle, profiles what is in demand, and retrains.

It is a process of its own, and speaks to the workers only through the database.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import KernelpickError, NoKernelError
from ...kernels.kernel import Kernel
from ...kernels.operations import OPERATIONS
from ...kernels.problems import Problem
from ...selector.choosing.choice import doubt
from ...selector.profiling.contention import SchedulerTimes, free_cpus
from ...selector.profiling.profiler import profile
from ...selector.profiling.worker import KernelFailure, Worker
from ...selector.store.demand import KEPT, most_asked
from ...selector.store.engine import DatabaseError
from ...selector.store.records import Timing
from ...selector.training.promotion import retrain
from ...selector.workloads.sampler import ProfilingTask
from .. import children, metrics
from ..capacity import is_full, limited_store
from ..logs import event
from ..selecting.device_selectors import DeviceSelectors
from ..settings import Settings, variable
from .run_lock import RunLock

_ROUND_S = 30.0  # A round of profiling ends after this long, and demand is then read again.
_SURE = 0.01  # A problem is not profiled if its choice is in no more doubt than this.
_REST = 2  # Seconds without training, for each second of CPU time that it took.
_TRAIN_EVERY = 20  # After this many rounds it trains, even if problems still wait to be profiled.
_LARGEST = 10  # A problem may have this many times the arithmetic of the largest in `tune`.


class UndisturbedWorker(Worker):
    """Gives no timings for a problem if other work ran while it was measured."""

    def __init__(self, device: Device, settings: Settings, run_lock: RunLock) -> None:
        super().__init__(device)
        self._settings, self._run_lock = settings, run_lock
        self.discarded: set[Problem] = set()

    def _scheduler_times(self) -> SchedulerTimes:
        return SchedulerTimes.of(self._process.pid) if self._process else SchedulerTimes()

    def measure(
        self,
        problem: Problem,
        kernels: Sequence[Kernel[Any]],
        patience_s: float,
        deadline: float,
        allowance_ms: float = math.inf,
    ) -> list[Timing]:
        start, before = time.monotonic(), self._scheduler_times()
        rows, failure = [], None
        try:
            rows = super().measure(problem, kernels, patience_s, math.inf, allowance_ms)
        except KernelFailure as error:
            failure = error
        contention = self._scheduler_times().contention_since(before)
        overlapped = time.monotonic() - start > self._run_lock.idle_s()
        if overlapped or contention > self._settings.learn_max_contention:
            event("timings discarded", logging.DEBUG, run=overlapped, contention=contention)
            metrics.learned.labels("discarded").inc()
            self.discarded.add(problem)
            return []
        if failure:
            raise failure
        metrics.learned.labels("kept").inc()
        return rows


class Learner:
    def __init__(self, settings: Settings, run_lock: RunLock) -> None:
        self._settings, self._run_lock = settings, run_lock
        self._selectors = DeviceSelectors(settings, only_here=True)
        self._device = self._selectors.default
        self._tried: deque[Problem] = deque(maxlen=KEPT)
        """Problems already profiled. One on which every kernel fails would otherwise stay due."""
        self._trained_at: dict[str, int] | None = None
        """How many timed problems each device had when it was last trained, or when this began."""
        self._rounds = 0
        self._next_training = 0.0
        self._full_until = 0.0

    def step(self) -> None:
        metrics.database_up.set(up := self._selectors.refresh())
        if not up:
            return
        if self._trained_at is None:
            store = self._selectors.store()
            counts = store.problem_counts()
            self._trained_at = {name: n for name, n in counts.items() if store.models(name)}
        due = self.due()
        if due and not self._has_room():
            due = []
        if due and self._idle():
            self._profile(due)
            self._rounds += 1
        if (not due or self._rounds >= _TRAIN_EVERY) and time.monotonic() >= self._next_training:
            self._train(self._trained_at)

    def due(self) -> list[Problem]:
        """First come the problems on which a wrong choice is likely to be costing the most time."""
        device, selector = self._selectors.find(None)
        stakes, tried = {}, set(self._tried)
        for _, problem, requests in most_asked(self._selectors.database(), device.name, KEPT):
            if requests < self._settings.learn_min_requests:
                break
            if problem not in tried and self._affordable(problem):
                try:
                    choice = selector.select(problem, device)
                except NoKernelError:
                    continue
                if doubt(choice) > _SURE:
                    stakes[problem] = requests * doubt(choice) * (choice.predicted_ms or 0)
        return sorted(filter(stakes.get, stakes), key=stakes.__getitem__, reverse=True)

    def _has_room(self) -> bool:
        """Whether the database may take more timings. This is asked once a round, so the last round
        may end a little past the limit."""
        if time.monotonic() < self._full_until:  # Counting the timings reads them all.
            return False
        full = is_full(self._selectors.database(), self._settings, "max_timings")
        if full and not self._full_until:
            cause = f"the database has reached the limit, {variable('max_timings')}"
            event("profiling stopped", logging.WARNING, cause=cause)
        self._full_until = time.monotonic() + _ROUND_S if full else 0.0
        return not full

    def _affordable(self, problem: Problem) -> bool:
        """Whoever may select can create demand, so it is held to the limits of a run."""
        settings, size = self._settings, OPERATIONS[problem.op].largest_bytes(problem)
        largest = _LARGEST * registry.backend(self._device.backend).profile_max_flops
        return size <= settings.max_tensor_bytes and 0 < problem.flops <= min(
            largest, settings.max_flops
        )

    def _idle(self) -> bool:
        needed = self._device.threads if self._device.backend == "cpu" else 1
        share = 1 - self._settings.learn_max_contention
        return self._no_runs() and free_cpus() >= needed * share

    def _no_runs(self) -> bool:
        return self._run_lock.idle_s() >= self._settings.poll_s

    def _profile(self, due: list[Problem]) -> None:
        worker = UndisturbedWorker(self._device, self._settings, self._run_lock)

        def tasks() -> Iterator[ProfilingTask]:
            for problem in due:
                if not self._no_runs():
                    return
                yield ProfilingTask(problem)
                if problem not in worker.discarded:
                    self._tried.append(problem)
                elif not self._idle():
                    return

        progress = profile(self._selectors.store(), self._device, tasks(), _ROUND_S, worker=worker)
        event("profiled", problems=progress.problems, discarded=len(worker.discarded))

    def _train(self, trained_at: dict[str, int]) -> None:
        """Retrains each device that has enough new problems, whether timed here or uploaded."""
        for name, count in self._selectors.store().problem_counts().items():
            fresh = count - trained_at.get(name, 0)
            if fresh < self._settings.learn_min_problems or not self._idle():
                continue
            start, self._rounds = time.process_time(), 0
            try:
                outcome = retrain(limited_store(self._settings, "max_models_bytes"), name)
            except DatabaseError:
                raise
            except KernelpickError as error:
                event("not trained", logging.WARNING, device=name, cause=str(error))
            else:
                metrics.trained.labels("promoted" if outcome.promoted else "rejected").inc()
                event("trained", device=name, promoted=outcome.promoted, reason=outcome.reason)
            trained_at[name] = count
            self._next_training = time.monotonic() + _REST * (time.process_time() - start)


def main() -> None:
    settings = children.become_child()
    learner = Learner(settings, RunLock())
    while True:
        try:
            learner.step()
        except KernelpickError as error:
            event("learning paused", logging.WARNING, cause=str(error))
        time.sleep(settings.poll_s)


if __name__ == "__main__":
    main()
