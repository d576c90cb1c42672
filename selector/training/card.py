"""The report card: how picks for held-out problems compare with the oracle's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...kernels import registry
from ..models.model import NEAR_BEST
from ..profiling.budgets import WIDE
from .dataset import Array, Dataset
from .scoring import Picks

_WORST_PICKS = 12
_IQR_TO_ERROR = 1.2533 / 1.349  # From an interquartile range to the standard error of a median.


def figures(parts: Sequence[Picks]) -> dict[str, Any]:
    """Scores are shares of the oracle's speed, from 0 to 1. None stands for what is not known."""
    if not parts:
        return {"tested": 0}
    scores = np.concatenate([part.scores for part in parts])
    vendor = np.concatenate([_over_vendor(part) for part in parts])
    single, single_score = _best_single(parts)
    return {
        **score_figures(scores),
        "top2_timed": rounded(np.concatenate([part.top_two for part in parts]).mean()),
        "best_single_kernel": single,
        "best_single_score": rounded(single_score),
        "vendor_speedup": _geometric_mean(vendor),
        "noise_ceiling": _noise_ceiling([part.data for part in parts]),
    }


def score_figures(scores: Array) -> dict[str, Any]:
    return {
        "tested": len(scores),
        "mean": rounded(scores.mean()),
        "p10": rounded(np.quantile(scores, 0.1)),
        "worst": rounded(scores.min()),
        "top1_accuracy": rounded(np.mean(scores >= 1)),
    }


def wide_figures(wide: Sequence[Picks], default: Sequence[Picks]) -> dict[str, Any]:
    """The figures under the wide budget, and how much faster its picks ran than the default's."""
    before = {
        p: ms for part in default for p, ms in zip(part.data.problems, part.times, strict=True)
    }
    ratios = np.concatenate([[before[p] for p in part.data.problems] / part.times for part in wide])
    return {"max_error": WIDE.max_error, **figures(wide), "budget_speedup": _geometric_mean(ratios)}


def worst_picks(parts: Sequence[Picks]) -> list[dict[str, Any]]:
    rows = []
    for part in parts:
        data, scores = part.data, part.scores
        for row in np.argsort(scores)[:_WORST_PICKS]:
            best = np.nanargmax(np.where(data.allowed[row], data.scores[row], 0))
            names = {"picked": data.kernels[part.columns[row, 0]], "best": data.kernels[best]}
            rows.append(
                {"problem": data.problems[row].to_dict(), "score": rounded(scores[row])} | names
            )
    return sorted((row for row in rows if row["score"] < 1), key=lambda row: row["score"])[
        :_WORST_PICKS
    ]


def calibration_error(confidence: Array, scores: Array) -> float:
    """The mean gap between confidence and how often picks were near the best, over five bins."""
    gaps = (confidence - (scores >= NEAR_BEST))[np.argsort(confidence)]
    return rounded(sum(abs(part.sum()) for part in np.array_split(gaps, 5)) / len(gaps))


def _best_single(parts: Sequence[Picks]) -> tuple[str, float]:
    """For each op, the one kernel that does best, chosen in hindsight."""
    totals: dict[str, Array] = {}
    for part in parts:
        data = part.data
        totals[data.op] = totals.get(data.op, 0) + np.nansum(data.scores * data.allowed, axis=0)
    kernels = {part.data.op: part.data.kernels for part in parts}
    names = ", ".join(kernels[op][total.argmax()] for op, total in totals.items())
    return names, sum(total.max() for total in totals.values()) / sum(len(p.data) for p in parts)


def _over_vendor(part: Picks) -> Array:
    """Speed-ups over the fastest vendor library, or NaN unless both were timed."""
    data = part.data
    if data.device.imported:
        return np.empty(0)
    vendors = [registry.kernel(name).family == "vendor" for name in data.kernels]
    theirs = np.fmin.reduce(np.where(data.allowed & vendors, data.times, np.nan), axis=1)
    return np.asarray(theirs / part.times)


def _geometric_mean(ratios: Array) -> float | None:
    """Of those that are known."""
    known = ratios[np.isfinite(ratios)]
    return rounded(np.exp(np.log(known).mean())) if len(known) else None


def _noise_ceiling(datasets: Sequence[Dataset]) -> float | None:
    """What a selector that knew the true times would score against timings as noisy as these.

    It takes the measured times for true, and redraws them with the error of each median.
    """
    rng, scores = np.random.default_rng(0), []
    for data in datasets:
        data = data[np.flatnonzero(np.isfinite(data.noise).any(1))]
        true = np.where(data.allowed & np.isfinite(data.times), data.times, np.inf)
        spread = np.minimum(_IQR_TO_ERROR * np.nan_to_num(data.noise), 1)
        redrawn = true * np.exp(spread * rng.standard_normal((8, *true.shape)))
        picked = redrawn[:, np.arange(len(data)), true.argmin(1)]
        scores += (redrawn.min(2) / picked).ravel().tolist()
    return rounded(np.mean(scores)) if scores else None


def rounded(value: Any) -> float:
    return round(float(value), 5)
