"""Puts a new model in force only if it is no worse than the old, and takes that back."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.errors import DataError, DeviceError
from ..choosing.state import model_for
from ..models.model import Model
from ..store.database import Store
from .dataset import Array, Dataset, datasets, layer_of
from .scoring import picks_of
from .trainer import TrainingSet, in_parallel, train, training_sets
from .transfer import other_timings

_FEW = 20  # Problems. Fewer cannot tell two models apart.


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
        _on_shared(model, old),
        *in_parallel(lambda training_set: _on_fresh(training_set, old), sets),
    ]
    return _settle(store, model, comparisons, "too few problems tell it from the old one")


def submit(store: Store, model: Model) -> Outcome:
    """Stores a model that was trained elsewhere. Its own claims count only if no timing can."""
    old = _incumbent(store, model)
    if old is None:
        return _settle(store, model, [], "it is the device's first")
    everything = list(datasets(store.timings(model.device.name)).values())
    unseen = [d[~(_seen(d, old) | _seen(d, model))] for d in everything]
    comparisons = [
        _Comparison(
            picks_of(model, data).scores.mean(), picks_of(old, data).scores.mean(), len(data)
        )
        for data in (unseen if sum(map(len, unseen)) >= _FEW else everything)
        if len(data)
    ]
    if sum(comparison.problems for comparison in comparisons) < _FEW and old.card["tested"]:
        comparisons = [
            _Comparison(model.card.get("mean") or 0, old.card["mean"], old.card["tested"])
        ]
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


def _on_shared(new: Model, old: Model) -> _Comparison:
    """Both learnt from these timings, so each stands on what it scored with them held out."""
    pairs = [(score, old.held_out.get(digest)) for digest, score in new.held_out.items()]
    both = [pair for pair in pairs if None not in pair]
    new_mean, old_mean = np.mean(np.array(both or [(0, 0)], float), axis=0)
    return _Comparison(new_mean, old_mean, len(both))


def _on_fresh(training_set: TrainingSet, old: Model) -> _Comparison:
    """The old model never saw these timings. A twin of the new one is kept from a third of them."""
    data = training_set.data
    third = np.array([zlib.crc32(layer_of(p).encode()) % 3 == 0 for p in data.problems])
    held = third & ~_seen(data, old)
    if held.all() or not held.any():
        return _Comparison(0, 0, 0)
    twin = Model(data.device, {data.op: training_set.fit(~held)}, {})
    scores = (picks_of(model, data[held]).scores.mean() for model in (twin, old))
    return _Comparison(next(scores), next(scores), int(held.sum()))


def _settle(
    store: Store, model: Model, comparisons: Sequence[_Comparison], by_default: str
) -> Outcome:
    promoted, reason = True, by_default
    if (count := sum(comparison.problems for comparison in comparisons)) >= _FEW:
        new, old, _ = np.average(comparisons, axis=0, weights=[c.problems for c in comparisons])
        promoted = bool(round(new, 4) >= round(old, 4))
        reason = f"on {count} held-out problems it scores {new:.2%}, and the old one {old:.2%}"
    version = store.add_model(model.device, model.to_bytes(), promoted)
    return Outcome(model, promoted, reason, version)
