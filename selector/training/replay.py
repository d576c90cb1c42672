"""Replays recorded timings as if they were being measured, to show what a budget buys."""

from collections.abc import Iterator, Sequence

import numpy as np

from .active_learning import MAX_CANDIDATES, most_informative, representatives
from .dataset import Array, Dataset
from .transfer import OtherDeviceModel


def replay(
    data: Dataset, budget: int, sources: Sequence[OtherDeviceModel] = (), seed: int = 0
) -> Iterator[Array]:
    """Yields the rows that are timed after each round. It reads no other row's timings."""
    rng, budget = np.random.default_rng(seed), min(budget, len(data))
    sample = rng.permutation(len(data))[:MAX_CANDIDATES]
    timed = sample[representatives(data.untimed()[sample], min(80, max(1, budget // 4)), sources)]
    yield timed
    while len(timed) < budget:
        sample = rng.permutation(np.setdiff1d(np.arange(len(data)), timed))[:MAX_CANDIDATES]
        count = min(max(10, budget // 8), budget - len(timed))
        picked = most_informative(data[timed], data.untimed()[sample], count, sources)
        yield (timed := np.append(timed, sample[picked]))
