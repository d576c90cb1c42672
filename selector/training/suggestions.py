"""Which problems to time next, for a device whose kernels are timed outside kernelpick."""

import random
from collections.abc import Mapping

import numpy as np

from ...kernels.operations import OPERATIONS
from ...kernels.problems import Problem
from ..store.database import Store
from .active_learning import MAX_CANDIDATES, most_informative, representatives
from .dataset import datasets, describe, layer_of
from .transfer import OtherDeviceModel, other_timings, related

_ENOUGH_TO_ASK = 10  # Timed problems. With fewer, a model's doubts say nothing.


def suggest(store: Store, device: str, calls: Mapping[Problem, int], count: int) -> list[Problem]:
    """At most `count` of `calls` that have no timing. Each op gets its share of them."""
    timings = store.timings(device).current()
    untimed = [problem for problem in calls if problem not in timings.rows]
    random.Random(len(timings.rows)).shuffle(untimed)
    untimed = sorted(untimed, key=calls.__getitem__, reverse=True)[:MAX_CANDIDATES]
    if len(untimed) <= count:
        return untimed
    known = datasets(timings)
    others = [data for other in other_timings(store, device) for data in datasets(other).values()]
    chosen: list[Problem] = []
    left = len(untimed)
    for op in OPERATIONS:
        problems, data = [p for p in untimed if p.op == op], known.get(op)
        share = round((count - len(chosen)) * len(problems) / max(left, 1))
        left -= len(problems)
        if not share:
            continue
        kernels = data.kernels if data else []
        shapes = describe(timings.device, op, kernels, problems, map(layer_of, problems))
        sources = [OtherDeviceModel.from_timings(other) for other in related(shapes, others)]
        weights = np.array([calls[problem] for problem in problems], float)
        if data and len(data) >= _ENOUGH_TO_ASK:
            rows = most_informative(data, shapes, share, sources, weights)
        else:
            rows = representatives(shapes, share, sources, weights)
        chosen += [problems[row] for row in rows]
    return chosen
