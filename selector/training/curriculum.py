"""What a tune spends its budget on: which problems come next, and which kernels race on each."""

import contextlib
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...kernels import registry
from ...kernels.constraints import DEFAULT, Constraints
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
from ..store.records import Timings
from ..workloads.sampler import ProfilingTask, tasks
from .dataset import datasets, describe

_FIRST_ROUND = 120
# Beyond this many problems, a fair sample teaches about as much as a chosen one, and keeps the
# report card from leaning to the hard cases.
_CHOOSE_UNTIL = 500
_OFFERED = 4  # Candidates for each problem that is taken.
_SETUP_MS = 3.0  # What a problem costs to profile beyond its kernels' calls, in calls' terms.
_LEAST_DOUBT = 0.1  # Keeps a workload's costliest problems early, however sure their picks are.
_NO_CHANCE = 0.3  # A predicted score.


class Curriculum:
    def __init__(
        self,
        selector: Selector,
        device: Device,
        calls: Mapping[Problem, int],
        seed: int = 0,
        constraints: Constraints = DEFAULT,
    ) -> None:
        """`constraints` are those under which the workload will run."""
        self._constraints = constraints
        self._selector, self._device, self._calls = selector, device, calls
        self._seed, self._model = seed, selector.model(device)

    def workload(self) -> list[ProfilingTask]:
        """First the problems on which a wrong pick is likeliest to cost most time."""

        def at_stake(problem: Problem) -> float:
            try:
                choice = Selector.select(self._selector, problem, self._device, self._constraints)
            except NoKernelError:
                return 0
            ms = self._calls[problem] * (choice.predicted_ms or 0)
            return ms * (doubt(choice) + _LEAST_DOUBT)

        return [
            ProfilingTask(problem) for problem in sorted(self._calls, key=at_stake, reverse=True)
        ]

    def everything(self) -> Iterator[ProfilingTask]:
        """The workload, what an upgrade has left untimed, then the suites without end. It reads
        what has been stored meanwhile."""
        yield from self.workload()
        rng, store = random.Random(self._seed), self._selector.store()
        yield from self._catching_up(store.timings(self._device.name))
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

    def _catching_up(self, stored: Timings) -> Iterator[ProfilingTask]:
        """The stored problems, on which the profiler times only kernels that are new to them, and
        a first round of each operation that is new. Any beginning has a fair share of each."""
        backend, rng = registry.backend(self._device.backend), random.Random(self._seed)
        due = [ProfilingTask(problem) for problem in stored.rows]
        due = [task for task in due if task.problem.flops <= backend.profile_max_flops]
        if len(stored.rows) >= _CHOOSE_UNTIL:  # Until then, the rounds below serve every operation.
            for op in sorted(OPERATIONS.keys() - {problem.op for problem in stored.rows}):
                due += itertools.islice(tasks(backend, self._seed, op), _FIRST_ROUND)
        yield from rng.sample(due, len(due))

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
