"""The best guess at every kernel's score that a few timings allow, however slow to evaluate.

It may use whatever a select cannot afford: the kernels' estimates, other devices' models, Gaussian
processes. The model that ships is a forest that learns to imitate it.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from .boosting import boost
from .dataset import Array, Dataset, ProblemTable
from .gaussian import GaussianProcess
from .transfer import OtherDeviceModel

_MAX_PAIRS = 150_000
_PRIOR_SHARE = 0.7
_PEER_WEIGHT = 0.5  # Of another processor's timing, where the device's own has 1.
_REACH = 4.0  # Times the most FLOPs that were timed. There, timings have no more say.
_TIMED_KERNELS = 12  # Each costs a Gaussian process.


class Teacher(Protocol):
    def scores(self, shapes: ProblemTable) -> Array:
        """By problem and kernel."""

    def opinions(self, shapes: ProblemTable) -> Array:
        """Scores by member of a committee, problem and kernel. They differ where data is thin."""


def teacher_for(
    data: Dataset, sources: Sequence[OtherDeviceModel], peers: Sequence[Dataset] = ()
) -> Teacher:
    """`peers` are other processors' timings, in the columns of `data`."""
    return _Ensemble(data, sources) if data.device.imported else _Corrector(data, sources, peers)


class Standardiser:
    """Logarithms of the features and the sources' predictions, scaled to unit variance."""

    def __init__(self, data: ProblemTable, sources: Sequence[OtherDeviceModel] = ()) -> None:
        self._sources = sources
        raw = self._raw(data)
        self._mean, spread = raw.mean(0), raw.std(0)
        self._varies = spread > 1e-5
        self._varies[0] = True  # One problem alone must still have a feature.
        self._spread = np.maximum(spread, 1e-3)

    def _raw(self, shapes: ProblemTable) -> Array:
        logs = np.log2(np.where(shapes.features > 0, shapes.features, 0.5))
        return np.hstack([logs, *(source.predict(shapes) for source in self._sources)])

    def __call__(self, shapes: ProblemTable) -> Array:
        return np.asarray(((self._raw(shapes) - self._mean) / self._spread)[:, self._varies])


def _extra_trees(features: Array, targets: Array, count: int, leaf: int = 1) -> ExtraTreesRegressor:
    forest = ExtraTreesRegressor(count, max_features=0.33, min_samples_leaf=leaf, random_state=0)
    return forest.fit(features, targets.ravel() if targets.shape[1:] == (1,) else targets)


class _Ensemble:
    """For imported kernels, of which only timings are known.

    Trees find the cliffs, such as where a kernel stops applying. Gaussian processes find the smooth
    crossovers, which trees would need many more timings for.
    """

    def __init__(self, data: Dataset, sources: Sequence[OtherDeviceModel]) -> None:
        self._standardise = Standardiser(data, sources)
        features, listed = self._standardise(data), np.isfinite(data.times)
        self._forest = _extra_trees(features, data.scores, 80)
        self._listed = _extra_trees(features, listed.astype(float), 50)
        settings = {"max_depth": 4, "eta": 0.08, "colsample_bytree": 0.3, "subsample": 0.8}
        self._booster = boost(features, data.scores, 100, min_child_weight=2, **settings)
        self._smooth = GaussianProcess(features, data.scores)
        promising = np.argsort(-(data.scores**4).sum(0))[:_TIMED_KERNELS]
        self._log_times = {
            column: GaussianProcess(features[rows], np.log(data.times[rows, column, None]))
            for column in promising
            if (rows := listed[:, column]).sum() >= 8
        }

    def scores(self, shapes: ProblemTable) -> Array:
        features, shape = self._standardise(shapes), shapes.applies.shape
        direct = (
            self._forest.predict(features).reshape(shape)
            + self._booster.inplace_predict(features).reshape(shape)
            + self._smooth.predict(features)
        ) / 3
        if not self._log_times:
            return np.asarray(direct)
        listed, logs = self._listed.predict(features).reshape(shape), np.full(shape, 99.0)
        for column, process in self._log_times.items():
            logs[:, column] = process.predict(features)[:, 0] + 9 * (listed[:, column] < 0.4)
        by_time = np.exp(logs.min(1, keepdims=True) - logs) * np.minimum(1, listed / 0.8)
        return np.asarray(0.65 * direct + 0.35 * by_time)

    def opinions(self, shapes: ProblemTable) -> Array:
        features = self._standardise(shapes).astype(np.float32)
        members = [tree.predict(features) for tree in self._forest.estimators_]
        return np.reshape(members, (-1, *shapes.applies.shape))


class _Corrector:
    """For our own kernels: learns how scores depart from those that the estimates give.

    A sample is a problem and a kernel, so kernels that are alike share what is learnt, and one that
    was seldom timed keeps to its estimate. So do problems larger than any that was timed.

    Other processors' timings are samples too, with features that tell the processors apart. So they
    speak where the device's own timings are thin, and give way where those disagree.
    """

    def __init__(
        self, data: Dataset, sources: Sequence[OtherDeviceModel], peers: Sequence[Dataset]
    ) -> None:
        self._sources, self._devices = sources, [each.device for each in (data, *peers)]
        self._most_flops = data.feature("flops").max()
        samples = [self._samples(data, _MAX_PAIRS, 1.0)]
        samples += [self._samples(peer, _MAX_PAIRS / len(peers), _PEER_WEIGHT) for peer in peers]
        self._pairs, self._errors, weights = map(np.concatenate, zip(*samples, strict=True))
        rounds = int(np.clip(60 + 2 * np.sqrt(len(self._errors)), 100, 500))
        settings = {"max_depth": 7, "eta": 0.05, "colsample_bytree": 0.5, "subsample": 0.8}
        self._booster = boost(
            self._pairs, self._errors, rounds, weights, min_child_weight=4, **settings
        )

    def _samples(self, data: Dataset, most: float, weight: float) -> tuple[Array, Array, Array]:
        """Their features, how far their scores are from the prior, and their weights."""
        known = data.known_scores()
        timed = np.isfinite(known)
        timed &= np.random.default_rng(0).random(timed.shape) < most / timed.sum()
        pairs, prior = self._features(data, timed)
        weights = np.broadcast_to(weight * data.reliability()[:, None], timed.shape)[timed]
        return pairs, known[timed] - prior, weights

    def _features(self, shapes: ProblemTable, pairs: Array) -> tuple[Array, Array]:
        rows, columns = np.nonzero(pairs)
        prior = shapes.estimated_scores()[pairs]
        parts = [shapes.features[rows], shapes.traits[pairs], prior[:, None]]
        parts.append(np.eye(len(shapes.kernels), dtype=np.float32)[columns])
        if len(self._devices) > 1:
            likeness = [shapes.device == device for device in self._devices]
            likeness.append(shapes.device.isa == self._devices[0].isa)
            parts.append(np.tile(likeness, (len(rows), 1)))
        guesses = [prior]
        for source in self._sources:
            theirs = source.predict(shapes)
            index = np.array(
                [source.kernels.index(k) if k in source.kernels else -1 for k in shapes.kernels]
            )
            theirs = np.where(index < 0, np.nan, theirs[:, index])
            guess = np.where(index < 0, shapes.inferred_scores(theirs), theirs)[pairs]
            guesses.append(np.where(np.isnan(guess), prior, guess))
            parts.append(guesses[-1][:, None])
        return np.hstack(parts, dtype=np.float32), _PRIOR_SHARE * np.mean(guesses, axis=0)

    def scores(self, shapes: ProblemTable) -> Array:
        scores = np.zeros(shapes.applies.shape)
        for start in range(0, len(shapes), 4096):
            part = shapes[start : start + 4096]
            pairs, prior = self._features(part, part.applies)
            corrected = prior + self._booster.inplace_predict(pairs)
            flops = part.feature("flops")[np.nonzero(part.applies)[0]]
            beyond = np.clip(np.log(flops / self._most_flops) / np.log(_REACH), 0, 1)
            mixed = (1 - beyond) * corrected + beyond * prior / _PRIOR_SHARE
            scores[start : start + 4096][part.applies] = mixed
        return scores

    def opinions(self, shapes: ProblemTable) -> Array:
        sample = np.random.default_rng(0).permutation(len(self._errors))[:10_000]
        forest = _extra_trees(self._pairs[sample], self._errors[sample], 16, leaf=2)
        pairs, prior = self._features(shapes, shapes.applies)
        members = np.zeros((len(forest.estimators_), *shapes.applies.shape))
        members[:, shapes.applies] = [prior + tree.predict(pairs) for tree in forest.estimators_]
        return members
