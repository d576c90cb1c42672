"""Attention problems for the profiler and the trainer."""

import random

from ..sampling import Changes, scaled
from .problem import LAYOUTS, Attention

SHARES = {"self": 2, "causal": 1, "decoding": 1}


def kind(problem: Attention) -> str:
    if problem.query[2] <= 4:
        return "decoding"
    return "causal" if problem.causal else "self"


def neighbour(problem: Attention, other: Attention, changes: Changes) -> Attention:
    (batch, heads, queries, width), (_, key_heads, keys, _) = problem.query, problem.key
    group, square = heads // key_heads, queries == keys
    batch, key_heads, keys, width = map(changes.size, (batch, key_heads, keys, width))
    return Attention(
        (batch, key_heads * group, keys if square else changes.size(queries), width),
        (batch, key_heads, keys, width),
        mask=not problem.causal and changes.trait(problem.mask, other.mask),
        causal=problem.causal,
        dtype=changes.trait(problem.dtype, other.dtype),
        layout=changes.trait(problem.layout, other.layout),
    )


def arbitrary(rng: random.Random, dtype: str) -> Attention:
    def size(low: float, high: float) -> int:
        return scaled(round(2 ** rng.uniform(low, high)), rng)

    batch, key_heads, keys = rng.choice((1, 1, size(0, 5))), size(1, 4), size(3, 11)
    queries = rng.choice((keys, keys, 1, size(0, 4), size(4, 10)))
    width, causal = (
        rng.choice((32, 64, 64, 128, size(4, 8))),
        queries == keys and rng.random() < 0.4,
    )
    return Attention(
        (batch, key_heads * rng.choice((1, 1, 1, 4)), queries, width),
        (batch, key_heads, keys, width),
        mask=not causal and rng.random() < 0.3,
        causal=causal,
        dtype=dtype,
        layout=rng.choice(LAYOUTS),
    )
