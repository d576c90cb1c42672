"""Products to profile and to learn from: their kinds, neighbours and arbitrary ones."""

import math
import random

from ..sampling import Changes
from .problem import Matmul

SHARES = {
    "linear layer": 5,
    "batched, larger": 3,
    "batched, sides up to 64": 2,
    "up to 16 rows or columns": 3,
}
_SIDES = {"tiny": (2, 12), "small": (8, 256), "any": (1, 16384), "large": (512, 16384)}
_SIDES["skinny"] = (64, 8192)  # But for one side, which is at most 32.


def kind(problem: Matmul) -> str:
    m, n, k = problem.m, problem.n, problem.k
    if problem.batch > 1:
        return "batched, sides up to 64" if max(m, n, k) <= 64 else "batched, larger"
    if min(m, n) <= 16:
        return "up to 16 rows or columns"
    return "linear layer" if problem.constant_b else "other products"


def neighbour(problem: Matmul, other: Matmul, changes: Changes) -> Matmul:
    m, n, k = map(changes.size, (problem.m, problem.n, problem.k))
    batch = changes.size(problem.batch) if problem.batch > 1 else 1
    like, dtype = changes.trait(problem, other), changes.trait(problem.dtype, other.dtype)
    return Matmul(m, n, k, batch, like.trans_a, like.trans_b, dtype, constant_b=like.constant_b)


def arbitrary(rng: random.Random, dtype: str) -> Matmul:
    """Networks have few products with tiny, huge or lopsided matrices."""

    def size(low: int, high: int) -> int:
        drawn = rng.uniform(math.log2(low), math.log2(high))
        return round(2 ** (round(drawn) if rng.random() < 0.4 else drawn))

    style = rng.choice(
        ("tiny", "tiny", "small", "small", "any", "any", "large", "skinny", "skinny")
    )
    low, high = _SIDES[style]
    m, n, k = (size(low, high) for _ in range(3))
    if style == "skinny":
        thin = size(1, 32)
        m, n, k = rng.choice(((thin, n, k), (thin, n, k), (m, thin, k), (m, n, thin)))
    elif style != "any" and rng.random() < 0.6:
        n = k = m
    batch = size(4, 65536) if high <= 256 else 1 if rng.random() < 0.8 else size(2, 32)
    trans_a, trans_b, constant_b = (rng.random() < chance for chance in (0.15, 0.25, 0.3))
    return Matmul(m, n, k, batch, trans_a, trans_b, dtype, constant_b=constant_b)
