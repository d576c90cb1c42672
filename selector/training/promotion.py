"""Puts a new model in force only if it is no worse than the old."""

import dataclasses
import math
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...kernels.constraints import DEFAULT
from ..choosing.state import DeviceState, model_for, models_for
from ..models.model import Model
from ..profiling.budgets import WIDE
from ..store.database import Store
from ..store.records import Timings
from ..text.figures import FEW
from .answers import Answerer
from .dataset import Array, Dataset, datasets, layer_of
from .refinement import Fold, Refinement, refinable
from .scoring import picks_of
from .trainer import TrainingSet, in_parallel, train, training_sets
from .transfer import other_timings
from .verdict import Contest

_TOO_FEW = "too few problems tell it from the old one"
_REFINE_UP_TO = 5000  # Problems. With more, a model is trained afresh.
# So it is if a refined one scores less than this, and there are these seconds left.
_UNLIKE, _AFRESH_S = 0.9, 60.0
# How much of its mean score one error budget may lose, if the other gains more. Without this,
# noise in either would keep most new models out.
_TOLERATED_LOSS = 0.003
_NO_LOSS = 0.001  # A near tie or two that fall the other way.


class Outcome(NamedTuple):
    model: Model
    promoted: bool
    reason: str
    version: int
    """Every model is stored, whether or not it is in force."""


class _Comparison(NamedTuple):
    """Mean scores on the same problems."""

    new: float
    old: float
    problems: int
    wide: bool = False
    """Whether they are scored under the wide error budget."""

    def __str__(self) -> str:
        budget = f"with max_error={WIDE.max_error:g}, " if self.wide else ""
        return (
            f"{budget}on {self.problems} held-out problems it scores {self.new:.2%}, "
            f"and the old one {self.old:.2%}"
        )


def stored_training_sets(store: Store, device: str, use_prior: bool = True) -> list[TrainingSet]:
    """What the store has to train `device` on."""
    timings = store.timings(device).undisturbed()
    prior = model_for(store, timings.device, stored_own=False) if use_prior else None
    return training_sets(timings, lambda: other_timings(store, device), prior)


def retrain(
    store: Store, device: str, deadline: float = math.inf, notes: Mapping[str, Any] = {}
) -> Outcome:
    """Learns from all of the device's timings, and stores the model.

    It refines a model that was there before if it can, and then takes less care where that is
    needed to end near `deadline`, on the monotonic clock. `notes` join the model's card.
    """
    timings = store.timings(device).current().undisturbed()
    in_force = models_for(store, timings.device)
    if (old := in_force.model) and not old.device.imported and len(timings.rows) <= _REFINE_UP_TO:
        base = _base(store, timings, in_force)
        if base.model and sum(map(len, timed := refinable(timings, base))):
            outcome = refine(store, timed, base, in_force, deadline, notes)
            unlike = outcome.model.card["tested"] >= FEW and outcome.model.card["mean"] < _UNLIKE
            if not unlike or deadline - time.monotonic() < _AFRESH_S:
                return outcome
            old = outcome.model if outcome.promoted else old
    sets = stored_training_sets(store, device)
    model = train(sets)
    model = dataclasses.replace(model, card={**model.card, **notes})
    if old is None:
        return _settle(store, model, [], "it is the device's first")
    comparisons = [
        _on_shared(model.held_out, old.held_out),
        _on_shared(model.held_out_wide, old.held_out_wide)._replace(wide=True),
    ]
    for fresh in in_parallel(lambda training_set: _on_fresh(training_set, old), sets):
        comparisons += fresh
    if _is_borrowed(old, model) and sum(c.problems for c in comparisons if not c.wide) < FEW:
        return _stored(store, model, False, _TOO_FEW)
    return _settle(store, model, comparisons, _TOO_FEW)


def refine(
    store: Store,
    timed: Sequence[Dataset],
    base: DeviceState,
    old: DeviceState,
    deadline: float = math.inf,
    notes: Mapping[str, Any] = {},
) -> Outcome:
    """Corrects `base` by `timed`, which is what `refinable` gives. `old` is what is in force.

    If the new picks do not pass the gate, the old picks may still get the new predicted times.
    """
    refinement = Refinement(base, timed, deadline)
    model, folds = refinement.fit()
    contest, curve = Contest(folds, old), refinement.curve()

    def carded(contest: Contest, model: Model) -> Model:
        model = contest.carded(model, timed, base, curve)
        return dataclasses.replace(model, card={**model.card, **notes})

    promoted, reason = _judge(_comparisons(contest)) or (False, _TOO_FEW)
    if not promoted and reason != _TOO_FEW:
        ops = [data.op for data in timed if _picks_carry_over(old, model, data)]
        if (kept := _with_picks(old, model, ops)).rankers:
            twins = [Fold(_with_picks(old, twin, ops), held) for twin, held in folds]
            times_only = Contest(twins, old, same_picks=True)
            new_error, old_error = times_only.time_errors()
            if new_error is not None and new_error < (old_error or math.inf):
                reason = (
                    f"it keeps the old picks, and corrects their times (with new picks, {reason})"
                )
                return _stored(store, carded(times_only, kept), True, reason)
    return _stored(store, carded(contest, model), promoted, reason)


def submit(store: Store, model: Model) -> Outcome:
    """Stores a model that was trained elsewhere. Its own claims count only if no timing can."""
    old = model_for(store, model.device)
    everything = list(datasets(store.timings(model.device.name)).values())
    # Another device's card is no rival of this one's.
    if old is None or (_is_borrowed(old, model) and sum(map(len, everything)) < FEW):
        return _settle(store, model, [], "it is the device's first")
    unseen = [d[~(_seen(d, old) | _seen(d, model))] for d in everything]
    tested = unseen if sum(map(len, unseen)) >= FEW else everything
    comparisons = [comparison for data in tested for comparison in _compare(model, old, data)]
    if sum(map(len, tested)) < FEW and old.card["tested"]:
        comparisons = [
            _Comparison(model.card.get("mean") or 0, old.card["mean"], old.card["tested"])
        ]
        new_wide, old_wide = (each.card.get("wide") or {} for each in (model, old))
        if new_wide.get("tested") and old_wide.get("tested"):
            means = new_wide["mean"], old_wide["mean"]
            comparisons.append(_Comparison(*means, old_wide["tested"], wide=True))
    return _settle(store, model, comparisons, _TOO_FEW)


def _base(store: Store, timings: Timings, in_force: DeviceState) -> DeviceState:
    """The models to refine: those in force, unless the first is a refinement itself or was trained
    on these timings. Corrections then never pile up, and held-out problems are new to it."""
    own = in_force.model
    if not own or own.device.name != timings.device.name:
        return in_force
    digests = (digest for data in datasets(timings).values() for digest in data.digests)
    if "verdict" in own.card or any(digest in own.held_out for digest in digests):
        return models_for(store, timings.device, stored_own=False)
    return in_force


def _is_borrowed(old: Model, new: Model) -> bool:
    return old.device.name != new.device.name


def _picks_carry_over(old: DeviceState, new: Model, data: Dataset) -> bool:
    """Whether the trees that pick for an operation can become the device's own.

    A select corrects the scores of a lender that is unlike the device, and would then stop. So the
    timings must show that nothing is lost by that.
    """
    if not (lender := old.model_of(data.op)) or data.op not in new.rankers:
        return False
    traits = {(each.isa, each.threads, each.capabilities) for each in (lender.device, new.device)}
    if len(traits) == 1 or not _is_borrowed(lender, new):
        return True
    if lender.device.threads != new.device.threads or len(data) < FEW:
        return False
    answerers = Answerer(old.led_by(_with_picks(old, new, [data.op]))), Answerer(old)
    for part, budget in ((data, DEFAULT), (data.wide(), WIDE)):
        if len(part):
            own, lent = (answer.test(part, budget).picks.scores.mean() for answer in answerers)
            if own < lent - _NO_LOSS:
                return False
    return True


def _with_picks(old: DeviceState, new: Model, ops: Sequence[str]) -> Model:
    """A model of `ops` that picks as `old` does, and predicts the best time as `new` does."""
    rankers = {}
    for op, times in new.rankers.items():
        if op in ops and (picks := old.ranker_of(op)):
            rankers[op] = dataclasses.replace(
                times, heads=picks.heads, kernels=picks.kernels, workspace=picks.workspace
            )
    return Model(new.device, rankers, {})


def _seen(data: Dataset, model: Model) -> Array:
    return np.array([digest in model.held_out for digest in data.digests], bool)


def _compare(new: Model, old: Model, data: Dataset) -> list[_Comparison]:
    """Under each budget."""
    return [
        _Comparison(_mean_score(new, part, wide), _mean_score(old, part, wide), len(part), wide)
        for wide, part in ((False, data), (True, data.wide()))
        if len(part)
    ]


def _mean_score(model: Model, data: Dataset, wide: bool) -> float:
    if model.device.name == data.device.name:
        return float(picks_of(model, data).scores.mean())
    test = Answerer(DeviceState(data.device, model=model)).test(data, WIDE if wide else DEFAULT)
    return float(test.picks.scores.mean())


def _comparisons(contest: Contest) -> list[_Comparison]:
    return [
        _Comparison(new.mean(), old.mean(), len(new), wide)
        for wide, (new, old) in ((False, contest.default), (True, contest.wide))
        if len(new)
    ]


def _on_shared(new: Mapping[str, float | None], old: Mapping[str, float | None]) -> _Comparison:
    """Both learnt from these timings, so each stands on what it scored with them held out."""
    pairs = [(score, old.get(digest)) for digest, score in new.items()]
    both = [pair for pair in pairs if None not in pair]
    new_mean, old_mean = np.mean(np.array(both or [(0, 0)], float), axis=0)
    return _Comparison(new_mean, old_mean, len(both))


def _on_fresh(training_set: TrainingSet, old: Model) -> list[_Comparison]:
    """The old model never saw these timings. A twin of the new one is kept from a third of them."""
    data = training_set.data
    third = np.array([zlib.crc32(layer_of(p).encode()) % 3 == 0 for p in data.problems])
    held = third & ~_seen(data, old)
    if held.all() or not held.any():
        return []
    twin = Model(data.device, {data.op: training_set.fit(~held)}, {})
    return _compare(twin, old, data[held])


def _pooled(comparisons: Sequence[_Comparison]) -> _Comparison:
    weights = [comparison.problems for comparison in comparisons]
    new, old, *_ = np.average(comparisons, axis=0, weights=weights)
    return comparisons[0]._replace(new=new, old=old, problems=sum(weights))


def _judge(comparisons: Sequence[_Comparison]) -> tuple[bool, str] | None:
    """Whether the new model passes the gate, and on what figures. None if they are too few."""
    by_budget = ([c for c in comparisons if c.wide == wide] for wide in (False, True))
    budgets = [_pooled(its) for its in by_budget if sum(c.problems for c in its) >= FEW]
    if not budgets:
        return None
    overall = _pooled(budgets)
    passes = bool(round(overall.new, 4) >= round(overall.old, 4)) and all(
        budget.new >= budget.old - _TOLERATED_LOSS for budget in budgets
    )
    return passes, "; ".join(map(str, budgets))


def _settle(
    store: Store, model: Model, comparisons: Sequence[_Comparison], by_default: str
) -> Outcome:
    return _stored(store, model, *(_judge(comparisons) or (True, by_default)))


def _stored(store: Store, model: Model, promoted: bool, reason: str) -> Outcome:
    return Outcome(
        model, promoted, reason, store.add_model(model.device, model.to_bytes(), promoted)
    )
