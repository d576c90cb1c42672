"""Scores picks against the oracle, which always runs the fastest kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold

from ..models.features import feature_matrix
from ..models.model import Model, Ranker
from .dataset import Array, Dataset, ProblemTable, layer_of

_ONE_SPLIT_FROM = 6000  # Problems. A fifth of so many is a large enough test.


def splits(data: Dataset, folds: int = 4) -> list[tuple[Array, Array]]:
    """Rows to train and to test on, with each group wholly on one side. None if that cannot be."""
    groups = data.groups
    if len(set(groups)) < 3:
        groups = np.array([layer_of(problem) for problem in data.problems], object)
    numbers: dict[str, int] = {}
    labels = [numbers.setdefault(group, len(numbers)) for group in groups]
    if len(numbers) < 2:
        return []
    large = len(data) >= _ONE_SPLIT_FROM and len(numbers) >= 100
    # Shuffling makes folds uneven, unless the groups are many and small.
    shuffle: dict[str, Any] = {"shuffle": True, "random_state": 0} if large else {}
    splitter = GroupKFold(5 if large else min(folds, len(numbers)), **shuffle)
    return list(splitter.split(data.features, groups=labels))[: 1 if large else None]


def predicted_scores(ranker: Ranker, shapes: ProblemTable, features: Array | None = None) -> Array:
    """In the columns of `shapes`. A kernel that the ranker does not know is inferred from its
    counterpart, or else gets 0."""
    rows = shapes.features if features is None else features
    theirs = np.array([ranker.predict(row.tobytes()) for row in rows]).reshape(
        len(rows), len(ranker.names)
    )
    index = np.array([ranker.names.index(k) if k in ranker.kernels else -1 for k in shapes.kernels])
    scores = np.where(index < 0, 0, theirs[:, index])
    return np.where(index < 0, np.nan_to_num(shapes.inferred_scores(scores)), scores)


@dataclass(frozen=True)
class Picks:
    """A selector's two favourites for each problem of `data`."""

    data: Dataset
    columns: Array
    expected: Array
    """Its own scores for those two."""

    @classmethod
    def of(cls, data: Dataset, predicted: Array) -> "Picks":
        # As in a select, a kernel that is known to be ruled out is passed over.
        predicted = np.where(data.allowed, predicted, -np.inf)
        if not data.device.imported:  # Nobody can say how an untimed pick would have done.
            predicted = np.where(np.isnan(data.scores), -np.inf, predicted)
        columns = np.argsort(-predicted, axis=1, kind="stable")[
            :, [0, min(1, len(data.kernels) - 1)]
        ]
        ranked = np.take_along_axis(predicted, columns, 1)
        columns[:, 1] = np.where(np.isfinite(ranked[:, 1]), columns[:, 1], columns[:, 0])
        return cls(data, columns, np.maximum(ranked, 0))

    @property
    def scores(self) -> Array:
        return self._both()[:, 0]

    @property
    def times(self) -> Array:
        """The measured milliseconds of each pick, or NaN."""
        return np.asarray(self.data.times[np.arange(len(self.data)), self.columns[:, 0]])

    @property
    def top_two(self) -> Array:
        """The scores after timing both."""
        return np.asarray(self._both().max(1))

    def _both(self) -> Array:
        return np.asarray(np.nan_to_num(np.take_along_axis(self.data.scores, self.columns, 1)))


def by_digest(parts: Sequence[Picks]) -> dict[str, float]:
    """The scores, as a model keeps them."""
    return {
        digest: score
        for part in parts
        for digest, score in zip(part.data.digests, np.round(part.scores, 4).tolist(), strict=True)
    }


def picks_of(model: Model, data: Dataset) -> Picks:
    """What `model`, which may be another device's, would choose for `data`."""
    if ranker := model.rankers.get(data.op):
        features = feature_matrix(data.op, data.problems, model.device.threads)
        return Picks.of(data, predicted_scores(ranker, data, features))
    return Picks.of(data, np.nan_to_num(data.estimated_scores()))
