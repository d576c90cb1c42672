"""Attention in float64, written for clarity."""

import numpy as np

from ...problems import Values
from .problem import Attention


def attention_reference(
    problem: Attention, q: Values, k: Values, v: Values, mask: Values | None = None
) -> Values:
    """One head at a time, since all the scores together can be large."""
    result = np.zeros(problem.output)
    group, (queries, keys) = q.shape[1] // k.shape[1], problem.scores[2:]
    masks = np.broadcast_to(0.0 if mask is None else mask, problem.scores)
    for batch, head in np.ndindex(*q.shape[:2]):
        scores = problem.scale * q[batch, head] @ k[batch, head // group].T + masks[batch, head]
        if problem.causal:
            scores[np.arange(queries)[:, None] < np.arange(keys)] = -np.inf
        largest = scores.max(axis=1, keepdims=True, initial=-np.inf)
        # A query from which every key is hidden gives zeros.
        weights = np.exp(scores - np.where(largest == -np.inf, 0, largest))
        total = weights.sum(axis=1, keepdims=True)
        result[batch, head] = weights @ v[batch, head // group] / np.where(total == 0, 1, total)
    return result
