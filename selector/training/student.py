"""Fits the forests that a select evaluates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LinearRegression

from ..models.features import feature_names
from ..models.model import Head, Ranker, Trees
from ..store.records import current_version
from .boosting import boost, to_trees
from .dataset import Array, Dataset, ProblemTable
from .teacher import teacher_for
from .transfer import OtherDeviceModel

TAUGHT_BELOW = 3000  # With more imported problems than this, a teacher adds nothing.


class Recipe(NamedTuple):
    rounds: int
    settings: Mapping[str, float]
    """XGBoost's."""
    power: float = 1.0
    """Of the score that is fitted. A higher one spends the trees on the kernels that may win, and
    fewer on how badly the others lose."""
    taught: bool = True


_TAUGHT = Recipe(80, {"eta": 0.3, "max_depth": 6, "colsample_bynode": 0.3})
_UNTAUGHT = Recipe(
    200, {"eta": 0.1, "max_depth": 8, "colsample_bytree": 0.33, "max_bin": 256}, 3.0, taught=False
)
_REAL_WEIGHT = 2.0
_SIZES = "rows columns depth count flops bytes n c pixels k group_c"  # May be off by a factor of 2.
_TRAITS = (
    "itemsize bfloat16 r s stride_h stride_w dilation nhwc max_pool trans_a trans_b constant_b"
)


def needs_teacher(data: Dataset) -> bool:
    return not data.device.imported or len(data) < TAUGHT_BELOW


def fit_ranker(
    data: Dataset,
    pool: ProblemTable | None = None,
    sources: Sequence[OtherDeviceModel] = (),
    peers: Sequence[Dataset] = (),
) -> Ranker:
    """A classifier whose label for each kernel is its score, so a mistake weighs what it loses.

    It learns from `data`, and from a teacher's labels for `pool`. Its confidence is left flat.
    """
    features, applies, scores = data.features, data.applies, data.scores
    weights = data.reliability()
    if pool is None:
        applies = np.isfinite(data.times)
    else:
        teacher = teacher_for(data, sources, peers)
        scores = np.where(np.isnan(scores), data.known_scores(), scores)
        scores = np.where(np.isnan(scores), teacher.scores(data), scores)
        taught = teacher.scores(pool)
        features, applies = np.vstack([features, pool.features]), np.vstack([applies, pool.applies])
        scores = np.vstack([scores, taught])
        weights = np.append(_REAL_WEIGHT * weights, np.ones(len(pool)))
    scores = np.maximum(np.nan_to_num(scores), 0)
    recipe = _UNTAUGHT if pool is None else _TAUGHT
    heads = [
        fit_head(features, applies[:, columns[0]], scores, weights, columns, recipe)
        for columns in tree_groups(data, applies)
    ]
    roofline, slowdown = fit_time(data, data.best)
    most = np.fmax.reduce(data.workspace / data.feature("bytes")[:, None], axis=0)
    return Ranker(
        feature_names(data.op),
        {name: current_version(name) for name in data.kernels},
        heads,
        roofline,
        slowdown,
        [0.0] * 4,
        *trained_ranges(data),
        [None if np.isnan(ratio) else float(ratio) for ratio in most],
    )


def tree_groups(data: ProblemTable, applies: Array) -> list[list[int]]:
    """Our kernels that apply to the same problems share trees, which makes a large zoo quick to
    evaluate. Imported ones have too little in common, and those that need the wide budget score on
    a larger scale than the others."""
    groups: dict[object, list[int]] = {}
    for column in np.flatnonzero(applies.any(0)).tolist():
        wide = data.widened[:, column].sum() > data.allowed[:, column].sum()
        key = column if data.device.imported else (applies[:, column].tobytes(), wide)
        groups.setdefault(key, []).append(column)
    return list(groups.values())


def _gate(features: Array, applies: Array, known: bool) -> tuple[Trees | None, Array]:
    """One tree that is negative where the kernels do not apply, and the rows that it lets through.

    Unless that is `known`, it shuts only large regions in which a kernel never had a time.
    """
    if applies.all():
        return None, applies
    settings = {"eta": 1, "lambda": 0, "max_depth": 8, "base_score": 0, "max_bin": 256}
    if known:
        return to_trees(boost(features, applies - 0.5, 1, **settings)), applies
    tree = boost(features, applies - 1e-3, 1, **settings | {"max_depth": 6, "min_child_weight": 60})
    return to_trees(tree), applies | (tree.inplace_predict(features) >= 0)


def fit_head(
    features: Array,
    applies: Array,
    scores: Array,
    weights: Array,
    columns: list[int],
    recipe: Recipe,
) -> Head:
    gate, rows = _gate(features, applies, known=recipe.taught)
    scores = scores[rows][:, columns]
    # A kernel that needs a wider error budget may beat the best, which keeps to the default.
    ceiling = float(np.clip(np.quantile(scores.max(1), 0.99), 1, 16))
    booster = boost(
        features[rows],
        np.minimum(scores / ceiling, 1) ** recipe.power,
        recipe.rounds,
        weights[rows],
        objective="reg:logistic",
        base_score=0.5,
        multi_strategy="multi_output_tree" if len(columns) > 1 else "one_output_per_tree",
        min_child_weight=0.5,
        **recipe.settings,
    )
    return Head(columns, to_trees(booster, len(columns)), ceiling, gate, recipe.power)


def fit_time(data: ProblemTable, best: Array) -> tuple[list[float], Trees]:
    """A ranker's roofline and slowdown, for the `best` milliseconds of each problem."""
    terms = np.column_stack([np.ones(len(data)), data.feature("flops"), data.feature("bytes")])
    shares = terms / best[:, None]
    typical = np.median(shares, axis=0)
    line = LinearRegression(fit_intercept=False, positive=True)
    roofline = np.maximum(line.fit(shares / typical, np.ones(len(data))).coef_, 0.01) / typical
    logs = np.log(best / (terms @ roofline))
    depth = 4 if len(data) < 2000 else 6
    settings = {"eta": 0.15, "max_depth": depth, "colsample_bytree": 0.5, "base_score": 0}
    booster = boost(data.features, logs - logs.mean(), 63, **settings)
    return roofline.tolist(), to_trees(booster, offset=logs.mean())


def trained_ranges(data: ProblemTable) -> tuple[list[float], list[float]]:
    names = feature_names(data.op)
    sizes, traits = np.isin(names, _SIZES.split()), np.isin(names, _TRAITS.split())
    slack, watched = np.where(sizes, 2.0, 1.0), sizes | traits
    low = np.where(watched, data.features.min(0) / slack, 0)
    return low.tolist(), np.where(watched, data.features.max(0) * slack, 1e38).tolist()
