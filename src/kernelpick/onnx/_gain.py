"""What the kernels gain for a model, measured in ONNX Runtime."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ._sampled import Run, SampledModel

_LEAST_TURNS, _MOST_TURNS, _BURST_SECONDS = 3, 15, 0.02


class Gain(NamedTuple):
    alone_ms: float
    ours_ms: float
    ratios: list[float]
    """Of each turn: the time alone, over the time with the kernels."""
    difference: float
    """The largest relative difference of an output from what ONNX Runtime gives alone."""

    def __str__(self) -> str:
        if math.isfinite(self.difference):
            outputs = f"The outputs differ by {self.difference:.0e}."
        else:
            outputs = "The outputs cannot be compared, as when a model draws random numbers."
        return (
            f"{self.alone_ms:.3g} ms alone and {self.ours_ms:.3g} ms with the kernels: "
            f"{statistics.median(self.ratios):.2f}x ({min(self.ratios):.2f} to "
            f"{max(self.ratios):.2f} in {len(self.ratios)} turns). {outputs}"
        )


def measure_gain(model: SampledModel, seconds: float) -> Gain:
    """The two take short turns, so that a drift in the machine's speed falls on both."""
    alone, ours = model.alone(), model.with_kernels()
    wanted = alone()
    is_repeatable = _difference(alone(), wanted) < 1e-5
    difference = _difference(ours(), wanted)
    turns, end = list[tuple[float, float]](), time.monotonic() + seconds
    while len(turns) < _LEAST_TURNS or (len(turns) < _MOST_TURNS and time.monotonic() < end):
        order = (alone, ours) if len(turns) % 2 else (ours, alone)
        times = {run: _burst_ms(run) for run in order}
        turns.append((times[alone], times[ours]))
    alone_ms, ours_ms = map(statistics.median, zip(*turns, strict=True))
    ratios = [a / b for a, b in turns]
    return Gain(alone_ms, ours_ms, ratios, difference if is_repeatable else math.inf)


def _burst_ms(run: Run) -> float:
    """The median call, after one that wakes the threads. A long call needs no such help."""
    times, end = list[float](), time.perf_counter() + _BURST_SECONDS
    while (start := time.perf_counter()) < end or not times:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times) * 1e3


def _difference(found: Sequence[Any], wanted: Sequence[Any]) -> float:
    """In the L2 norm, over the finite elements of the outputs that are real tensors."""
    worst = 0.0
    for ours, theirs in zip(found, wanted, strict=True):
        if not isinstance(theirs, np.ndarray) or theirs.dtype.kind != "f":
            continue
        finite = np.isfinite(theirs)
        if ours.shape != theirs.shape or not np.isfinite(ours[finite]).all():
            return math.inf
        a, b = ours[finite].astype(float), theirs[finite].astype(float)
        worst = max(worst, math.sqrt(np.square(a - b).sum() / (np.square(b).sum() or 1)))
    return worst
