"""3-D convolutions to profile and to learn from: their kinds, neighbours and arbitrary ones."""

import random

from ..sampling import Changes, scaled
from .problem import LAYOUTS, Conv3d

SHARES = {
    "3x3x3": 2.5,
    "strided": 0.6,
    "other filters": 0.6,
    "up to 4 input channels": 0.4,
    "grouped": 0.3,
}
_FILTERS = [(3, 3, 3)] * 6 + [(1, 1, 1), (1, 3, 3), (3, 1, 1), (2, 2, 2), (5, 5, 5), (3, 7, 7)]


def kind(problem: Conv3d) -> str:
    if problem.groups > 1:
        return "grouped"
    if problem.input[1] <= 4:
        return "up to 4 input channels"
    if max(problem.stride) > 1:
        return "strided"
    return "3x3x3" if problem.weight[2:] == (3, 3, 3) else "other filters"


def neighbour(problem: Conv3d, other: Conv3d, changes: Changes) -> Conv3d:
    (n, _, *extents), (k, group_c, *taps), groups = problem.input, problem.weight, problem.groups
    if groups > 1:
        groups = max(2, changes.size(groups))
        k = k // problem.groups * groups
    else:
        group_c, k = changes.size(group_c), changes.size(k)
    factor = changes.trait(1, 2 ** changes.rng.uniform(-1, 0.6))
    return Conv3d(
        (changes.size(n), group_c * groups, *(max(1, round(size * factor)) for size in extents)),
        (k, group_c, *taps),
        problem.stride,
        problem.padding,
        problem.dilation,
        groups,
        changes.trait(problem.dtype, other.dtype),
        changes.trait(problem.layout, other.layout),
    )


def arbitrary(rng: random.Random, dtype: str) -> Conv3d:
    def size(low: float, high: float) -> int:
        return scaled(round(2 ** rng.uniform(low, high)), rng)

    side, c, k = size(2, 5.5), size(1, 8), size(3, 8)
    depthwise = rng.random() < 0.08
    stride = rng.choice((1, 1, 1, 1, 2, (1, 2, 2)))
    return Conv3d(
        (rng.choice((1, 1, 2, 4)), c, rng.choice((side, size(1, 5))), side, side),
        (*((c, 1) if depthwise else (k, c)), *rng.choice(_FILTERS)),
        stride,
        "same" if rng.random() < 0.85 else "valid",
        2 if stride == 1 and rng.random() < 0.05 else 1,
        c if depthwise else 1,
        dtype,
        rng.choice(LAYOUTS),
    )
