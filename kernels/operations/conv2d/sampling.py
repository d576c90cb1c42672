"""Convolutions to profile and to learn from: their kinds, neighbours and arbitrary ones."""

import random

from ...problems import LAYOUTS
from ..sampling import Changes, scaled
from .problem import Conv2d

# By their number alone, 1x1 layers would crowd out those for which the kernel matters most.
SHARES = {
    "3x3": 31,
    "1x1": 11,
    "other filters": 9,
    "strided": 8,
    "depthwise": 7,
    "up to 4 input channels": 7,
    "grouped": 4,
    "dilated": 1,
}
_FILTERS = [(1, 1), (3, 3)] * 5 + [(5, 5), (7, 7)] * 2 + [(1, 3), (3, 1), (1, 7), (7, 1), (0, 0)]
_SIGNAL_TAPS = (3, 3, 5, 5, 7, 7, 9, 11, 11, 15, 31)


def kind(problem: Conv2d) -> str:
    tests = {
        "depthwise": problem.groups > 1 and problem.weight[1] == 1,
        "grouped": problem.groups > 1,
        "up to 4 input channels": problem.input[1] <= 4,
        "1x1": problem.weight[2:] == (1, 1),
        "dilated": problem.dilation != (1, 1),
        "strided": problem.stride != (1, 1),
        "3x3": problem.weight[2:] == (3, 3),
    }
    return next((name for name, holds in tests.items() if holds), "other filters")


def neighbour(problem: Conv2d, other: Conv2d, changes: Changes) -> Conv2d:
    (n, _, h, w), (k, group_c, r, s), groups = problem.input, problem.weight, problem.groups
    rng, padding, dilation = changes.rng, problem.padding, problem.dilation
    if groups > 1:
        groups = max(2, changes.size(groups))
        k = k // problem.groups * groups
    elif group_c <= 4:  # The channels of an image.
        group_c, k = changes.trait(group_c, rng.choice((1, 3, 3, 4))), changes.size(k)
    else:
        group_c, k = changes.size(group_c), changes.size(k)
    if changes.happen():
        down = 2 ** rng.uniform(-1, 1)
        across = down if other.input[2] == other.input[3] else 2 ** rng.uniform(-1, 1)
        h, w = max(1, round(h * down)), max(1, round(w * across))
    may_dilate = problem.stride == (1, 1) and r == s > 1 and other.dilation != (1, 1)
    dilated = may_dilate and changes.happen()
    batch = other.input[0] if rng.random() < 0.3 else changes.size(n)
    return Conv2d(
        (batch, group_c * groups, h, w),
        (k, group_c, r, s),
        problem.stride,
        "same" if dilated else padding,
        other.dilation if dilated else dilation,
        groups,
        changes.trait(problem.dtype, other.dtype),
        changes.trait(problem.layout, other.layout),
        max_pool=changes.trait(problem.max_pool, other.max_pool),
    )


def arbitrary(rng: random.Random, dtype: str) -> Conv2d:
    def size(low: float, high: float) -> int:
        return scaled(round(2 ** rng.uniform(low, high)), rng)

    r, s = (taps or rng.randint(1, 16) for taps in rng.choice(_FILTERS))
    side, style = size(2, 8), rng.random()
    groups, group_c, group_k = 1, size(4, 10) if style < 0.6 else size(0, 4), size(3, 10)
    if style > 0.72:
        group_c = group_k = 1 if style > 0.86 else 2 ** rng.randint(1, 6)
        groups = max(2, size(5, 10) // group_c)
    elif rng.random() < 0.1:  # As in a layer that gives an image or a mask.
        group_k = rng.randint(1, 4)
    height, width = side, rng.choice((side, side, size(2, 8)))
    if rng.random() < 0.12:  # A signal.
        r, s, height, width = 1, rng.choice(_SIGNAL_TAPS), 1, size(6, 13)
    stride = rng.choice((1, 1, 1, 1, 2, 2, max(r, s)))
    return Conv2d(
        (rng.choice((1, 1, size(0, 6))), groups * group_c, height, width),
        (groups * group_k, group_c, r, s),
        stride,
        "same" if rng.random() < 0.85 else "valid",
        size(1, 3.5) if stride == 1 and r * s > 1 and rng.random() < 0.15 else 1,
        groups,
        dtype,
        rng.choice(LAYOUTS),
        max_pool=rng.random() < 0.03,
    )
