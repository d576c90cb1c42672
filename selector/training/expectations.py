"""A model's expectation of every kernel on a device, which a correction starts from."""

import numpy as np

from ...kernels import registry
from ...kernels.constraints import DEFAULT
from ..choosing.state import DeviceState
from ..profiling.budgets import WIDE
from ..store.records import current_version
from .answers import Answerer
from .correction import Predictions, kernel_likeness
from .dataset import Array, ProblemTable

_BEHIND = np.log(1.05)  # A kernel that a select passes over starts at least this far behind.
_UNTRIED = np.log(1.1)  # An estimate alone must lead by this much to count as a draw.


class Expectations:
    """For one op, whose `usual` problems set the scale of the features."""

    def __init__(self, models: DeviceState, usual: ProblemTable) -> None:
        self._answer = Answerer(models)
        ranker = models.ranker_of(usual.op)
        known = ranker.kernels if ranker else {}
        self._ranked = np.array(
            [
                not known or k in known or registry.kernel(k).counterpart in known
                for k in usual.kernels
            ]
        )
        self.newcomers = np.array([known.get(k) != current_version(k) for k in usual.kernels])
        """Whether each kernel is new to the model, or has changed since."""
        self.likeness = kernel_likeness(usual.kernels, self.newcomers.tolist())
        logs = _logs(usual)
        self._centre, self._spread = logs.mean(0), np.maximum(logs.std(0), 0.3)

    def of(self, table: ProblemTable) -> Predictions:
        rows = np.arange(len(table))
        logs, estimates = np.log(self._answer(table, WIDE).times), np.log(table.estimates)
        default = np.log(self._answer(table, DEFAULT).times)
        favourites = np.where(np.isnan(default), np.inf, default).argmin(1)
        logs = np.where(np.isnan(default), logs, default)
        best = logs[rows, favourites, None]
        by_estimate = estimates - estimates[rows, favourites, None] + best + _UNTRIED
        by_estimate = np.maximum(by_estimate, best + _BEHIND)
        unsure = np.isnan(logs) | self.newcomers & (self._ranked | (logs > best))
        logs = np.where(unsure, np.fmin(logs, by_estimate), logs)
        return Predictions(
            (_logs(table) - self._centre) / self._spread,
            np.where(table.applies, logs, np.nan),
            estimates,
            favourites,
            np.log(table.feature("flops") / table.feature("bytes")),
        )


def _logs(table: ProblemTable) -> Array:
    return np.log2(np.where(table.features > 0, table.features, 0.5), dtype=float)
