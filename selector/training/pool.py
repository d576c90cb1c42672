"""Problems that nobody has timed, for the teacher to label and for the learner to choose from."""

import contextlib
import dataclasses
import random
from collections.abc import Sequence

from ...kernels import registry
from ...kernels.errors import ProblemError
from ...kernels.operations import Conv2d, Matmul
from ...kernels.problems import LAYOUTS, Problem
from ..workloads.sampler import free_product, scaled, suite
from .dataset import Shapes, describe, layer_of

_CHANGE = 0.45  # The chance that a neighbour differs in any one respect.
_ARBITRARY = 0.3  # Our kernels have estimates for any shape, which the model should not lose.
_FILTERS = [(1, 1), (3, 3)] * 5 + [(5, 5), (7, 7)] * 2 + [(1, 3), (3, 1), (1, 7), (7, 1), (0, 0)]


def pool_around(data: Shapes, others: Sequence[Shapes], size: int, seed: int = 0) -> Shapes:
    """Real layers, and neighbours of them and of `data`. Each keeps the group of its origin."""
    rng = random.Random(seed)
    timed = list(zip(data.problems.tolist(), data.groups.tolist(), strict=True))
    real = [pair for other in others for pair in zip(other.problems, other.groups, strict=True)]
    if data.device.backend or not real:
        real += [task for task in suite() if task.problem.op == data.op]
    pool: dict[Problem, str] = {}
    for _ in range(size):
        draw = rng.random()
        problem, group = rng.choice(timed if draw < 0.6 else real)
        with contextlib.suppress(ProblemError):  # The filter no longer fits.
            if data.device.backend and rng.random() < _ARBITRARY:
                problem, group = _arbitrary(data, rng), ""
            elif draw < 0.8:
                problem = neighbour(problem, rng.choice(timed)[0], rng)
            pool.setdefault(problem, group or layer_of(problem))
    return describe(data.device, data.op, data.kernels, list(pool), pool.values())


def _arbitrary(data: Shapes, rng: random.Random) -> Problem:
    """From no network."""
    dtype = rng.choice(registry.backend(data.device.backend).profile_dtypes)
    if data.op == "matmul":
        product = free_product(rng).problem
        assert isinstance(product, Matmul)
        return dataclasses.replace(product, dtype=dtype, constant_b=rng.random() < 0.3)

    def size(low: float, high: float) -> int:
        return scaled(round(2 ** rng.uniform(low, high)), rng)

    r, s = (taps or rng.randint(1, 16) for taps in rng.choice(_FILTERS))
    side, kind = size(2, 8), rng.random()
    groups, group_c, group_k = 1, size(4, 10) if kind < 0.6 else size(0, 4), size(3, 10)
    if kind > 0.72:
        group_c = group_k = 1 if kind > 0.86 else 2 ** rng.randint(1, 6)
        groups = max(2, size(5, 10) // group_c)
    stride = rng.choice((1, 1, 1, 1, 2, 2, max(r, s)))
    return Conv2d(
        (
            rng.choice((1, 1, size(0, 6))),
            groups * group_c,
            side,
            rng.choice((side, side, size(2, 8))),
        ),
        (groups * group_k, group_c, r, s),
        stride,
        "same" if rng.random() < 0.85 else "valid",
        rng.randint(2, 6) if stride == 1 and r * s > 1 and rng.random() < 0.1 else 1,
        groups,
        dtype,
        rng.choice(LAYOUTS),
        max_pool=rng.random() < 0.03,
    )


def neighbour(problem: Problem, other: Problem, rng: random.Random) -> Problem:
    """Some sizes are rescaled, and some traits are those of `other`."""

    def changes() -> bool:
        return rng.random() < _CHANGE

    def size(value: int) -> int:
        return scaled(value, rng) if changes() else value

    dtype = (other if changes() else problem).dtype
    if isinstance(problem, Matmul):
        assert isinstance(other, Matmul)
        m, n, k, batch = map(size, (problem.m, problem.n, problem.k, problem.batch))
        like = other if changes() else problem
        return Matmul(m, n, k, batch, like.trans_a, like.trans_b, dtype, constant_b=like.constant_b)
    assert isinstance(other, Conv2d)
    (n, _, h, w), (k, group_c, r, s), groups = problem.input, problem.weight, problem.groups
    if groups > 1:
        groups = max(2, size(groups))
        k = k // problem.groups * groups
    else:
        group_c, k = size(group_c), size(k)
    if changes():
        factor = 2 ** rng.uniform(-1, 1)
        h, w = max(1, round(h * factor)), max(1, round(w * factor))
    return Conv2d(
        (other.input[0] if changes() else size(n), group_c * groups, h, w),
        (k, group_c, r, s),
        problem.stride,
        problem.padding,
        problem.dilation,
        groups,
        dtype,
        (other if changes() else problem).layout,
        max_pool=(other if changes() else problem).max_pool,
    )
