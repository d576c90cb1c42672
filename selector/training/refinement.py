"""Makes a device's model from another model and a few timings, and tests it on held-out ones.

A correction (correction.py) says how the device departs from the base model. It labels a pool of
untimed problems, from which the base model's forests get some more trees (amending.py).
"""

import dataclasses
import math
import random
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._native import MAX_KERNELS
from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.operations import OPERATIONS
from ..choosing.state import DeviceState
from ..models.model import Model, Ranker
from ..profiling.pacing import slowness
from ..store.records import Timings
from ..workloads.sampler import suite
from .amending import Amendable
from .correction import Correction
from .dataset import Array, Dataset, dataset_of, describe
from .expectations import Expectations
from .extending import extended
from .pool import pool_around
from .scoring import Picks
from .student import trained_ranges
from .trainer import in_parallel

_POOL_SIZE, _POOL_A_SECOND = 8000, 200
_LEAST_POOL = 150  # For each op.
_FOLDS = 3
_SUITE_LAYERS = 40  # The pool lies around so many, as well as around the timed problems.
_CURVE = (0.25, 0.5, 1.0)


class Fold(NamedTuple):
    """A model, and the problems that it did not learn from."""

    model: Model
    held_out: Sequence[Dataset]


class _Material:
    """One op's timings and pool, with all about them that does not depend on the fold."""

    def __init__(self, base: DeviceState, data: Dataset, pool_size: int) -> None:
        layers = [task for task in suite() if task.problem.op == data.op]
        seeds = dict(random.Random(0).sample(layers, min(len(layers), _SUITE_LAYERS)))
        seeds |= dict(zip(data.problems, data.groups, strict=True))
        around = describe(data.device, data.op, [], list(seeds), seeds.values())
        pool = pool_around(dataclasses.replace(around, kernels=data.kernels), [], pool_size)
        self.data, self.pool = data, pool[pool.allowed.any(1) & (pool.feature("flops") > 0)]
        expectations = Expectations(base, self.pool)
        self.likeness = expectations.likeness
        self.expected, self.expected_of_pool = map(expectations.of, (data, self.pool))
        timed = np.asarray(np.isfinite(data.times).any(0))
        ranker = extended(base.ranker_of(data.op), self.pool, self.expected_of_pool.logs, timed)
        self.amendable = Amendable(ranker, self.pool)


class Refinement:
    def __init__(
        self, base: DeviceState, timed: Sequence[Dataset], deadline: float = math.inf
    ) -> None:
        """`timed` is what `refinable` gives. A near `deadline` makes the pool smaller."""
        self._base, self._device = base, timed[0].device
        total = sum(map(len, timed))
        pool_size = int(
            min(_POOL_SIZE, _POOL_A_SECOND * (deadline - time.monotonic()) / slowness())
        )
        sizes = {data.op: max(_LEAST_POOL, pool_size * len(data) // total) for data in timed}
        materials = in_parallel(lambda data: _Material(base, data, sizes[data.op]), timed)
        self._ops = {material.data.op: material for material in materials}
        self._fold_of = _folds([group for data in timed for group in data.groups])

    def fit(self) -> tuple[Model, list[Fold]]:
        """The model that learns from every timing, which has no card yet, and its twins."""
        folds = sorted(set(self._fold_of.values()))
        model, *twins = map(self._fit, [None, *(folds if len(folds) > 1 else ())])
        return model, [Fold(twin, self._held_out(fold)) for fold, twin in enumerate(twins)]

    def curve(self) -> dict[int, Array]:
        """The correction's scores on held-out problems, by how many problems it learnt from."""
        curve, folds = {}, sorted(set(self._fold_of.values()))
        for share in _CURVE if len(folds) > 1 else ():
            scores, counts = [], []
            for fold in folds:
                rows = self._training_rows(fold, share)
                counts.append(sum(int(its.sum()) for its in rows.values()))
                correction = self._correction(rows)
                for op, material in self._ops.items():
                    test = self._within(material.data.groups, fold)
                    logs = correction.logs(op, material.expected[test])
                    scores.append(
                        Picks.of(material.data[test], np.nan_to_num(np.exp(-logs))).scores
                    )
            curve[round(np.mean(counts))] = np.concatenate(scores)
        return curve

    def _within(self, groups: Array, fold: int | None) -> Array:
        return np.array([self._fold_of.get(group, -1) == fold for group in groups], bool)

    def _held_out(self, fold: int) -> list[Dataset]:
        parts = (each.data[self._within(each.data.groups, fold)] for each in self._ops.values())
        return [part for part in parts if len(part)]

    def _training_rows(self, fold: int | None, share: float = 1.0) -> dict[str, Array]:
        rows = {}
        for op, material in self._ops.items():
            outside = ~self._within(material.data.groups, fold)
            rows[op] = outside & (np.cumsum(outside) <= np.ceil(share * outside.sum()))
        return rows

    def _correction(self, rows: Mapping[str, Array]) -> Correction:
        return Correction(
            {op: each.expected[rows[op]] for op, each in self._ops.items()},
            {op: np.log(each.data.times[rows[op]]) for op, each in self._ops.items()},
            {op: each.likeness for op, each in self._ops.items()},
        )

    def _fit(self, fold: int | None) -> Model:
        rows = self._training_rows(fold)
        correction = self._correction(rows)

        def ranker(op: str) -> Ranker:
            material = self._ops[op]
            taught = ~self._within(material.pool.groups, fold)
            taught = taught if taught.sum() >= _LEAST_POOL / 3 else np.ones_like(taught)
            amended = material.amendable.fit(correction.logs(op, material.expected_of_pool), taught)
            return _with_experience(
                amended, material.data[rows[op]], bool(self._base.ranker_of(op))
            )

        ops = [op for op in self._ops if self._base.ranker_of(op) or rows[op].any()]
        return Model(self._device, dict(zip(ops, in_parallel(ranker, ops), strict=True)), {})


def refinable(timings: Timings, base: DeviceState) -> list[Dataset]:
    """For each op, the timings that `base` did not learn from. An op that it covers is listed even
    without any: its times need the same correction as the others'."""
    found = []
    for op in OPERATIONS:
        if kernels := _kernels(timings.device, op, base):
            problems = [problem for problem in timings.rows if problem.op == op and problem.flops]
            data = dataset_of(timings, op, kernels, problems)
            seen = model.held_out if (model := base.model_of(op)) else {}
            data = data[np.array([digest not in seen for digest in data.digests], bool)]
            if len(data) or (base.ranker_of(op) and any(t.problem.op == op for t in suite())):
                found.append(data)
    return found


def _kernels(device: Device, op: str, base: DeviceState) -> list[str]:
    known = ranker.kernels if (ranker := base.ranker_of(op)) else {}
    usable = [k.name for k in registry.kernels(device.backend, op).values() if not k.missing()]
    new = [name for name in usable if name not in known][: MAX_KERNELS - len(known)]
    return sorted(name for name in usable if name in known or name in new)


def _folds(groups: Sequence[str]) -> dict[str, int]:
    """A network is held out from every op at once. Each in turn joins the smallest fold."""
    names, counts = np.unique(np.array(groups, str), return_counts=True)
    sizes, fold_of = [0] * _FOLDS, {}
    for index in np.argsort(-counts, kind="stable"):
        fold_of[str(names[index])] = fold = sizes.index(min(sizes))
        sizes[fold] += counts[index]
    return fold_of


def _with_experience(ranker: Ranker, data: Dataset, inherited: bool) -> Ranker:
    """Its range of features becomes that of the timings, with the base model's if it has one."""
    if not len(data):
        return ranker
    low, high = trained_ranges(data)
    if inherited:
        low, high = np.minimum(low, ranker.low).tolist(), np.maximum(high, ranker.high).tolist()
    return dataclasses.replace(ranker, low=low, high=high)
