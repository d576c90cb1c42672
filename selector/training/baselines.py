"""Other selectors, scored on the same splits as ours."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.tree import DecisionTreeRegressor

from ..text.figures import FEW
from . import card
from .dataset import Array
from .scoring import Picks, splits
from .teacher import Standardiser
from .trainer import TrainingSet, in_parallel

_CURVE = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)

Method = Callable[[TrainingSet, Array, Array], Picks]


def _regressing(make: Callable[[int], Any]) -> Method:
    """Each regresses the kernels' scores, as ours does, which beats classifying the winner."""

    def method(training_set: TrainingSet, train: Array, test: Array) -> Picks:
        known, held_out = training_set.data[train], training_set.data[test]
        standardise, targets = Standardiser(known), np.nan_to_num(known.scores)
        regressor = make(len(known)).fit(
            standardise(known), targets if targets.shape[1] > 1 else targets[:, 0]
        )
        return Picks.of(held_out, regressor.predict(standardise(held_out)).reshape(len(test), -1))

    return method


def _single(training_set: TrainingSet, train: Array, test: Array) -> Picks:
    known = training_set.data[train]
    totals = np.nansum(known.scores * known.allowed, axis=0)
    return Picks.of(training_set.data[test], np.tile(totals, (len(test), 1)))


def _estimate(training_set: TrainingSet, train: Array, test: Array) -> Picks:
    held_out = training_set.data[test]
    return Picks.of(held_out, np.nan_to_num(held_out.estimated_scores()))


def _network(count: int) -> Any:
    epochs = int(np.clip(1_000_000 // count, 30, 400))
    return MLPRegressor(
        hidden_layer_sizes=(128, 128), alpha=0.01, max_iter=epochs, tol=1e-6, random_state=0
    )


METHODS: dict[str, Method] = {
    "best single kernel": _single,
    "analytic estimate": _estimate,
    "k-NN": _regressing(lambda count: KNeighborsRegressor(min(5, count), weights="distance")),
    "CART": _regressing(
        lambda count: DecisionTreeRegressor(
            min_samples_leaf=1 + count.bit_length() // 2, random_state=0
        )
    ),
    "neural network": _regressing(_network),
    "XGBoost": lambda training_set, train, test: training_set.test(train, test)[0],
}


def compare(sets: Sequence[TrainingSet]) -> dict[str, dict[str, Any]]:
    """Each method's figures. Imported kernels have no analytic estimate, so that one is empty."""
    folds = [(training_set, *split) for training_set in sets for split in splits(training_set.data)]
    results = {}
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        for name, method in METHODS.items():
            possible = method is not _estimate or not sets[0].data.device.imported
            parts = in_parallel(lambda fold, run=method: run(*fold), folds if possible else [])  # type: ignore[misc]
            results[name] = card.figures(parts)
    return results


def learning_curve(sets: Sequence[TrainingSet]) -> list[tuple[int, float]]:
    """The mean score on one held-out fold, by the number of problems trained on. Nothing, if the
    fold is too small to show a trend."""
    folds = [
        (training_set, *split) for training_set in sets for split in splits(training_set.data)[:1]
    ]
    if sum(len(test) for *_, test in folds) < FEW:
        return []

    def point(share: float) -> tuple[int, float]:
        parts, count = [], 0
        for training_set, train, test in folds:
            some = np.random.default_rng(0).permutation(train)[: max(1, round(share * len(train)))]
            parts.append(training_set.test(some, test)[0])
            count += len(some)
        return count, card.figures(parts)["mean"]

    return sorted(dict(in_parallel(point, _CURVE[::-1])).items())
