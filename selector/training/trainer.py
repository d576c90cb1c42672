"""Trains a device's model, and tests it on groups of problems that were held out."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from ..._native import confidence_terms
from ...kernels import registry
from ...kernels.errors import DataError
from ..models.model import NEAR_BEST, Model, Ranker
from ..store.records import Timings
from . import card
from .dataset import Array, Dataset, ProblemTable, datasets, layer_of
from .pool import pool_around
from .scoring import Picks, by_digest, predicted_scores, splits
from .student import fit_ranker, needs_teacher
from .transfer import OtherDeviceModel, in_columns_of, related

T = TypeVar("T")
U = TypeVar("U")

PRIOR_BELOW = 1200  # With more problems than this, a device has outgrown another's model.
_POOL_SIZES = (4000, 30_000)


def in_parallel(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """XGBoost and BLAS release the GIL. Whole fits side by side scale better than their threads."""
    executor = ThreadPoolExecutor(registry.backend("cpu").device().threads)
    try:
        with threadpool_limits(1):
            return list(executor.map(work, items))
    finally:
        executor.shutdown(cancel_futures=True)


class TrainingSet:
    """All that one op's ranker may learn from."""

    def __init__(
        self,
        data: Dataset,
        others: Sequence[Dataset] = (),
        prior: Model | None = None,
        peers: Sequence[Timings] = (),
    ) -> None:
        """`others` are imported devices' timings, and `peers` other processors' of our kernels."""
        timed = (each for each in peers if any(problem.op == data.op for problem in each.rows))
        self._peers = [theirs for each in timed if len(theirs := in_columns_of(data, each))]
        self.data, self._taught = data, needs_teacher(data)
        self._others = related(data, others) if self._taught else []
        self._prior = prior if prior and data.op in prior.rankers else None
        self._pool: ProblemTable | None = None
        if self._taught:
            size = int(np.clip(20 * len(data), *_POOL_SIZES))
            self._pool = pool_around(data, [*self._others, *self._peers], size)

    @property
    def peers(self) -> list[str]:
        return [peer.device.name for peer in self._peers]

    @property
    def lenders(self) -> list[str]:
        return [other.device.name for other in (*self._others, self._prior) if other]

    def sources(self, held_out: Dataset | None = None) -> list[OtherDeviceModel]:
        """Without the held-out layers, on any device whose timings are at hand."""
        others = [without(other, held_out) for other in self._others]
        sources = [OtherDeviceModel.from_timings(other) for other in others if len(other)]
        return sources + (
            [OtherDeviceModel.from_model(self._prior, self.data.op)] if self._prior else []
        )

    def fit(self, train: Array | slice = slice(None), test: Array | None = None) -> Ranker:
        held_out = None if test is None else self.data[test]
        pool = None if self._pool is None else without(self._pool, held_out)
        peers = [kept for peer in self._peers if len(kept := without(peer, held_out))]
        return fit_ranker(self.data[train], pool, self.sources(held_out), peers)

    def test(self, train: Array, test: Array) -> tuple[Picks, Ranker]:
        ranker, held_out = self.fit(train, test), self.data[test]
        return Picks.of(held_out, predicted_scores(ranker, held_out)), ranker


S = TypeVar("S", bound=ProblemTable)


def without(shapes: S, held_out: Dataset | None) -> S:
    if held_out is None:
        return shapes
    names = {*held_out.groups, *map(layer_of, held_out.problems)}
    pairs = zip(shapes.groups, shapes.problems, strict=True)
    return shapes[np.array([g not in names and layer_of(p) not in names for g, p in pairs], bool)]


def training_sets(
    timings: Timings,
    others: Callable[[], Iterable[Timings]] = tuple,
    prior: Model | None = None,
    peers: Sequence[Timings] = (),
) -> list[TrainingSet]:
    """`others` gives other devices' timings, and is called only if they would help. Those of
    `peers` that have the same back end are pooled with the device's own."""
    by_op = datasets(timings)
    if not by_op:
        raise DataError(
            f"cannot train for {timings.device.name}: it has no timings of current kernels; "
            "run `kernelpick tune` or `kernelpick import` first"
        )
    foreign: list[Dataset] = []
    if timings.device.imported and any(map(needs_teacher, by_op.values())):
        foreign = [data for other in others() for data in datasets(other).values()]
    if sum(map(len, by_op.values())) >= PRIOR_BELOW:
        prior = None
    device = timings.device
    peers = [
        p for p in peers if p.device.backend == device.backend and p.device.name != device.name
    ]
    return [
        TrainingSet(data, foreign, prior, [] if device.imported else peers)
        for data in by_op.values()
    ]


def train(sets: Sequence[TrainingSet]) -> Model:
    jobs: list[tuple[TrainingSet, tuple[Array, Array] | None]] = []
    for training_set in sets:
        folds = 3 if len(training_set.data) < 1000 else 5
        jobs += [(training_set, split) for split in (None, *splits(training_set.data, folds))]

    def work(job: tuple[TrainingSet, tuple[Array, Array] | None]) -> tuple[Picks | None, Ranker]:
        training_set, split = job
        return training_set.test(*split) if split else (None, training_set.fit())

    results = in_parallel(work, jobs)
    tests = [(picks, ranker) for picks, ranker in results if picks]
    wide_tests = [
        (Picks.of(data, predicted_scores(ranker, data)), ranker)
        for picks, ranker in tests
        if len(data := picks.data.wide())
    ]
    parts, wide_parts = ([picks for picks, _ in each] for each in (tests, wide_tests))
    rankers, by_op = {}, {}
    for training_set, ranker in zip(sets, (r for picks, r in results if not picks), strict=True):
        op = training_set.data.op
        own, wide = ([p for p in each if p.data.op == op] for each in (parts, wide_parts))
        rankers[op] = dataclasses.replace(ranker, calibration=_calibrate(own + wide))
        by_op[op] = {"problems": len(training_set.data)} | card.figures(own)
    report: dict[str, Any] = {"problems": sum(len(training_set.data) for training_set in sets)}
    report |= card.figures(parts) | _prediction_errors(tests, rankers)
    if wide_parts:
        figures = card.wide_figures(wide_parts, parts) | _prediction_errors(wide_tests, rankers)
        report["wide"] = {"problems": sum(len(each.data.wide()) for each in sets)} | figures
    report |= {
        "started_from": sorted({name for training_set in sets for name in training_set.lenders}),
        "ops": by_op,
        "worst_picks": card.worst_picks(parts),
    }
    if peers := sorted({name for training_set in sets for name in training_set.peers}):
        report["pooled_with"] = peers
    held_out: dict[str, float | None] = dict.fromkeys(
        d for training_set in sets for d in training_set.data.digests
    )
    held_out |= by_digest(parts)
    return Model(
        sets[0].data.device, rankers, report, held_out, held_out_wide=by_digest(wide_parts)
    )


def _prediction_errors(
    tests: Sequence[tuple[Picks, Ranker]], final: Mapping[str, Ranker]
) -> dict[str, float]:
    """How far off the confidence and the predicted time were. `final` has the calibration."""
    if not tests:
        return {}
    confidence = [
        final[picks.data.op].confidence(*pair)
        for picks, _ in tests
        for pair in picks.expected.tolist()
    ]
    scores = np.concatenate([picks.scores for picks, _ in tests])
    return {
        "calibration_error": card.calibration_error(np.array(confidence), scores),
        "time_error": _time_error(tests),
    }


def _calibrate(parts: Sequence[Picks]) -> list[float]:
    """Platt's scaling on held-out picks. One made-up hit and one miss keep a few from certainty."""
    terms = [confidence_terms(*pair) for part in parts for pair in part.expected.tolist()]
    hits = [score >= NEAR_BEST for part in parts for score in part.scores]
    if not terms:
        return [0.0] * 4
    typical = np.mean(terms, axis=0)
    # Heavy samples weaken the penalty, whose own parameter differs between scikit-learn's versions.
    weights = np.full(len(hits) + 2, 100.0)
    line = LogisticRegression().fit([*terms, typical, typical], [*hits, False, True], weights)
    return [float(line.intercept_[0]), *line.coef_[0].tolist()]


def _time_error(tests: Sequence[tuple[Picks, Ranker]]) -> float:
    """The median relative error of the predicted time."""
    errors = []
    for picks, ranker in tests:
        data, times = picks.data, picks.times
        for row in np.flatnonzero(picks.scores > 0):
            best = ranker.best_ms(data.problems[row], data.features[row].tobytes())
            predicted = best / max(picks.expected[row, 0], 1e-2)
            errors.append(abs(predicted / times[row] - 1))
    return round(float(np.median(errors or [1])), 4)
