"""Gaussian-process regression with a Matérn 3/2 kernel and a length scale for each feature.

scikit-learn's builds an n x n x features array for each gradient, which is too slow for this.
"""

import numpy as np

from .dataset import Array

_MAX_POINTS = 1500
_MAX_SCALE_POINTS = 500
_PRIOR = 0.5  # The precision with which log scales keep to their start.
_JITTER = 1e-4


def distances_between(left: Array, right: Array) -> Array:
    squares = (left * left).sum(1)[:, None] + (right * right).sum(1) - 2 * left @ right.T
    return np.asarray(np.sqrt(3 * np.maximum(squares, 0)))


def matern(distances: Array) -> Array:
    return np.asarray((1 + distances) * np.exp(-distances))


class GaussianProcess:
    """The columns of `targets` share the scales. Features should be standardised."""

    def __init__(self, features: Array, targets: Array, steps: int = 25) -> None:
        order = np.random.default_rng(0).permutation(len(features))[:_MAX_POINTS]
        features, targets = features[order].astype(float), targets[order]
        self._mean = targets.mean(0)
        centred, few = targets - self._mean, slice(_MAX_SCALE_POINTS)
        self._scales, self.noise = _fit_scales(features[few], centred[few], steps)
        self._points = features * self._scales
        self._gram = self._towards(features) + self.noise * np.eye(len(features))
        self._weights = np.linalg.solve(self._gram, centred)

    def _towards(self, features: Array) -> Array:
        return matern(distances_between(features * self._scales, self._points))

    def predict(self, features: Array) -> Array:
        chunks = np.array_split(features, 1 + len(features) // 256)
        return np.asarray(
            np.vstack([self._towards(c) @ self._weights for c in chunks]) + self._mean
        )

    def covariance(self, features: Array) -> Array:
        """What remains uncertain among these points, as a share of the prior's variance."""
        points, towards = features * self._scales, self._towards(features)
        explained = towards @ np.linalg.solve(self._gram, towards.T)
        return np.asarray(matern(distances_between(points, points)) - explained)


def _fit_scales(features: Array, targets: Array, steps: int) -> tuple[Array, float]:
    """A few steps of Adam on the marginal likelihood. Stopping early prevents overfitting."""
    (count, width), outputs = features.shape, targets.shape[1]
    start = np.append(np.full(width, -0.5 * np.log(width) - 0.7), np.log(0.05))
    logs, momentum, power = start.copy(), np.zeros(width + 1), np.zeros(width + 1)
    for step in range(1, steps + 1):
        points, noise = features * np.exp(logs[:-1]), np.exp(logs[-1])
        distances = distances_between(points, points)
        inverse = np.linalg.inv(matern(distances) + (noise + _JITTER) * np.eye(count))
        solved = inverse @ targets
        variances = (solved * targets).sum(0) / count + _JITTER
        by_gram = (solved / variances) @ solved.T - outputs * inverse
        by_square = -3 * by_gram * np.exp(-distances)
        by_scale = by_square.sum(1) @ points**2 - (points * (by_square @ points)).sum(0)
        gradient = np.append(by_scale, 0.5 * np.trace(by_gram) * noise) - _PRIOR * (logs - start)
        momentum = 0.7 * momentum + 0.3 * gradient
        power = 0.9 * power + 0.1 * gradient**2
        logs += 0.15 * momentum / (1 - 0.7**step) / np.sqrt(power / (1 - 0.9**step) + 1e-8)
    return np.exp(logs[:-1]), float(np.exp(logs[-1])) + _JITTER
