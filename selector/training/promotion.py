"""Puts a new model in force only if it is no worse than the old, and takes that back."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.errors import DataError, DeviceError
from ..choosing.state import model_for
from ..models.model import Model
from ..profiling.budgets import WIDE
from ..store.database import Store
from .dataset import Array, Dataset, datasets, layer_of
from .scoring import picks_of
from .trainer import TrainingSet, in_parallel, train, training_sets
from .transfer import other_timings

_FEW = 20  # Problems. Fewer cannot tell two models apart.
# How much of its mean score one error budget may lose, if the other gains more. Without this,
# noise in either would keep most new models out.
_TOLERATED_LOSS = 0.003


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
    timings = store.timings(device)
    prior = model_for(store, timings.device, stored_own=False) if use_prior else None
    return training_sets(timings, lambda: other_timings(store, device), prior)


def retrain(store: Store, device: str) -> Outcome:
    """Trains on all of the device's timings, and stores the model."""
    sets = stored_training_sets(store, device)
    model = train(sets)
    old = _incumbent(store, model)
    if old is None:
        return _settle(store, model, [], "it is the device's first")
    comparisons = [
        _on_shared(model.held_out, old.held_out),
        _on_shared(model.held_out_wide, old.held_out_wide)._replace(wide=True),
    ]
    for fresh in in_parallel(lambda training_set: _on_fresh(training_set, old), sets):
        comparisons += fresh
    return _settle(store, model, comparisons, "too few problems tell it from the old one")


def submit(store: Store, model: Model) -> Outcome:
    """Stores a model that was trained elsewhere. Its own claims count only if no timing can."""
    old = _incumbent(store, model)
    if old is None:
        return _settle(store, model, [], "it is the device's first")
    everything = list(datasets(store.timings(model.device.name)).values())
    unseen = [d[~(_seen(d, old) | _seen(d, model))] for d in everything]
    tested = unseen if sum(map(len, unseen)) >= _FEW else everything
    comparisons = [comparison for data in tested for comparison in _compare(model, old, data)]
    if sum(map(len, tested)) < _FEW and old.card["tested"]:
        comparisons = [
            _Comparison(model.card.get("mean") or 0, old.card["mean"], old.card["tested"])
        ]
        new_wide, old_wide = (each.card.get("wide") or {} for each in (model, old))
        if new_wide.get("tested") and old_wide.get("tested"):
            means = new_wide["mean"], old_wide["mean"]
            comparisons.append(_Comparison(*means, old_wide["tested"], wide=True))
    return _settle(store, model, comparisons, "too few problems tell it from the old one")


def roll_back(store: Store, device: str, version: int | None = None) -> int:
    """Puts `version` in force, or else the one that was before the present one. Returns which."""
    if device not in store.devices():
        raise DeviceError(f"cannot roll back {device!r:.100}: the database has no such device")
    stored = store.models(device)
    if version is None:
        wanted = [model for model in stored if model.active][1:2]
        failure = f"cannot roll back {device}: no earlier model was in force"
    else:
        wanted = [model for model in stored if model.version == version]
        failure = f"cannot roll back {device} to version {version}: it has {len(stored)} versions"
    if not wanted:
        raise DataError(failure)
    Model.from_bytes(store.model_data(wanted[0].id))
    store.activate_model(device, wanted[0].id)
    return wanted[0].version


def _incumbent(store: Store, model: Model) -> Model | None:
    """Another device's model is no rival: it was the new one's starting point."""
    old = model_for(store, model.device)
    return old if old and old.device.name == model.device.name else None


def _seen(data: Dataset, model: Model) -> Array:
    return np.array([digest in model.held_out for digest in data.digests], bool)


def _compare(new: Model, old: Model, data: Dataset) -> list[_Comparison]:
    """Under each budget."""
    return [
        _Comparison(
            picks_of(new, part).scores.mean(), picks_of(old, part).scores.mean(), len(part), wide
        )
        for wide, part in ((False, data), (True, data.wide()))
        if len(part)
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


def _settle(
    store: Store, model: Model, comparisons: Sequence[_Comparison], by_default: str
) -> Outcome:
    by_budget = ([c for c in comparisons if c.wide == wide] for wide in (False, True))
    budgets = [_pooled(its) for its in by_budget if sum(c.problems for c in its) >= _FEW]
    promoted, reason = True, by_default
    if budgets:
        overall = _pooled(budgets)
        promoted = bool(round(overall.new, 4) >= round(overall.old, 4)) and all(
            budget.new >= budget.old - _TOLERATED_LOSS for budget in budgets
        )
        reason = "; ".join(map(str, budgets))
    version = store.add_model(model.device, model.to_bytes(), promoted)
    return Outcome(model, promoted, reason, version)
