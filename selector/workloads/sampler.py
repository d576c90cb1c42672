"""The built-in workload: layers of real networks, and random problems around them."""

import dataclasses
import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...kernels.backend import Backend
from ...kernels.errors import ProblemError
from ...kernels.operations import Matmul
from ...kernels.problems import Problem
from ...training_data.networks import NETWORKS, im2win_layers

BATCHES = (1, 2, 8, 32, 128)
_MAX_BYTES_PER_FLOP_LIMIT = 0.01  # Memory-bound problems get a cap in proportion.


class Task(NamedTuple):
    problem: Problem
    network: str = ""
    """The family that it comes from, or was drawn around."""


@functools.cache
def suite() -> tuple[Task, ...]:
    """Every layer of every network, at each batch size and resolution, once."""
    families: dict[Problem, str] = {}
    for network, batch in itertools.product(NETWORKS.values(), BATCHES):
        for size in network.sizes:
            for layer in network.layers(batch, size):
                families.setdefault(layer, network.family)
    for batch in BATCHES:
        for layer in im2win_layers(batch):
            families.setdefault(layer, "im2win")
    return tuple(Task(*pair) for pair in families.items())


def tasks(backend: Backend, seed: int = 0) -> Iterator[Task]:
    """An endless stream without repeats, of which any beginning is a fair sample.

    The kinds of layer take turns. By their number alone, 1x1 layers would crowd out those for
    which the choice of kernel matters most.
    """
    rng = random.Random(seed)
    limit = backend.profile_max_flops

    def cost(problem: Problem) -> float:
        return max(problem.flops, problem.nbytes / _MAX_BYTES_PER_FLOP_LIMIT) / limit

    kinds: dict[str, list[Task]] = defaultdict(list)
    for task in suite():
        if cost(task.problem) <= 1:
            kinds[_kind(task.problem)].append(task)
    turns = ["3x3", "product", "1x1", "other", "3x3", "free product", "grouped", "3x3", "other"]
    seen: set[Problem] = set()
    for kind in itertools.cycle(turns):
        while True:
            task = free_product(rng) if kind == "free product" else rng.choice(kinds[kind])
            if task.network and rng.random() < 0.5:
                task = _varied(task, rng, backend)
            # A costly problem teaches no more than a cheap one, so it is taken less often.
            share = cost(task.problem)
            if task.problem not in seen and share <= 1 and rng.random() < 0.02 / share:
                break
        seen.add(task.problem)
        yield task


def _kind(problem: Problem) -> str:
    if isinstance(problem, Matmul):
        return "product"
    if problem.groups > 1:
        return "grouped"
    if problem.weight[2:] == (1, 1):
        return "1x1"
    return "3x3" if (*problem.weight[2:], *problem.stride) == (3, 3, 1, 1) else "other"


def scaled(size: int, rng: random.Random) -> int:
    """Within a factor of two, and mostly a multiple of 8, as real sizes are."""
    drawn = max(1, round(size * 2 ** rng.uniform(-1, 1)))
    return round(drawn / 8) * 8 if drawn > 12 and rng.random() < 0.8 else drawn


def _varied(task: Task, rng: random.Random, backend: Backend) -> Task:
    problem, dtype = task.problem, rng.choice(backend.profile_dtypes)
    if isinstance(problem, Matmul):
        m, n, k = (scaled(size, rng) for size in (problem.m, problem.n, problem.k))
        trans_a, trans_b, constant = (rng.random() < chance for chance in (0.15, 0.5, 0.3))
        constant &= problem.constant_b
        varied = Matmul(m, n, k, problem.batch, trans_a, trans_b, dtype, constant_b=constant)
        return Task(varied, task.network)
    n, c, h, w = problem.input
    k, group_c, r, s = problem.weight
    groups = problem.groups
    if groups > 1:
        groups = max(2, scaled(c, rng) // group_c)
        k = k // problem.groups * groups
    else:
        group_c, k = scaled(c, rng) if c > 4 else rng.choice((1, 3, 3, 4)), scaled(k, rng)
    h = max(1, round(h * 2 ** rng.uniform(-1, 1)))
    w = h if rng.random() < 0.6 else max(1, round(w * 2 ** rng.uniform(-1, 1)))
    dilated = problem.stride == (1, 1) and r == s > 1 and rng.random() < 0.06
    try:
        return Task(
            dataclasses.replace(
                problem,
                input=(max(1, round(n * 2 ** rng.uniform(-1, 1))), group_c * groups, h, w),
                weight=(k, group_c, r, s),
                groups=groups,
                padding="same" if dilated else problem.padding,  # type: ignore[arg-type]
                dilation=rng.choice((2, 2, 3, 4, 6)) if dilated else problem.dilation,  # type: ignore[arg-type]
                dtype=dtype,
                layout=rng.choice(("nchw", "nchw", "nhwc")),
                max_pool=rng.random() < 0.03,
            ),
            task.network,
        )
    except ProblemError:  # The filter no longer fits.
        return task


def free_product(rng: random.Random) -> Task:
    """Networks have few products with tiny, huge or lopsided matrices."""

    def size(low: int, high: int) -> int:
        drawn = rng.uniform(math.log2(low), math.log2(high))
        return round(2 ** (round(drawn) if rng.random() < 0.4 else drawn))

    style = rng.choice(("tiny", "tiny", "small", "small", "any", "any", "large"))
    low, high = {"tiny": (2, 12), "small": (8, 256), "any": (1, 16384), "large": (512, 16384)}[
        style
    ]
    m, n, k = (size(low, high) for _ in range(3))
    if style != "any" and rng.random() < 0.6:
        n = k = m
    batch = size(4, 65536) if high <= 256 else 1 if rng.random() < 0.8 else size(2, 32)
    dtype = rng.choice(("float32", "float32", "float32", "float64"))
    return Task(Matmul(m, n, k, batch, rng.random() < 0.15, rng.random() < 0.25, dtype))
