"""What other devices say about a problem, as features for this device's teacher."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ...kernels.devices import Device
from ..models.features import feature_matrix
from ..models.model import Model
from ..store.database import Store
from ..store.records import Timings
from .boosting import boost
from .dataset import Array, Dataset, ProblemTable, dataset_of

MAX_SOURCES = 3
_MAX_OTHERS = 8
_MAX_ROWS = 10_000
_MAX_KERNELS = 24
_WORTHWHILE = 0.02  # The least mean score of a kernel that is worth predicting.


def other_timings(store: Store, device: str) -> Iterator[Timings]:
    """Of the other devices that have most."""
    names = [name for name in store.problem_counts() if name != device]
    return map(store.timings, names[:_MAX_OTHERS])


def related(target: ProblemTable, others: Sequence[Dataset]) -> list[Dataset]:
    """Those that have most of the target's kernels, and then the largest."""

    def closeness(other: Dataset) -> tuple[bool, int]:
        return 2 * len(set(other.kernels) & set(target.kernels)) >= len(target.kernels), len(other)

    usable = [other for other in others if other.op == target.op and len(other) >= 20]
    return sorted(usable, key=closeness, reverse=True)[:MAX_SOURCES]


def in_columns_of(data: Dataset, timings: Timings) -> Dataset:
    """Another processor's timings of the same operation, with the kernels of `data`."""
    current = timings.current()
    problems = [problem for problem in current.rows if problem.op == data.op]
    theirs = dataset_of(current, data.op, data.kernels, problems)
    # Its scores know nothing of kernels that came later, so its estimated scores must not either.
    return dataclasses.replace(theirs, allowed=theirs.allowed & np.isfinite(theirs.times).any(0))


@dataclass(frozen=True)
class OtherDeviceModel:
    device: Device
    kernels: Sequence[str]
    from_features: Callable[[Array], ArrayLike]

    @classmethod
    def from_timings(cls, data: Dataset) -> "OtherDeviceModel":
        """A quick model, which also predicts the best time."""
        data = data[np.random.default_rng(0).permutation(len(data))[:_MAX_ROWS]]
        scores = np.nan_to_num(data.scores)
        worth = scores.mean(0)
        columns = [c for c in np.argsort(-worth)[:_MAX_KERNELS] if worth[c] > _WORTHWHILE]
        targets = np.column_stack([scores[:, columns], np.log(data.best) / 5])
        settings = {"max_depth": 7, "eta": 0.2, "colsample_bytree": 0.4, "min_child_weight": 3}
        booster = boost(data.features, targets, 50, **settings)
        return cls(data.device, [data.kernels[c] for c in columns], booster.inplace_predict)

    @classmethod
    def from_model(cls, model: Model, op: str) -> "OtherDeviceModel":
        ranker = model.rankers[op]
        return cls(
            model.device, ranker.names, lambda rows: [ranker.predict(r.tobytes()) for r in rows]
        )

    def predict(self, shapes: ProblemTable) -> Array:
        """The first columns are the scores of `kernels`."""
        features = shapes.features
        if shapes.device.threads != self.device.threads:
            features = feature_matrix(shapes.op, shapes.problems, self.device.threads)
        return np.reshape(self.from_features(features), (len(shapes), -1))
