"""One op's timings on one device as matrices: a row for each problem, a column for each kernel."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..._native import MAX_KERNELS
from ...kernels import registry
from ...kernels.constraints import ANY_ERROR, DEFAULT
from ...kernels.devices import Device
from ...kernels.operations import OPERATIONS
from ...kernels.problems import Problem
from ..models.features import feature_matrix, feature_names
from ..profiling.budgets import WIDE
from ..profiling.measure import HOPELESS
from ..store.records import Timing, Timings

Array = NDArray[Any]

_ENOUGH_RATIOS = 5  # Of a kernel's time to its counterpart's, to correct the estimates' ratio.


def layer_of(problem: Problem) -> str:
    return OPERATIONS[problem.op].layer(problem)


@dataclass(frozen=True)
class ProblemTable:
    """What is known of problems without timing them."""

    device: Device
    op: str
    kernels: list[str]
    problems: Array
    groups: Array
    """What is held out together: a family of networks, or else a layer."""
    features: Array
    applies: Array
    """False where a kernel declines. Of an imported kernel, nothing says so."""
    allowed: Array
    """Where it also meets the default error budget."""
    widened: Array
    """Where it does not, but meets the wide one."""
    estimates: Array
    """Analytic milliseconds, or NaN."""
    traits: Array
    """For each problem and kernel, numbers by which kernels of one family or nature look alike."""

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, rows: Array | slice) -> Self:
        parts = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return dataclasses.replace(self, **parts)  # type: ignore[arg-type]

    def feature(self, name: str) -> Array:
        return np.asarray(self.features[:, feature_names(self.op).index(name)], float)

    def estimated_scores(self) -> Array:
        best = np.fmin.reduce(np.where(self.allowed, self.estimates, np.nan), axis=1)
        return np.asarray(np.where(np.isnan(best), 1, best)[:, None] / self.estimates)

    def inferred_scores(self, scores: Array) -> Array:
        """What `scores` of their counterparts imply for kernels that have one, and else NaN.

        A select does the same for a kernel that it has no other knowledge of.
        """
        inferred = np.full(scores.shape, np.nan)
        for column, name in enumerate(() if self.device.imported else self.kernels):
            if (counterpart := registry.kernel(name).counterpart) in self.kernels:
                theirs = self.kernels.index(counterpart)
                speedup = self.estimates[:, theirs] / self.estimates[:, column]
                inferred[:, column] = scores[:, theirs] * speedup
        return inferred


@dataclass(frozen=True)
class Dataset(ProblemTable):
    times: Array
    """Measured milliseconds, or NaN."""
    best: Array
    """The least time among the kernels that are allowed."""
    scores: Array
    """The best time divided by the kernel's. 0 if it cannot run, NaN if it might be any speed."""
    workspace: Array
    noise: Array
    """The spread of the repeats divided by the root of their number, or NaN."""
    digests: Array
    """Each changes when anything about its problem's timings does."""

    def reliability(self) -> Array:
        """A weight for each problem, which falls from 1 as its timings get noisier."""
        known = np.isfinite(self.noise)
        noise = np.where(known, self.noise, 0).sum(1) / np.maximum(known.sum(1), 1)
        return np.asarray(1 / (1 + (noise / 0.08) ** 2))

    def known_scores(self) -> Array:
        """The measured scores, those that follow from a counterpart's, and else NaN.

        The profiler skips a kernel whose counterpart lost. A model that learnt from measurements
        alone would see that kernel only where it does well, and expect as much everywhere.
        """
        measured = self.best[:, None] / self.times
        inferred = self.inferred_scores(measured)
        for column in np.flatnonzero(np.isfinite(inferred).any(0)):
            ratios = measured[:, column] / inferred[:, column]
            if len(ratios := ratios[np.isfinite(ratios)]) >= _ENOUGH_RATIOS:
                inferred[:, column] *= np.median(ratios)
        return np.where(np.isnan(measured) & ~(self.scores == 0), inferred, measured)

    def wide(self) -> Self:
        """The same timings as a caller sees them who allows the wide budget.

        It has the problems on which that admits more kernels, if one of those was timed or all are
        known to lose. Timings that are older than those kernels say nothing of the best time.
        """
        allowed = self.allowed | self.widened
        best = np.fmin.reduce(np.where(allowed, self.times, np.nan), axis=1)
        scores = np.where(np.isnan(self.times), self.scores, best[:, None] / self.times)
        timed = (self.widened & np.isfinite(self.times)).any(1)
        outrun = self.inferred_scores(self.best[:, None] / self.times) < 1
        may_win = self.widened & (self.scores != 0) & ~outrun
        wide = dataclasses.replace(self, allowed=allowed, best=best, scores=scores)
        return wide[timed | (self.widened.any(1) & ~may_win.any(1))]

    def untimed(self) -> ProblemTable:
        return ProblemTable(
            *(getattr(self, field.name) for field in dataclasses.fields(ProblemTable))
        )


def describe(
    device: Device, op: str, kernels: list[str], problems: Sequence[Problem], groups: Iterable[str]
) -> ProblemTable:
    shape = (len(problems), len(kernels))
    applies, allowed, estimates = np.ones(shape, bool), np.ones(shape, bool), np.full(shape, np.nan)
    widened = np.zeros(shape, bool)
    ours = [] if device.imported else [registry.kernel(name) for name in kernels]
    families = sorted({kernel.family for kernel in ours})
    traits = np.zeros((*shape, 3 if ours else 0), np.float32)
    for column, kernel in enumerate(ours):
        applies[:, column] = allowed[:, column] = [
            not ANY_ERROR.exclusion(kernel, p, device) for p in problems
        ]
        for row in np.flatnonzero(applies[:, column]).tolist():
            problem = problems[row]
            allowed[row, column] = not DEFAULT.exclusion(kernel, problem, device)
            if not allowed[row, column]:
                widened[row, column] = not WIDE.exclusion(kernel, problem, device)
            estimates[row, column] = max(kernel.estimate_ms(problem, device), 1e-9)
            costs = kernel.workspace(problem, device), kernel.estimate_prepare_ms(problem, device)
            traits[row, column] = families.index(kernel.family), *costs
    features = feature_matrix(op, problems, device.threads)
    return ProblemTable(
        device,
        op,
        kernels,
        _objects(problems),
        _objects(groups),
        features,
        applies,
        allowed,
        widened,
        estimates,
        traits,
    )


def datasets(timings: Timings) -> dict[str, Dataset]:
    """By op, of the timings that still hold."""
    timings, found = timings.current(), {}
    for op in OPERATIONS:
        rows = {problem: rows for problem, rows in timings.rows.items() if problem.op == op}
        if kernels := _kernels(timings.device, op, rows):
            data = dataset_of(timings, op, kernels, list(rows))
            if len(data):
                found[op] = data
    return found


def dataset_of(
    timings: Timings, op: str, kernels: list[str], problems: Sequence[Problem]
) -> Dataset:
    """The timings of those problems of `op`, with a column for each of those kernels."""
    groups = [timings.networks.get(problem) or layer_of(problem) for problem in problems]
    shapes = describe(timings.device, op, kernels, problems, groups)
    return with_timings(shapes, [timings.rows[problem] for problem in problems])


def with_timings(shapes: ProblemTable, timings: Sequence[Sequence[Timing]]) -> Dataset:
    """Leaves out problems for which no allowed kernel has a time."""
    times, workspace, noise = np.full((3, *shapes.applies.shape), np.nan)
    allowed, columns = shapes.allowed.copy(), {name: i for i, name in enumerate(shapes.kernels)}
    failed, digests = np.zeros_like(allowed), []
    for row, entries in enumerate(timings):
        for entry in entries:
            if (column := columns.get(entry.kernel)) is None:
                continue
            if entry.time_ms is None:
                failed[row, column] = True
                continue
            times[row, column] = min(max(entry.time_ms, 1e-9), 1e12)
            if entry.workspace_bytes is not None:
                workspace[row, column] = entry.workspace_bytes
            if entry.spread is not None:
                noise[row, column] = abs(entry.spread) / (entry.repeats or 1) ** 0.5
        content = repr(sorted((entry.kernel, entry.time_ms or 0) for entry in entries)).encode()
        digests.append(
            hashlib.blake2b(shapes.features[row].tobytes() + content, digest_size=5).hexdigest()
        )
    times[~shapes.applies] = np.nan
    best = np.fmin.reduce(np.where(allowed, times, np.nan), axis=1)
    scores = best[:, None] / times
    # An imported file leaves out what is slow or cannot run. Our profiler leaves out what the
    # estimates call hopeless; any other gap is a kernel that is yet to be timed.
    ratios = shapes.estimated_scores()
    written_off = np.isnan(ratios) | (ratios < 1 / HOPELESS) | failed
    scores[np.isnan(times) & written_off] = 0
    data = Dataset(
        **vars(shapes),
        times=times,
        best=best,
        scores=scores,
        workspace=workspace,
        noise=noise,
        digests=_objects(digests),
    )
    return data[np.isfinite(best)]


def _kernels(device: Device, op: str, rows: Mapping[Problem, Sequence[Timing]]) -> list[str]:
    """Those that have a time or an estimate; of a very large zoo, those that win most often.

    A kernel with a counterpart needs a time. Without one it stays unknown to the model, and a
    select infers it from what the model has learnt of the counterpart.
    """
    known = None if device.imported else registry.kernels(device.backend, op)
    estimated = (k for k in (known or {}).values() if not k.missing() and not k.counterpart)
    wins = {kernel.name: 0 for kernel in estimated if rows}
    for entries in rows.values():
        timed = [e for e in entries if e.time_ms and (known is None or e.kernel in known)]
        for entry in timed:
            wins.setdefault(entry.kernel, 0)
        if timed:
            wins[min(timed, key=lambda entry: entry.time_ms or 0).kernel] += 1
    return sorted(sorted(wins, key=lambda name: (-wins[name], name))[:MAX_KERNELS])


def _objects(items: Iterable[Any]) -> Array:
    return np.fromiter(items, object)
