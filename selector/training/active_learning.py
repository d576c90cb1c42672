"""Chooses the problems whose timings would teach a model most."""

from collections.abc import Sequence

import numpy as np
from sklearn.cluster import KMeans

from .dataset import Array, Dataset, ProblemTable
from .gaussian import GaussianProcess
from .teacher import Standardiser, teacher_for
from .transfer import OtherDeviceModel

MAX_CANDIDATES = 6000  # For one round. Callers draw that many from a larger set.
_SHORTLIST = 1500


def representatives(
    candidates: ProblemTable,
    count: int,
    sources: Sequence[OtherDeviceModel] = (),
    weights: Array | None = None,
) -> Array:
    """With nothing timed yet: the rows nearest to the centres of as many clusters."""
    points = Standardiser(candidates, sources)(candidates)
    count = min(count, len(np.unique(points, axis=0)))
    clusters = KMeans(count, n_init=1, max_iter=10, random_state=0).fit(
        points, sample_weight=weights
    )
    return np.unique(clusters.transform(points).argmin(0))


def expected_loss(opinions: Array, allowed: Array) -> Array:
    """What the committee's joint pick loses, on average, if one member is right."""
    opinions = opinions * allowed
    pick = opinions.mean(0).argmax(1)
    return np.asarray((opinions.max(2) - opinions[:, np.arange(len(pick)), pick]).mean(0))


def most_informative(
    data: Dataset,
    candidates: ProblemTable,
    count: int,
    sources: Sequence[OtherDeviceModel] = (),
    weights: Array | float = 1.0,
) -> Array:
    """Rows of `candidates`, best first. `weights` says how much each matters.

    A timing also teaches about the problems near it, so each pick is the one that removes most
    uncertainty from all the candidates, weighted by their expected loss. That passes over both
    outliers and near copies of an earlier pick.
    """
    opinions = teacher_for(data, sources).opinions(candidates)
    loss = expected_loss(opinions, candidates.allowed)
    if candidates.widened.any():
        wide = candidates.allowed | candidates.widened
        best = np.maximum((opinions.mean(0) * wide).max(1), 1)
        loss = (loss + expected_loss(opinions, wide) / best) / 2
    loss = (loss + 1e-6) * weights
    rows = np.argsort(-loss, kind="stable")[: max(_SHORTLIST, count)]
    standardise = Standardiser(data, sources)
    process = GaussianProcess(standardise(data), np.nan_to_num(data.scores), steps=20)
    covariance, loss = process.covariance(standardise(candidates[rows])), loss[rows]
    loss_by_variance = loss / np.maximum(np.diag(covariance), 1e-9)
    picked: list[int] = []
    for _ in range(min(count, len(rows))):
        variances = np.maximum(np.diag(covariance), 0) + process.noise
        gains = loss * (loss_by_variance @ covariance**2) / variances
        gains[picked] = -1
        picked.append(pick := int(gains.argmax()))
        covariance -= np.outer(covariance[pick], covariance[pick] / variances[pick])
    return np.asarray(rows[picked])
