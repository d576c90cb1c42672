"""What a tune spends its budget on: which problems come next, and which kernels race on each."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...kernels import registry
from ...kernels.constraints import ANY_ERROR, DEFAULT, Constraints
from ...kernels.devices import Device
from ...kernels.errors import NoKernelError, ProblemError
from ...kernels.kernel import Kernel
from ...kernels.operations import OPERATIONS
from ...kernels.operations.sampling import Changes
from ...kernels.problems import Problem
from ..choosing.choice import doubt
from ..choosing.dispatch import Selector
from ..models.features import feature_row
from ..profiling.budgets import Rivalry
from ..profiling.pacing import BRISK, THOROUGH, Effort, SamplePace, WorkloadPace
from ..profiling.profiler import Guide
from ..profiling.shortlist import Shortlister
from ..store.outdated import is_outdated
from ..store.records import Timings, is_disturbed, times_of
from ..workloads.sampler import ProfilingTask, tasks
from .dataset import datasets, describe
from .versions import unmet_kernels

_FIRST_ROUND = 120
# Beyond this many problems, a fair sample teaches about as much as a chosen one, and keeps the
# report card from leaning to the hard cases.
_CHOOSE_UNTIL = 500
_OFFERED = 4  # Candidates for each problem that is taken.
_SETUP_MS = 3.0  # What a problem costs to profile beyond its kernels' calls, in calls' terms.
_LEAST_DOUBT = 0.1  # Keeps a workload's costliest problems early, however sure their picks are.
_NEAR_EVERY = 3  # Of the sampler's problems in a quick tune, for one around the workload.
_VENDOR_EVERY, _VENDORS_FROM_S = 6, 25.0  # The same for a race with a vendor library, in such time.
_FOR_EACH_NEWCOMER = 60  # Stored problems.
_NO_CHANCE = 0.3  # A predicted score.


class Curriculum(Guide):
    def __init__(
        self,
        selector: Selector,
        device: Device,
        calls: Mapping[Problem, int],
        seed: int = 0,
        constraints: Constraints = DEFAULT,
        deadline: float = math.inf,
        *,
        quick: bool = False,
        retime: bool = False,
    ) -> None:
        """`constraints` are those under which the workload will run, and profiling ends at
        `deadline` on the monotonic clock. If it is `quick`, and a model can say which kernels have
        a chance, the suites get brisk races. `retime` replaces stored timings."""
        self._constraints, self._deadline, self._retime = constraints, deadline, retime
        self._selector, self._device, self._calls = selector, device, calls
        self._seed, self._model = seed, selector.model(device)
        self._shortlister = self._model and Shortlister(selector.state(device))
        self._quick = quick and bool(self._model)
        self._efforts: dict[Problem, Effort] = {}
        self._with_vendor: set[Problem] = set(calls)
        self._retimed: set[Problem] = set()
        self.too_large: list[Problem] = []
        """The workload's problems that could not have been timed by the deadline."""

    def allowance_ms(self, problem: Problem) -> float:
        return self._efforts.get(problem, THOROUGH).allowance_ms

    def retimes(self, problem: Problem) -> bool:
        return problem in self._retimed

    def needs(self, problem: Problem) -> bool:
        return problem in self._calls or not self._model

    def workload(self) -> Iterator[ProfilingTask]:
        """First the problems on which a wrong pick is likeliest to cost most time. If there is not
        time for all, the races are shorter, and that cost is weighed against a race's."""
        stored = self._selector.store().timings(self._device.name) if self._calls else None
        self._retimed.update(self._to_retime(stored, self._calls) if stored else ())
        ms, stakes = dict.fromkeys(self._calls, 0.0), dict.fromkeys(self._calls, 0.0)
        for problem, count in self._calls.items():
            with contextlib.suppress(NoKernelError):
                choice = Selector.select(self._selector, problem, self._device, self._constraints)
                stakes[problem] = (
                    count * (choice.predicted_ms or 0) * (doubt(choice) + _LEAST_DOUBT)
                )
                if choice.source != "measured" or problem in self._retimed:
                    ms[problem] = choice.predicted_ms or 0
        pace = WorkloadPace(ms.__getitem__, self._deadline if self._model else math.inf)
        # Those that have timings come last: at most a few of their kernels are missing.
        due = sorted(
            (problem for problem in ms if ms[problem]), key=stakes.__getitem__, reverse=True
        )
        if not pace.fits(due, BRISK):
            due.sort(
                key=lambda problem: stakes[problem] / pace.seconds(problem, BRISK), reverse=True
            )
        for index, problem in enumerate(due):
            if not (effort := pace.effort(due[index:])):
                self.too_large.append(problem)
                continue
            self._efforts[problem], start = effort, time.monotonic()
            yield ProfilingTask(problem)
            pace.took(problem, effort, time.monotonic() - start)
        yield from (ProfilingTask(problem) for problem in ms if not ms[problem])

    def everything(self) -> Iterator[ProfilingTask]:
        """The workload, the stored problems that need another race, then the suites without end.
        It reads what has been stored meanwhile."""
        yield from self.workload()
        rng, store = random.Random(self._seed), self._selector.store()
        stored = store.timings(self._device.name)
        others = [problem for problem in stored.rows if problem not in self._calls]
        for problem in self._to_retime(stored, others):
            self._retimed.add(problem)
            yield self._task(ProfilingTask(problem))
        yield from map(self._task, self._catching_up(stored))
        if self._quick:
            yield from self._paced(stored)
        stream = tasks(registry.backend(self._device.backend), self._seed)
        yield from itertools.islice(stream, _FIRST_ROUND)
        while 0 < len((timings := store.timings(self._device.name).current()).rows) < _CHOOSE_UNTIL:
            count = max(_FIRST_ROUND, len(timings.rows) // 2)
            fresh = (task for task in stream if task.problem not in timings.rows)
            offered = [*itertools.islice(fresh, _OFFERED * count), *self._near_workload(count, rng)]
            yield from self._choose(
                timings, [t for t in offered if t.problem not in timings.rows], count
            )
        yield from stream

    def _task(self, task: ProfilingTask) -> ProfilingTask:
        if self._quick:
            self._efforts[task.problem] = BRISK
        return task

    def _to_retime(self, stored: Timings, problems: Iterable[Problem]) -> list[Problem]:
        """All that have timings, if that was asked for, and else the disturbed and the outdated.
        Those that took longest against their estimates come first."""

        def slowdown(problem: Problem) -> float:
            kernels = registry.kernels(self._device.backend, problem.op)
            times = times_of(row for row in stored.rows[problem] if row.kernel in kernels)
            if not times or DEFAULT.exclusion(
                kernels[best := min(times, key=times.__getitem__)], problem, self._device
            ):
                return 1
            return times[best] / max(kernels[best].estimate_ms(problem, self._device), 1e-9)

        def is_due(problem: Problem) -> bool:
            rows = stored.rows[problem]
            if self._retime or is_disturbed(rows):
                return True
            rivals = registry.kernels(self._device.backend, problem.op).values()
            return self._device.backend == "cpu" and is_outdated(
                problem, self._device, rows, rivals
            )

        most = registry.backend(self._device.backend).profile_max_flops
        timed = (p for p in problems if p in stored.rows and (p in self._calls or p.flops <= most))
        return sorted(filter(is_due, timed), key=slowdown, reverse=True)

    def _paced(self, stored: Timings) -> Iterator[ProfilingTask]:
        """The sampler's problems, as large as the time allows, and some around the workload."""
        # Not those of the lender, whose model would look better on them than it is.
        rng = random.Random(f"{self._seed} {self._device.name} {len(stored.rows)}")
        backend, pace = registry.backend(self._device.backend), SamplePace(self._deadline)
        vendors = self._deadline - time.monotonic() > _VENDORS_FROM_S
        for count, task in enumerate(tasks(backend, rng.getrandbits(32), size=pace.size)):
            near = self._near_workload(2, rng) if count % _NEAR_EVERY == 0 else ()
            cheap = (each for each in near if each.problem.flops <= 4 * task.problem.flops)
            for each in (task, *itertools.islice(cheap, 1)):
                if each.problem not in stored.rows and each.problem not in self._efforts:
                    if vendors and count % _VENDOR_EVERY == 0:
                        self._with_vendor.add(each.problem)
                    pace.done += 1
                    yield self._task(each)

    def _catching_up(self, stored: Timings) -> Iterator[ProfilingTask]:
        """The stored problems, on which the profiler times only kernels that are new to them, and
        a first round of each operation that is new. Any beginning has a fair share of each."""
        backend, rng = registry.backend(self._device.backend), random.Random(self._seed)
        due = [
            ProfilingTask(p) for p in stored.rows if p not in self._calls and p not in self._retimed
        ]
        due = [task for task in due if task.problem.flops <= backend.profile_max_flops]
        if self._quick:
            due = self._for_newcomers(due, stored.current(), rng)
        elif len(stored.rows) >= _CHOOSE_UNTIL:  # Until then, later rounds serve every operation.
            for op in sorted(OPERATIONS.keys() - {problem.op for problem in stored.rows}):
                due += itertools.islice(tasks(backend, self._seed, op), _FIRST_ROUND)
        yield from rng.sample(due, len(due))

    def _for_newcomers(
        self, offered: list[ProfilingTask], stored: Timings, rng: random.Random
    ) -> list[ProfilingTask]:
        """For each kernel that has come or changed since the last tune, some that it can run."""
        names = unmet_kernels(self._selector.store(), self._device, self._model) or []
        chosen: dict[ProfilingTask, None] = {}
        for kernel in map(registry.kernel, names):
            its = (
                task
                for task in rng.sample(offered, len(offered))
                if not ANY_ERROR.exclusion(kernel, task.problem, self._device)
                and all(row.kernel != kernel.name for row in stored.rows.get(task.problem, ()))
            )
            chosen |= dict.fromkeys(itertools.islice(its, _FOR_EACH_NEWCOMER))
        return list(chosen)

    def _near_workload(self, count: int, rng: random.Random) -> Iterator[ProfilingTask]:
        """Its layers at other sizes, in proportion to their share of its arithmetic."""
        problems = [problem for problem in self._calls if problem.flops]
        shares = [float(self._calls[problem] * problem.flops) for problem in problems]
        limit = registry.backend(self._device.backend).profile_max_flops
        for problem in rng.choices(problems, shares, k=2 * count) if problems else ():
            with contextlib.suppress(ProblemError):
                near = OPERATIONS[problem.op].neighbour(problem, problem, Changes(rng))
                if near.flops <= limit:
                    yield ProfilingTask(near)

    def _choose(
        self, timings: Timings, offered: list[ProfilingTask], count: int
    ) -> list[ProfilingTask]:
        # It is imported late, so that the first round need not wait for scikit-learn.
        from .active_learning import most_informative

        turns: list[tuple[float, ProfilingTask]] = []
        for op, data in datasets(timings).items():
            its = list({task.problem: task for task in offered if task.problem.op == op}.values())
            if share := count * len(its) // len(offered):
                shapes = describe(self._device, op, data.kernels, *zip(*its, strict=True))
                cost = _SETUP_MS + np.nan_to_num(np.fmin.reduce(shapes.estimates, axis=1))
                rows = most_informative(data, shapes, share, weights=cost**-0.5)
                turns += [(rank / share, its[row]) for rank, row in enumerate(rows)]
        return [task for _, task in sorted(turns, key=lambda turn: turn[0])] or offered[:count]

    def shortlist(self, problem: Problem, kernels: list[Kernel[Any]]) -> list[Kernel[Any]]:
        effort = self._efforts.get(problem, THOROUGH)
        if effort is THOROUGH or not self._shortlister:
            return self._with_any_chance(problem, kernels)
        few = self._shortlister(problem, kernels, effort.width)
        if problem in self._with_vendor:
            allowed = (k for k in kernels if not DEFAULT.exclusion(k, problem, self._device))
            return [*dict.fromkeys([*few, *[k for k in allowed if k.family == "vendor"][:1]])]
        # To load a library takes seconds, which a short tune does not have.
        loads = bool(self._with_vendor)
        return [k for k in few if loads or k.family != "vendor" or k is few[0]]

    def _with_any_chance(self, problem: Problem, kernels: list[Kernel[Any]]) -> list[Kernel[Any]]:
        """Leaves out what the model in force gives no chance. Vendors and an exact kernel stay."""
        if not self._model or not (ranker := self._model.rankers.get(problem.op)):
            return kernels
        row = feature_row(problem, self._model.device.threads)
        if not ranker.covers(row) or self._model.device.isa != self._device.isa:
            return kernels
        rivalry = Rivalry(problem, self._device, kernels)
        # The model's times, as multiples of the best one. It has seen the workspace of every kernel
        # that it has had a timing of. Its score for any other is a guess, and keeps none out.
        scores = zip(ranker.names, ranker.predict(row), ranker.workspace, strict=True)
        learnt = {name: 1 / max(score, 1e-6) for name, score, seen in scores if seen is not None}
        times = {
            k.name: learnt[k.name]
            for k in kernels
            if k.name in learnt and ranker.kernels[k.name] == k.version
        }
        for name in {k.name for k in kernels} - set(times):
            if inferred := rivalry.inferred_ms(name, times):
                times[name] = inferred

        def chance(kernel: Kernel[Any]) -> float:
            if kernel.name not in times:
                return 1
            return min(1, rivalry.pace(kernel.name, times)) / times[kernel.name]

        allowed = [k for k in kernels if not DEFAULT.exclusion(k, problem, self._device)]
        exact = max((k for k in allowed if k.exact), key=chance, default=None)
        kept = {*kernels[:1], *allowed[:2], exact}
        kept |= {k for k in kernels if k.family == "vendor" or chance(k) >= _NO_CHANCE}
        # A select would trust the time that it infers from a counterpart, so the race decides.
        names = {k.name for k in kept if k}
        return [k for k in kernels if k in kept or k.counterpart in names]
