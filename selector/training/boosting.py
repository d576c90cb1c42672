"""Fits trees with XGBoost, and converts them for the native evaluator."""

import json
from collections import deque
from typing import Any

import numpy as np
import xgboost
from numpy.typing import ArrayLike

from ..models.model import Trees
from .dataset import Array

_LEAST_UNIT = 2.0**-12


def boost(
    features: Array,
    targets: Array,
    rounds: int,
    weights: Array | None = None,
    /,
    **settings: Any,
) -> Any:
    """On one thread: callers run several fits at once, and the result never depends on the host."""
    settings = {"nthread": 1, "max_bin": 64, "verbosity": 0} | settings
    matrix = xgboost.QuantileDMatrix(
        features, targets, weight=weights, max_bin=settings["max_bin"], nthread=1
    )
    return xgboost.train(settings, matrix, rounds)


def to_trees(booster: Any, outputs: int = 1, offset: Array | float = 0.0) -> Trees:
    """The booster's raw margin, which must start from 0, plus `offset`."""
    model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
    splits, thresholds, leaves = [-1], [], [np.broadcast_to(offset, outputs)]
    for tree in model["trees"]:
        left, right, cuts = tree["left_children"], tree["right_children"], tree["split_conditions"]
        values = _leaf_values(tree, outputs)
        queue = deque([0])
        while queue:
            if left[node := queue.popleft()] < 0:
                splits.append(-1)
                leaves.append(values[node])
            else:
                splits.append(tree["split_indices"][node])
                thresholds.append(cuts[node])
                queue += left[node], right[node]
    return packed(splits, thresholds, np.array(leaves))


def packed(splits: ArrayLike, thresholds: ArrayLike, leaves: Array) -> Trees:
    unit = max(_LEAST_UNIT, float(np.abs(leaves).max()) / 32767)
    arrays = ((splits, "<i2"), (thresholds, "<f4"), (np.rint(leaves / unit), "<i2"))
    packed_splits, packed_thresholds, packed_leaves = (np.array(a, t).tobytes() for a, t in arrays)
    return Trees(packed_splits, packed_thresholds, packed_leaves, unit)


def joined(first: Trees, second: Trees) -> Trees:
    """One forest that gives the sum of both."""
    leaves = np.hstack([np.frombuffer(t.leaves, "<i2") * t.unit for t in (first, second)])
    splits = np.frombuffer(first.splits + second.splits, "<i2")
    return packed(splits, np.frombuffer(first.thresholds + second.thresholds, "<f4"), leaves)


def _leaf_values(tree: dict[str, Any], outputs: int) -> Array:
    """By node. A vector leaf's right child is its index among `leaf_weights`."""
    if outputs == 1:
        return np.array(tree["split_conditions"])[:, None]
    rows = np.where(np.array(tree["left_children"]) < 0, tree["right_children"], 0)
    return np.asarray(np.reshape(tree["leaf_weights"], (-1, outputs))[rows])
