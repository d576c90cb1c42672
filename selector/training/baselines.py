"""Other selectors, scored on the same splits as ours."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.tree import DecisionTreeRegressor

from . import card
from .dataset import Array
from .scoring import Picks, splits
from .teacher import Standardiser
from .trainer import Course, in_parallel

_CURVE = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)

Method = Callable[[Course, Array, Array], Picks]


def _regressing(make: Callable[[int], Any]) -> Method:
    """Each regresses the kernels' scores, as ours does, which beats classifying the winner."""

    def method(course: Course, train: Array, test: Array) -> Picks:
        known, held_out = course.data[train], course.data[test]
        standardise, targets = Standardiser(known), np.nan_to_num(known.scores)
        regressor = make(len(known)).fit(
            standardise(known), targets if targets.shape[1] > 1 else targets[:, 0]
        )
        return Picks.of(held_out, regressor.predict(standardise(held_out)).reshape(len(test), -1))

    return method


def _single(course: Course, train: Array, test: Array) -> Picks:
    known = course.data[train]
    totals = np.nansum(known.scores * known.allowed, axis=0)
    return Picks.of(course.data[test], np.tile(totals, (len(test), 1)))


def _estimate(course: Course, train: Array, test: Array) -> Picks:
    held_out = course.data[test]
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
    "XGBoost": lambda course, train, test: course.test(train, test)[0],
}


def compare(plan: Sequence[Course]) -> dict[str, dict[str, Any]]:
    """Each method's figures. Imported kernels have no analytic estimate, so that one is empty."""
    folds = [(course, *split) for course in plan for split in splits(course.data)]
    results = {}
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        for name, method in METHODS.items():
            possible = method is not _estimate or plan[0].data.device.backend
            parts = in_parallel(lambda fold, run=method: run(*fold), folds if possible else [])  # type: ignore[misc]
            results[name] = card.figures(parts)
    return results


def learning_curve(plan: Sequence[Course]) -> list[tuple[int, float]]:
    """The mean score on one held-out fold, by the number of problems trained on."""
    folds = [(course, *split) for course in plan for split in splits(course.data)[:1]]

    def point(share: float) -> tuple[int, float]:
        parts, count = [], 0
        for course, train, test in folds:
            some = np.random.default_rng(0).permutation(train)[: max(1, round(share * len(train)))]
            parts.append(course.test(some, test)[0])
            count += len(some)
        return count, card.figures(parts)["mean"]

    return sorted(dict(in_parallel(point, _CURVE[::-1] if folds else [])).items())
