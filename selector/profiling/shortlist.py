"""The few kernels that are worth racing on a problem, by the model in force."""

import dataclasses
import math
import random
from typing import Any

from ...kernels.constraints import ANY_ERROR, DEFAULT
from ...kernels.errors import NoKernelError
from ...kernels.kernel import Kernel
from ...kernels.problems import Problem
from ..choosing.chooser import Chooser, Request
from ..choosing.state import DeviceState

_CHANCE = 1.6  # A kernel has one if it is expected within this factor of the favourite.
_NARROW_CHANCE = 1.15
_EXPLORATION = 0.25  # How far luck may move an outsider's time, as a logarithm.


class Shortlister:
    def __init__(self, state: DeviceState) -> None:
        self._models, self._device = dataclasses.replace(state, timings={}, rules=()), state.device
        self._chooser = Chooser(self._models, None)

    def _predicted(self, problem: Problem) -> dict[str, float]:
        """Milliseconds by kernel, whatever its error."""
        try:
            choice = self._chooser.choose(problem, Request(ANY_ERROR))
        except NoKernelError:
            return {}
        others = {each.kernel: each.predicted_ms or 1e-9 for each in choice.alternatives}
        return {choice.kernel: choice.predicted_ms or 1e-9} | others

    def __call__(
        self, problem: Problem, kernels: list[Kernel[Any]], width: int
    ) -> list[Kernel[Any]]:
        """About `width` of `kernels`, and half as many in a narrower arithmetic, likeliest first.

        They are the model's favourites and those that could prove it wrong: the estimates'
        favourite, kernels that are new to the model, and one outsider. Where an exact kernel
        exists one is among them, since these timings will also answer callers who need one.
        """
        allowed = [k for k in kernels if not DEFAULT.exclusion(k, problem, self._device)]
        if not allowed:
            return kernels[:width]
        estimates = {k: max(k.estimate_ms(problem, self._device), 1e-9) for k in kernels}
        predicted = self._predicted(problem)
        favourite = min(allowed, key=lambda k: predicted.get(k.name, math.inf))
        best = predicted.get(favourite.name, 1.0)
        by_estimate = {k: ms / estimates[favourite] for k, ms in estimates.items()}
        lags = {
            k: predicted[k.name] / best if k.name in predicted else by_estimate[k] for k in kernels
        }
        new = [kernel for kernel in kernels if self._is_new(kernel)]
        lags |= {kernel: min(lags[kernel], by_estimate[kernel]) for kernel in new}

        def likeliest(among: list[Kernel[Any]], count: int, limit: float) -> list[Kernel[Any]]:
            return [k for k in sorted(among, key=lags.__getitem__)[:count] if lags[k] <= limit]

        kept = {favourite, min(allowed, key=estimates.__getitem__)}
        kept.update(likeliest(allowed, 2, math.inf), likeliest(allowed, width - 1, _CHANCE))
        kept.update(likeliest([k for k in allowed if k.exact], 1, math.inf))
        kept.update(likeliest([k for k in new if k in allowed], width // 2, _CHANCE))
        kept.update(likeliest([k for k in kernels if k not in allowed], width // 2, _NARROW_CHANCE))
        kept.update(kernel for kernel in kernels if kernel.family == "custom")  # No estimate tells.
        # The same problem always draws the same outsider, so that a second tune finds it timed.
        luck = random.Random(str(problem))
        drawn = {k: math.log(lags[k]) + luck.gauss(0, _EXPLORATION) for k in allowed}
        kept.update(sorted(set(allowed) - kept, key=drawn.__getitem__)[: int(width > 2)])
        return sorted((k for k in kernels if k in kept), key=lags.__getitem__)

    def _is_new(self, kernel: Kernel[Any]) -> bool:
        ranker = self._models.ranker_of(kernel.op)
        return ranker is not None and ranker.kernels.get(kernel.name) != kernel.version
