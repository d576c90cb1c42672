"""Gives a ranker a place for the kernels that are newer than it, or starts one from nothing."""

import dataclasses

import numpy as np

from ...kernels import registry
from ..models.features import feature_names
from ..models.model import Ranker
from ..store.records import current_version
from . import student
from .dataset import Array, ProblemTable

_RECIPE = student.Recipe(10, {"eta": 0.7, "max_depth": 6, "colsample_bynode": 0.3})
_FEWEST_ROWS = 8
_USUAL_TOP = 0.97  # A ranker's score for its favourite.
_USUAL_CALIBRATION = [-12.0, 13.5, 4.0, 4.0]  # About what rankers of CPU kernels learn.


def extended(base: Ranker | None, table: ProblemTable, logs: Array, timed: Array) -> Ranker:
    """The new parts learn `logs`, the logarithms of the times that are expected for `table`.

    `timed` says of each kernel whether it has timings. Without any, a user's kernel or one with a
    counterpart stays new to the ranker, and a select goes on treating it as such.
    """
    known, heads = (dict(base.kernels), list(base.heads)) if base else ({}, [])
    kernels = list(map(registry.kernel, table.kernels))
    estimated = np.array([not k.counterpart and k.family != "custom" for k in kernels])
    new = np.array([kernel.name not in known for kernel in kernels]) & (timed | estimated)
    new &= table.applies.sum(0) >= _FEWEST_ROWS
    best = _USUAL_TOP * np.exp(np.where(table.allowed, logs, np.inf).min(1))
    scores, ones = np.nan_to_num(best[:, None] / np.exp(logs)), np.ones(len(table))
    for group in student.tree_groups(table, table.applies & new):
        applies = table.applies[:, group[0]]
        head = student.fit_head(table.features, applies, scores, ones, group, _RECIPE)
        heads.append(
            dataclasses.replace(head, columns=[*range(len(known), len(known) + len(group))])
        )
        known |= {table.kernels[column]: 0 for column in group}
    known |= {name: current_version(name) for name in table.kernels if name in known}
    names, (low, high) = feature_names(table.op), student.trained_ranges(table)
    if base is None:
        times = student.fit_time(table, best)
        return Ranker(
            names, known, heads, *times, _USUAL_CALIBRATION, low, high, [None] * len(known)
        )
    return dataclasses.replace(
        base,
        features=names,
        kernels=known,
        heads=heads,
        low=[*base.low, *low[len(base.low) :]],
        high=[*base.high, *high[len(base.high) :]],
        workspace=[*base.workspace, *[None] * (len(known) - len(base.names))],
    )
