"""Answers for one device from a pin, a measurement, a model or an estimate, in that order."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..kernels.errors import NoKernelError
from ..kernels.problems import Problem
from .choice import Alternative, Choice, Source, deferred
from .eligibility import NO_FACTS, UNKNOWN, Eligibility, Facts, Request
from .features import feature_row
from .model import LEAST_SCORE, Ranker
from .state import State, warn
from .store.records import Timing

_RESCALED = 5  # A borrowed model's best few are corrected for the device. Each costs two estimates.


class Chooser:
    """Reads nothing but its own memory, from any number of threads."""

    def __init__(self, state: State, frozen: Mapping[Problem, str]) -> None:
        self.state, self.device = state, state.device
        self.cache: dict[object, Choice] = {}
        """The selector's. It is replaced, after the facts, whenever they change."""
        eligibility = Eligibility(state)
        self._kernels, self._exclusion = eligibility.kernels, eligibility.exclusion
        self._rankers = state.model.rankers if state.model else {}
        self._home = home = state.model.device if state.model else state.device
        self._lender = home.name if home.name != self.device.name else None
        alike = (home.isa, home.threads) == (self.device.isa, self.device.threads)
        self._rescales = bool(self._lender) and not alike
        self._warned: set[str] = set()
        self._facts = {problem: Facts(timings=rows) for problem, rows in state.timings.items()}
        pins = [("pin", kernel, problem) for problem, kernel in frozen.items()]
        for action, kernel, problem in (*state.rules, *pins):
            if problem is not None:
                facts = self._facts.get(problem, NO_FACTS)
                if action == "pin":
                    self._facts[problem] = facts._replace(pins=(kernel, *facts.pins))
                else:
                    self._facts[problem] = facts._replace(denied=(*facts.denied, kernel))

    def remember(self, problem: Problem, timings: Sequence[Timing]) -> None:
        facts, fresh = self._facts.get(problem, NO_FACTS), {row.kernel for row in timings}
        rows = [*timings, *(row for row in facts.timings if row.kernel not in fresh)]
        self.state.timings[problem] = rows
        self._facts[problem] = facts._replace(timings=rows)
        self.cache = {}

    def choose(self, problem: Problem, request: Request) -> Choice:
        """The common case, in which the model's favourite may run, looks at no other kernel."""
        facts, ranker = self._facts.get(problem, NO_FACTS), self._rankers.get(problem.op)
        if ranker and facts is NO_FACTS and not (request.one_shot or self._rescales):
            row = feature_row(problem, self._home.threads)
            index, score, runner_up = ranker.leaders(row)
            name = ranker.names[index]
            if score > LEAST_SCORE and not self._exclusion(name, problem, request, facts):
                best_ms = ranker.best_ms(problem, row)
                return deferred(
                    lambda: self._predicted(problem, request, facts, row, best_ms, but=name),
                    kernel=name,
                    source="model",
                    predicted_ms=best_ms / score,
                    device=self.device.name,
                    confidence=ranker.confidence(score, runner_up),
                    out_of_distribution=not ranker.covers(row),
                    borrowed_from=self._lender,
                )
        return self._choose_fully(problem, request, facts)

    def explain(self, problem: Problem, request: Request) -> Choice:
        """With every kernel that may run as an alternative, and the reason against each other."""
        facts = self._facts.get(problem, NO_FACTS)
        choice = self._choose_fully(problem, request, facts, every=True)
        ranking = self._ranking(problem, request, facts, every=True)
        sources = {entry.kernel: source for source, entry in ranking}
        excluded = self._excluded(problem, request, facts)
        return dataclasses.replace(choice, excluded=excluded, sources=sources)

    def _choose_fully(
        self, problem: Problem, request: Request, facts: Facts, every: bool = False
    ) -> Choice:
        def entries() -> Iterator[Alternative]:
            return (entry for _, entry in self._ranking(problem, request, facts, every))

        source: Source
        if pinned := next(
            (p for p in facts.pins if self._usable(p, problem, request, facts)), None
        ):
            source = "pinned"
            ranking = self._ranking(problem, request, facts, every=True)
            best = next((e for _, e in ranking if e.kernel == pinned), Alternative(pinned, None))
        elif first := next(self._ranking(problem, request, facts, every), None):
            source, best = first
        else:
            raise self._nothing_for(problem, request, facts)
        return deferred(
            lambda: (entry for entry in entries() if entry.kernel != best.kernel),
            kernel=best.kernel,
            source=source,
            predicted_ms=best.predicted_ms,
            device=self.device.name,
            **(self._trust(problem, best.kernel) if source == "model" else {}),
        )

    def _ranking(
        self, problem: Problem, request: Request, facts: Facts, every: bool
    ) -> Iterator[tuple[Source, Alternative]]:
        """Each kernel that may run, once: those of one source before any of the next.

        Estimates are slow, so unless `every` kernel is wanted they only fill an empty ranking.
        """
        seen: set[str] = set()
        sources: dict[Source, Iterator[Alternative]] = {
            "measured": self._measured(problem, request, facts),
            "model": self._modelled(problem, request, facts),
            "heuristic": self._estimated(problem, request, facts),
        }
        for source, entries in sources.items():
            if source == "heuristic" and seen and not every:
                return
            for entry in entries:
                if entry.kernel not in seen:
                    seen.add(entry.kernel)
                    yield source, entry

    def _measured(self, problem: Problem, request: Request, facts: Facts) -> Iterator[Alternative]:
        timed = []
        for row in facts.timings:
            if row.time_ms is not None:
                extra = row.prepare_ms if request.one_shot else 0.0
                extra = self._preparing(row.kernel, problem) if extra is None else extra
                timed.append((row.time_ms + extra, row.kernel))
        for ms, name in sorted(timed):
            if self._usable(name, problem, request, facts):
                yield Alternative(name, ms)

    def _modelled(self, problem: Problem, request: Request, facts: Facts) -> Iterator[Alternative]:
        if not (ranker := self._rankers.get(problem.op)):
            return
        row = feature_row(problem, self._home.threads)
        allowed = self._predicted(problem, request, facts, row, ranker.best_ms(problem, row))
        if not (request.one_shot or self._rescales):
            yield from allowed
            return
        while batch := list(itertools.islice(allowed, None if request.one_shot else _RESCALED)):
            yield from sorted((self._adjusted(e, problem, request) for e in batch), key=_by_time)

    def _predicted(
        self,
        problem: Problem,
        request: Request,
        facts: Facts,
        row: bytes,
        best_ms: float,
        but: str | None = None,
    ) -> Iterator[Alternative]:
        ranker = self._rankers[problem.op]
        scores = ranker.predict(row)
        # Of kernels that it expects nothing from, the estimates know more, if there are any.
        least = LEAST_SCORE if self.device.backend else -math.inf
        for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True):
            name, score = ranker.names[index], scores[index]
            if score <= least:
                return
            if name != but and not self._exclusion(name, problem, request, facts):
                yield Alternative(name, best_ms / max(score, LEAST_SCORE))

    def _adjusted(self, entry: Alternative, problem: Problem, request: Request) -> Alternative:
        name, ms = entry.kernel, _by_time(entry)
        if self._rescales:
            kernel = self._kernels[problem.op][name]
            if not kernel.declines(problem, self._home):
                there = kernel.estimate_ms(problem, self._home)
                ms *= kernel.estimate_ms(problem, self.device) / there if there else 1
        return Alternative(name, ms + (self._preparing(name, problem) if request.one_shot else 0))

    def _estimated(self, problem: Problem, request: Request, facts: Facts) -> Iterator[Alternative]:
        entries = []
        for name, kernel in self._kernels[problem.op].items():
            if not self._exclusion(name, problem, request, facts):
                extra = self._preparing(name, problem) if request.one_shot else 0
                entries.append(Alternative(name, kernel.estimate_ms(problem, self.device) + extra))
        yield from sorted(entries, key=_by_time)

    def _preparing(self, name: str, problem: Problem) -> float:
        kernel = self._kernels[problem.op].get(name)
        return kernel.estimate_prepare_ms(problem, self.device) if kernel else 0.0

    def _trust(self, problem: Problem, name: str) -> dict[str, Any]:
        ranker: Ranker = self._rankers[problem.op]
        row = feature_row(problem, self._home.threads)
        scores = ranker.predict(row)
        score = scores.pop(ranker.names.index(name))
        runner_up = max((other for other in scores if other <= score), default=0.0)
        # With its favourites ruled out, the kernel competes only with those behind it.
        scale = max(1.0, min(1.0, max(scores, default=0.0)) / max(score, LEAST_SCORE))
        return {
            "confidence": ranker.confidence(score * scale, max(runner_up, 0.0) * scale),
            "out_of_distribution": not ranker.covers(row),
            "borrowed_from": self._lender,
        }

    def _usable(self, name: str, problem: Problem, request: Request, facts: Facts) -> bool:
        """For a kernel that stored state names, which may have been renamed since."""
        reason = self._exclusion(name, problem, request, facts)
        if reason == UNKNOWN and name not in self._warned:
            self._warned.add(name)
            warn(f"passing over what is stored for {name} on {self.device.name}: {UNKNOWN}")
        return not reason

    def _excluded(self, problem: Problem, request: Request, facts: Facts) -> dict[str, str]:
        ranker = self._rankers.get(problem.op)
        learnt = ranker.names if ranker and not self.device.backend else ()
        stored = (*facts.pins, *(row.kernel for row in facts.timings))
        names = (*self._kernels[problem.op], *learnt, *stored)
        return {n: why for n in names if (why := self._exclusion(n, problem, request, facts))}

    def _nothing_for(self, problem: Problem, request: Request, facts: Facts) -> NoKernelError:
        failed = f"cannot select for {problem} on {self.device.name}"
        if not (excluded := self._excluded(problem, request, facts)):
            return NoKernelError(
                f"{failed}: it has no {problem.op} model; `kernelpick train` makes one"
            )
        runnable = self._kernels[problem.op]

        def declines(name: str) -> bool:
            return name in runnable and bool(runnable[name].declines(problem, self.device))

        reasons = "; ".join(
            f"{name}: {excluded[name]}" for name in sorted(excluded, key=declines)[:3]
        )
        return NoKernelError(f"{failed}: all {len(excluded)} kernels are ruled out ({reasons})")


def _by_time(entry: Alternative) -> float:
    return entry.predicted_ms or 0.0
