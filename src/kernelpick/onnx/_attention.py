"""Recognises attention that is written out as two products and a softmax."""

import math

from ._formulas import both_ways, simplify, unscaled
from ._program import Line, Readers, chained, line, number

# Adding this much leaves nothing of a score, so it is the same as replacing the score.
_ABSORBING = -1e30


def _is_product(x: Line) -> bool:
    return x.op == "matmul" and not x.options and not x.operands[1].is_weight


def _unguarded(shares: Line) -> Line:
    """PyTorch turns the NaN of a query that sees no key into 0, which the kernels do too."""
    if shares.op == "where":
        test, zero, inner = shares.operands
        if zero.number == 0 and test.op == "subtract" and test.operands == [inner, inner]:
            return inner  # type: ignore[no-any-return]
    return shares


def _scores(x: Line, readers: Readers, depth: int = 4) -> tuple[Line, float, list[Line]] | None:
    """The line as a product, times a scale, plus masks."""
    if readers[x] > 1 or not depth:
        return None
    if _is_product(x):
        return x, 1.0, []
    inner, factor = unscaled(x)
    if inner is not x and (found := _scores(inner, readers, depth - 1)) and not found[2]:
        return found[0], found[1] * factor, []
    choices = list(both_ways(x, "add"))
    if x.op == "where":
        test, a, b = x.operands
        if b.number is not None and b.number <= _ABSORBING:
            choices = [(a, line("where", test, number(0), b))]
        elif a.number is not None and a.number <= _ABSORBING:
            choices = [(b, line("where", test, a, number(0)))]
        for _, mask in choices:
            mask.shape = test.shape
    for inner, mask in choices:
        if found := _scores(inner, readers, depth - 1):
            return found[0], found[1], [*found[2], mask]
    return None


def _broadcasts(mask: Line, scores: Line) -> bool:
    """Whether adding the mask leaves the scores' shape as it is."""
    if mask.shape is None or scores.shape is None or len(mask.shape) > len(scores.shape):
        return False
    pairs = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
    return all(theirs != 1 or ours == 1 for ours, theirs in pairs)


def attention(result: Line, readers: Readers) -> Line | None:
    if not _is_product(result):
        return None
    shares, v = result.operands
    softmax = _unguarded(shares)
    if softmax.op != "softmax" or softmax.options["axis"] != -1 or readers[shares] > 1:
        return None
    if softmax is not shares and readers[softmax] > 3:  # The guard reads it three times.
        return None
    if not (found := _scores(softmax.operands[0], readers)):
        return None
    product, scale, masks = found
    (q, q_scale), (keys, k_scale) = map(unscaled, product.operands)
    rank, scale = q.rank, scale * q_scale * k_scale
    if rank not in (3, 4) or not rank == keys.rank == v.rank or not 0 < scale < math.inf:
        return None
    if not all(_broadcasts(mask, product) for mask in masks):
        return None
    k = line("transpose", keys, perm=[*range(rank - 2), rank - 1, rank - 2])
    operands = [q, simplify(k, readers), v]
    if rank == 3:
        operands = [line("unsqueeze", each, axes=[0]) for each in operands]
    y = line("attention", *operands, *([chained("add", masks)] if masks else []), scale=scale)
    return y if rank == 4 else line("squeeze", y, axes=[0])
