"""Entering a traced graph costs tens of microseconds, more than some whole models take."""

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ._gradients import Inputs, copied

_MOST_PARAMETERS, _MOST_ELEMENTS = 1 << 20, 1 << 14  # Beyond these, a trial is not worth its time.
_RUNS = 8
_CLEAR_LOSS = 1.4


def elements(args: Any, kwargs: Any) -> float:
    """In all arguments; infinite if one is not a CPU tensor, whose cost its size would tell."""
    total = 0
    for value in (*args, *kwargs.values()):
        if not (isinstance(value, Tensor) and value.is_cpu):
            return float("inf")
        total += value.numel()
    return total


def tiny_elements(
    model: nn.Module, eager: Callable[..., Any], traced: Callable[..., Any], example: Inputs
) -> float:
    """The example's elements, if `traced(args, kwargs)` is clearly the slower on it, or else 0."""
    size = elements(*example)
    if size > _MOST_ELEMENTS or sum(map(Tensor.numel, model.parameters())) > _MOST_PARAMETERS:
        return 0
    ours, theirs = (_seconds(f, example) for f in (traced, lambda a, k: eager(*a, **k)))
    return size if ours > _CLEAR_LOSS * theirs else 0


def _seconds(call: Callable[..., Any], example: Inputs) -> float:
    times = []
    for _ in range(_RUNS):
        inputs, start = copied(example), time.perf_counter()
        call(*inputs)
        times.append(time.perf_counter() - start)
    return min(times)
