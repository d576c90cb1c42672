"""Adds trees to a ranker until it predicts other times. Where they agree, it stays as it is.

The new trees have one shape for all of the ranker's heads, with a value for each kernel in a leaf.
So what they miss of a problem, they miss for all its kernels alike, which changes no pick. XGBoost
would fit each head alone, and take several times as long.
"""

import dataclasses
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.tree import ExtraTreeRegressor

from ..models.model import Ranker, Trees
from .boosting import joined, packed
from .dataset import Array, ProblemTable

_ROUNDS, _TIME_ROUNDS, _DEPTH = 32, 50, 6
_RATE, _TIME_RATE = 0.35, 0.3
_SKETCH = 6  # A tree's shape is fitted to so many random sums of the kernels' gradients.
_CONTENTION = 0.15  # A kernel's weight falls by e with each such lag, as a logarithm.
_PENALTY = 0.03  # On the values in a leaf.
_ANCHOR = 0.1  # How firmly the favourite keeps its score, so that the confidence keeps its meaning.
_FEATURES = 0.5  # The share of them that is tried for each split.
# Thresholds are drawn evenly over a feature's range, so trees see arcsinh(_FINE * feature), which
# is a logarithm that allows zero.
_FINE = 16
_ABSENT = 99  # Stands for the logarithm of an endless time; its negative, for that of no score.


class _Shape:
    """A tree without values, and the leaf into which each problem falls."""

    def __init__(self, features: Array, targets: Array, seed: int) -> None:
        tree = ExtraTreeRegressor(
            max_depth=_DEPTH, min_samples_leaf=4, max_features=_FEATURES, random_state=seed
        )
        nodes: Any = tree.fit(features, targets).tree_
        self.splits: list[int] = []
        self.thresholds: list[float] = []
        leaves, queue = [], deque([0])
        left, right, feature, cut = (
            nodes.children_left,
            nodes.children_right,
            nodes.feature,
            nodes.threshold,
        )
        while queue:
            if left[node := queue.popleft()] < 0:
                self.splits.append(-1)
                leaves.append(node)
            else:
                self.splits.append(feature[node])
                self.thresholds.append(np.sinh(cut[node]) / _FINE)
                queue += left[node], right[node]
        number = np.zeros(nodes.node_count, int)
        number[leaves] = range(len(leaves))
        self.leaf = number[nodes.apply(features)]


class Amendable:
    """A ranker, with what it says of the problems on which it will be taught.

    The first `fit` chooses the trees' shapes. Later ones only give them new values, which is quick.
    """

    def __init__(self, base: Ranker, table: ProblemTable) -> None:
        self._base, self._features = base, np.arcsinh(_FINE * table.features)
        rows = [row.tobytes() for row in table.features]
        self._best_logs = np.log(list(map(base.best_ms, table.problems, rows)))
        scores = np.array(list(map(base.predict, rows)))
        columns = {name: column for column, name in enumerate(table.kernels)}
        self._index = np.array([columns.get(name, -1) for name in base.names])
        self._open = table.applies[:, self._index] & (self._index >= 0) & (scores > 0)
        self._allowed = table.allowed[:, self._index] & self._open
        self._ceilings, self._powers = np.ones((2, len(base.names)), np.float32)
        for head in base.heads:
            self._ceilings[head.columns], self._powers[head.columns] = head.ceiling, head.power
        shares = np.clip((scores / self._ceilings) ** self._powers, 1e-9, 1 - 1e-6)
        self._sums = np.log(shares / (1 - shares)).astype(np.float32)
        self._top = np.log(np.clip((scores * self._allowed).max(1), 0.85, 1))
        self._shapes: list[_Shape] = []
        self._time_shapes: list[_Shape] = []

    def fit(self, logs: Array, rows: Array) -> Ranker:
        """`logs` are those of the times to predict on the `rows` of the table."""
        rows = rows & self._allowed.any(1)
        logs = np.where(self._open & rows[:, None], logs[:, self._index], _ABSENT)
        fastest = np.where(self._allowed, logs, _ABSENT).min(1, keepdims=True)
        wanted = np.where(logs < _ABSENT, self._top[:, None] + fastest - logs, -_ABSENT).astype(
            np.float32
        )
        # A kernel in a narrower arithmetic may gain more here than its head could say.
        ceilings = self._ceilings.copy()
        for head in self._base.heads:
            if len(tops := (its := wanted[:, head.columns].max(1))[its > -_ABSENT]):
                ceilings[head.columns] = np.clip(np.exp(np.quantile(tops, 0.95)), head.ceiling, 16)
        values, scores = self._fit_scores(wanted, np.log(ceilings))
        heads = [
            dataclasses.replace(
                head,
                trees=joined(
                    head.trees, _forest(self._shapes, [v[:, head.columns] for v in values])
                ),
                ceiling=float(ceilings[head.columns[0]]),
            )
            for head in self._base.heads
        ]
        picks = np.where(self._allowed, scores, -_ABSENT).argmax(1)
        best = (logs + scores)[np.arange(len(logs)), picks]
        change = self._fit_times(np.where(rows, best - self._best_logs, 0), rows)
        return dataclasses.replace(
            self._base, heads=heads, slowdown=joined(self._base.slowdown, change)
        )

    def _fit_scores(self, wanted: Array, ceilings: Array) -> tuple[list[Array], Array]:
        """Gauss-Newton steps on the scores' logarithms. Returns each tree's values, and those."""
        at = np.nonzero(wanted > -_ABSENT)
        rows, target, sums = at[0], wanted[at], self._sums[at]
        ceiling, power, count = ceilings[at[1]], self._powers[at[1]], wanted.shape[1]
        sketch = np.random.default_rng(0).standard_normal((_ROUNDS, count, _SKETCH), np.float32)
        values = []
        for turn in range(_ROUNDS + 1):
            shares = 1 / (1 + np.exp(-np.clip(sums, -30, 30)))
            scores = ceiling + np.log(shares) / power
            if turn == _ROUNDS:
                break
            weights = np.exp(np.minimum(np.maximum(scores, target), 0) / _CONTENTION)
            errors = np.clip(target - scores, -0.5, 0.5)
            common = np.bincount(rows, weights * errors) / (np.bincount(rows, weights) + _ANCHOR)
            slopes = (1 - shares) / power
            gradients = weights * slopes * (errors - common[rows])
            if turn == len(self._shapes):
                dense = np.zeros(wanted.shape, np.float32)
                dense[at] = gradients
                self._shapes.append(_Shape(self._features, dense @ sketch[turn], turn))
            shape = self._shapes[turn]
            cells, size = shape.leaf[rows] * count + at[1], (len(shape.thresholds) + 1) * count
            curvature = np.bincount(cells, weights * slopes**2, size) + _PENALTY
            steps = _RATE * np.clip(np.bincount(cells, gradients, size) / curvature, -1.5, 1.5)
            values.append(steps.reshape(-1, count))
            sums = sums + steps[cells].astype(np.float32)
        result = np.full(wanted.shape, -_ABSENT, float)
        result[at] = scores
        return values, result

    def _fit_times(self, logs: Array, rows: Array) -> Trees:
        mean, values = logs[rows].mean(), []
        left = rows * (logs - mean)
        for turn in range(_TIME_ROUNDS):
            if turn == len(self._time_shapes):
                self._time_shapes.append(_Shape(self._features, left, turn))
            leaf = self._time_shapes[turn].leaf
            values.append(_TIME_RATE * np.bincount(leaf, left) / (np.bincount(leaf, rows) + 2))
            left -= rows * values[-1][leaf]
        return joined(packed([-1], [], np.array([mean])), _forest(self._time_shapes, values))


def _forest(shapes: Sequence[_Shape], values: Sequence[Array]) -> Trees:
    splits = [split for shape in shapes for split in shape.splits]
    thresholds = [threshold for shape in shapes for threshold in shape.thresholds]
    return packed(splits, thresholds, np.concatenate(values))
