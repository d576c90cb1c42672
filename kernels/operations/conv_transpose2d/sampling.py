"""Transposed convolutions to profile and to learn from: kinds, neighbours and arbitrary ones."""

import dataclasses
import random

from ...problems import LAYOUTS
from ..sampling import Changes, scaled
from .problem import ConvTranspose2d

SHARES = {"overlapping": 1.0, "1-D": 0.7, "blocks": 0.3, "grouped": 0.1}
# Taps, stride, padding and output padding along an axis.
_IMAGES = [(4, 2, 1, 0)] * 3 + [(3, 2, 1, 1), (2, 2, 0, 0)] * 2 + [(5, 2, 2, 1), (3, 1, 1, 0)]
_LINES = [(4, 2, 1, 0), (16, 8, 4, 0), (8, 4, 2, 0), (10, 5, 3, 1), (7, 3, 2, 0), (32, 8, 0, 0)]


def kind(problem: ConvTranspose2d) -> str:
    if problem.groups > 1:
        return "grouped"
    if problem.input[2] == problem.weight[2] == 1:
        return "1-D"
    return "blocks" if problem.depth == problem.input[1] else "overlapping"


def neighbour(
    problem: ConvTranspose2d, other: ConvTranspose2d, changes: Changes
) -> ConvTranspose2d:
    (n, c, *extents), (_, group_k, *taps), groups = problem.input, problem.weight, problem.groups
    if groups > 1:
        groups = max(2, changes.size(groups))
        c = c // problem.groups * groups
    else:
        c, group_k = changes.size(c), changes.size(group_k)
    factor = changes.trait(1, 2 ** changes.rng.uniform(-1, 1))
    extents = [size if size == 1 else max(1, round(size * factor)) for size in extents]
    return dataclasses.replace(
        problem,
        input=(changes.size(n), c, *extents),
        weight=(c, group_k, *taps),
        groups=groups,
        dtype=changes.trait(problem.dtype, other.dtype),
        layout=changes.trait(problem.layout, other.layout),
    )


def arbitrary(rng: random.Random, dtype: str) -> ConvTranspose2d:
    def size(low: float, high: float) -> int:
        return scaled(round(2 ** rng.uniform(low, high)), rng)

    if rng.random() < 0.35:
        extents, axes = (1, size(5, 13)), ((1, 1, 0, 0), rng.choice(_LINES))
    else:
        extents, axes = (size(2, 7),) * 2, (rng.choice(_IMAGES),) * 2
    taps, stride, padding, output_padding = zip(*axes, strict=True)
    c, depthwise = size(3, 9), rng.random() < 0.08
    return ConvTranspose2d(
        (rng.choice((1, 1, size(0, 5))), c, *extents),
        (c, 1 if depthwise else size(1, 9), *taps),
        stride,
        padding,
        output_padding,
        c if depthwise else 1,
        dtype=dtype,
        layout=rng.choice(LAYOUTS),
    )
