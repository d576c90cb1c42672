"""What a select would answer from a model alone, for a whole table of problems."""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np

from ...kernels.constraints import Constraints
from ...kernels.errors import NoKernelError
from ..choosing.chooser import Chooser, Request
from ..choosing.state import DeviceState
from .dataset import Array, Dataset, ProblemTable
from .scoring import Picks


class Answers(NamedTuple):
    times: Array
    """Predicted milliseconds by problem and kernel. They rise in the order of the select's
    preference, and are NaN for a kernel that it does not offer."""
    confidence: Array
    """By problem, or NaN where the estimates answer."""


class Test(NamedTuple):
    """A model's answers beside the timings, by problem."""

    picks: Picks
    time_errors: Array
    """Of the pick's predicted time, as a share of its measured one."""
    confidence: Array


class Answerer:
    """Asks the ranking itself, so a borrowed model's times are corrected for the device, and
    kernels and operations that are newer than the model are treated as in any select."""

    def __init__(self, models: DeviceState) -> None:
        """`models` is what `models_for` gives."""
        self._chooser = Chooser(models, None)

    def __call__(self, table: ProblemTable, constraints: Constraints) -> Answers:
        times, confidence = np.full(table.applies.shape, np.nan), np.full(len(table), np.nan)
        columns, request = {name: i for i, name in enumerate(table.kernels)}, Request(constraints)
        for row, problem in enumerate(table.problems):
            with contextlib.suppress(NoKernelError):
                choice, least = self._chooser.choose(problem, request), 0.0
                confidence[row] = choice.confidence
                others = ((each.kernel, each.predicted_ms) for each in choice.alternatives)
                for kernel, ms in ((choice.kernel, choice.predicted_ms), *others):
                    least = max(least * (1 + 1e-9), ms or 1e-9)
                    if kernel in columns:
                        times[row, columns[kernel]] = least
        return Answers(times, confidence)

    def test(self, data: Dataset, constraints: Constraints) -> Test:
        """The pick is the model's favourite among the kernels that were timed."""
        times, confidence = self(data, constraints)
        raced = np.isfinite(data.times)
        picks = Picks.of(data, np.where(raced, np.nan_to_num(1 / times), -np.inf))
        predicted = times[np.arange(len(data)), picks.columns[:, 0]]
        # The card's best single kernel needs a score where it did not race: the predicted one.
        guesses = np.minimum(picks.scores[:, None] * predicted[:, None] / times, 0.999)
        filled = dataclasses.replace(
            data, scores=np.where(np.isnan(data.scores), guesses, data.scores)
        )
        errors = np.abs(predicted / picks.times - 1)
        return Test(dataclasses.replace(picks, data=filled), errors, confidence)
