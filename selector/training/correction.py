"""Learns from a few timings how a device departs from what a model predicts for it.

The logarithm of a measured time over the predicted one has two parts. The *level* is common to all
kernels of a problem, and moves only the predicted times. The *contrasts* between the kernels move
the picks. Each is the mean of a Gaussian process, so it is zero until timings say otherwise, and
similar problems and kernels share what is learnt.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...kernels import registry
from .dataset import Array
from .gaussian import distances_between, matern

# The standard deviations that are expected of each effect, before any timing is seen.
_NOISE = 0.08  # Of one contrast: what no other problem can tell.
_NOISE_OF_LAG = 0.2  # A model knows least of the kernels that it expects to lose.
_ANY_LEVEL = 0.5
_OF_KERNEL, _OF_NEWCOMER, _OF_FAMILY, _OF_ARITHMETIC = 0.03, 0.15, 0.04, 0.08
_OF_SHAPE = 1.5  # How much those vary over problems, as a multiple.
_OF_TRENDS = 0.2
_LEVEL_NOISE, _LEVEL_OF_OP, _LEVEL_OF_SHAPE = 0.15, 0.1, 0.18
_LENGTH = 0.6
_OUTLIER, _PASSES = 0.3, 3
_CLOSE = 1.3  # The kernels within this factor of the fastest give a problem's level.
_STEPS = 200
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Predictions:
    """What is expected of some problems of one op, before any correction."""

    points: Array
    """Standardised features."""
    logs: Array
    """Of the predicted milliseconds, by problem and kernel. NaN for a kernel that cannot run."""
    estimates: Array
    """Logarithms of the analytic estimates."""
    favourites: Array
    """The column of the pick under the default budget."""
    intensity: Array
    """The logarithm of FLOPs for a byte."""

    def __getitem__(self, rows: Array) -> Self:
        return type(self)(*(part[rows] for part in vars(self).values()))

    def _of_favourite(self, values: Array) -> Array:
        return np.asarray(values[np.arange(len(values)), self.favourites])

    def trends(self) -> Array:
        """By problem and kernel, the lags behind the favourite that the model and the estimates
        expect. A device may call for more of one, and less of the other."""
        lags = [each - self._of_favourite(each)[:, None] for each in (self.logs, self.estimates)]
        model, estimate = np.clip(np.nan_to_num(lags), -1, 1)
        return np.stack([0.3 * model, estimate - model], axis=-1)

    def level_terms(self) -> Array:
        """A device is faster or slower than expected: overall, on long calls, and where memory
        is the limit. Each term is scaled by how large its effect may be."""
        log = self._of_favourite(self.logs)
        gap = np.clip(self._of_favourite(self.estimates) - log, -2, 2)
        length, intensity = np.clip(log, -4, 3), np.clip(self.intensity - 3, -3, 2)
        return np.column_stack([np.full(len(log), 3.0), 0.3 * gap, 0.05 * length, 0.1 * intensity])


class Correction:
    """`measured` has each op's logarithms of milliseconds, with NaN where there is no timing.
    `likeness` is what `kernel_likeness` gives."""

    def __init__(
        self,
        predictions: Mapping[str, Predictions],
        measured: Mapping[str, Array],
        likeness: Mapping[str, Array],
    ) -> None:
        self._contrasts = {
            op: _Contrasts(predictions[op], logs, likeness[op])
            for op, logs in measured.items()
            if len(logs)
        }
        levels = {}
        for op in self._contrasts:
            close = measured[op] <= np.nanmin(measured[op], 1, keepdims=True) + np.log(_CLOSE)
            errors = measured[op] - predictions[op].logs - self.contrasts(op, predictions[op])
            levels[op] = np.nanmean(np.where(close, errors, np.nan), axis=1)
        # All ops share a line. What it leaves is learnt for each.
        terms = np.vstack([predictions[op].level_terms() for op in levels])
        ridge = (_LEVEL_NOISE**2 + _LEVEL_OF_SHAPE**2) * np.eye(terms.shape[1])
        self._line = np.linalg.solve(
            terms.T @ terms + ridge, terms.T @ np.hstack([*levels.values()])
        )
        self._levels = {}
        for op, level in levels.items():
            points, left = (
                predictions[op].points,
                level - predictions[op].level_terms() @ self._line,
            )
            gram = _level_covariance(points, points) + _LEVEL_NOISE**2 * np.eye(len(points))
            self._levels[op] = points, np.linalg.solve(gram, np.clip(left, -1, 1))

    def contrasts(self, op: str, predictions: Predictions) -> Array:
        """By problem and kernel."""
        if op not in self._contrasts:
            return np.zeros(predictions.logs.shape)
        return self._contrasts[op].of(predictions)

    def levels(self, op: str, predictions: Predictions) -> Array:
        levels = predictions.level_terms() @ self._line
        if op in self._levels:
            points, weights = self._levels[op]
            levels += _level_covariance(predictions.points, points) @ weights
        return np.asarray(levels)

    def logs(self, op: str, predictions: Predictions) -> Array:
        """The corrected logarithms of the times."""
        levels = self.levels(op, predictions)[:, None]
        return np.asarray(predictions.logs + self.contrasts(op, predictions) + levels)


def kernel_likeness(names: Sequence[str], newcomers: Sequence[bool]) -> Array:
    """The covariance of kernels' contrasts. Less is known of one that is newer than the model."""
    kernels = [registry.kernel(name) for name in names]

    def same(traits: Sequence[object]) -> Array:
        return np.array([[one == other for other in traits] for one in traits])

    narrow = np.array([bool(kernel.counterpart) for kernel in kernels])
    families = same([k.name if k.family in ("vendor", "custom") else k.family for k in kernels])
    return np.asarray(
        np.diag(np.where(newcomers, _OF_NEWCOMER, _OF_KERNEL / 2) ** 2)
        + _OF_KERNEL**2 * same([kernel.counterpart or kernel.name for kernel in kernels])
        + _OF_KERNEL**2 * same([kernel.packing for kernel in kernels])
        + _OF_FAMILY**2 * families
        + _OF_ARITHMETIC**2 * np.outer(narrow, narrow)
    )


class _Contrasts:
    """The covariance of two timings is that of their problems times that of their kernels. So it
    is applied as two small matrix products, and never written out."""

    def __init__(self, predictions: Predictions, measured: Array, likeness: Array) -> None:
        timed = np.isfinite(measured - predictions.logs)
        self._points, self._trends = predictions.points, predictions.trends()
        self._likeness, towards = likeness, self._towards(predictions.points)
        lags = np.nan_to_num(predictions.logs - np.nanmin(predictions.logs, 1, keepdims=True))
        noise = (_NOISE + _NOISE_OF_LAG * np.minimum(lags, 2)) ** 2

        def covariance(weights: Array) -> Array:
            # The level of each problem is left free, so that only the contrasts count.
            levels = _ANY_LEVEL**2 * weights.sum(1, keepdims=True)
            effects = self._apply(towards, self._trends, weights)
            return np.asarray(timed * (effects + levels) + noise * weights)

        # A lone surprise counts for little. One that other timings bear out grows with each pass.
        self._weights = np.zeros(timed.shape)
        for _ in range(_PASSES):
            learnt = timed * self._apply(towards, self._trends, self._weights)
            left = np.where(timed, measured - predictions.logs - learnt, np.nan)
            left = np.nan_to_num(left - np.nanmedian(left, axis=1, keepdims=True))
            self._weights = _solve(covariance, learnt + np.clip(left, -_OUTLIER, _OUTLIER))

    def _towards(self, points: Array) -> Array:
        return np.asarray(1 + _OF_SHAPE**2 * _nearness(points, self._points))

    def _apply(self, towards: Array, trends: Array, weights: Array) -> Array:
        slopes = _OF_TRENDS**2 * np.tensordot(weights, self._trends)
        return np.asarray(towards @ weights @ self._likeness + trends @ slopes)

    def of(self, predictions: Predictions) -> Array:
        return self._apply(self._towards(predictions.points), predictions.trends(), self._weights)


def _nearness(left: Array, right: Array) -> Array:
    scale = 1 / (_LENGTH * np.sqrt(2 * left.shape[1]))
    return matern(distances_between(left * scale, right * scale))


def _level_covariance(left: Array, right: Array) -> Array:
    return np.asarray(_LEVEL_OF_OP**2 + _LEVEL_OF_SHAPE**2 * _nearness(left, right))


def _solve(apply: Callable[[Array], Array], target: Array) -> Array:
    """Conjugate gradients, for a positive definite map that is known only by its effect."""
    solution, left, direction = np.zeros(target.shape), target, target
    start = size = np.vdot(left, left)
    for _ in range(_STEPS):
        if size <= _TOLERANCE**2 * start:
            break
        effect = apply(direction)
        step = size / np.vdot(direction, effect)
        solution, left = solution + step * direction, left - step * effect
        size, before = np.vdot(left, left), size
        direction = left + size / before * direction
    return solution
