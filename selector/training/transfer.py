"""What other devices' timings say about a problem, as features for this device's teacher."""

from collections.abc import Sequence

import numpy as np

from ..features import feature_matrix
from .boosting import boost
from .dataset import Array, Dataset, Shapes

MAX_SOURCES = 3
_MAX_ROWS = 10_000
_MAX_KERNELS = 48
_WORTHWHILE = 0.02  # The least mean score of a kernel that the target does not share.


def related(target: Shapes, others: Sequence[Dataset]) -> list[Dataset]:
    """Those that share most kernels with the target, and then the largest."""

    def closeness(other: Dataset) -> tuple[bool, int]:
        return 2 * len(set(other.kernels) & set(target.kernels)) >= len(target.kernels), len(other)

    usable = [other for other in others if other.op == target.op and len(other) >= 20]
    if target.device.backend:  # A foreign zoo says less about our kernels than their estimates do.
        usable = [other for other in usable if closeness(other)[0]]
    return sorted(usable, key=closeness, reverse=True)[:MAX_SOURCES]


class Source:
    """A quick model of another device."""

    def __init__(self, data: Dataset, kernels: Sequence[str]) -> None:
        data = data[np.random.default_rng(0).permutation(len(data))[:_MAX_ROWS]]
        self._device, self._op = data.device, data.op
        scores = np.nan_to_num(data.scores)
        worth = scores.mean(0) + np.isin(data.kernels, kernels)
        columns = [c for c in np.argsort(-worth)[:_MAX_KERNELS] if worth[c] > _WORTHWHILE]
        self.kernels = [data.kernels[column] for column in columns]
        targets = np.column_stack([scores[:, columns], np.log(data.best) / 5])
        settings = {"max_depth": 7, "eta": 0.2, "colsample_bytree": 0.4, "min_child_weight": 3}
        self._booster = boost(data.features, targets, 50, **settings)

    def predict(self, shapes: Shapes) -> Array:
        """A column for the score of each of `kernels`, and a last one for the best time."""
        features = shapes.features
        if shapes.device.threads != self._device.threads:
            features = feature_matrix(self._op, shapes.problems, self._device.threads)
        return np.asarray(self._booster.inplace_predict(features))
