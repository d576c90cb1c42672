"""Compares a refined model with the one in force, on held-out problems, and writes its card."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...kernels.constraints import DEFAULT
from ..choosing.state import DeviceState
from ..models.model import Model
from ..profiling.budgets import WIDE
from . import card
from .answers import Answerer, Test
from .dataset import Array, Dataset
from .refinement import Fold
from .scoring import by_digest

_NINETY_FIVE = 1.96


class Pairs(NamedTuple):
    """Two models' scores on the same problems."""

    new: Array
    old: Array


class Contest:
    """Each fold's twin of a new model, and the incumbent, on that fold's held-out problems."""

    def __init__(
        self, folds: Sequence[Fold], in_force: DeviceState, same_picks: bool = False
    ) -> None:
        """With `same_picks`, the twins differ from the incumbent only in their times."""
        assert in_force.model
        self._in_force, self._incumbent = in_force, in_force.model
        self._default: list[Test] = []
        self._wide: list[Test] = []
        for model, held_out in folds:
            answer = Answerer(in_force.led_by(model))
            self._default += [answer.test(data, DEFAULT) for data in held_out]
            self._wide += [answer.test(d, WIDE) for d in map(Dataset.wide, held_out) if len(d)]
        self.default, self._old_errors = self._paired(self._default, wide=False)
        self.wide, _ = self._paired(self._wide, wide=True)
        self._same_picks = same_picks
        if same_picks:
            self.default = Pairs(self.default.old, self.default.old)

    def _paired(self, tests: Sequence[Test], wide: bool) -> tuple[Pairs, Array]:
        """Where the incumbent learnt from a timing, it stands on what it scored with that held
        out. Also returns the errors of its times on the other problems."""
        if not tests:
            return Pairs(np.empty(0), np.empty(0)), np.empty(0)
        old, learnt = self._incumbent, self._incumbent.held_out
        answer = Answerer(self._in_force)
        theirs = [answer.test(test.picks.data, WIDE if wide else DEFAULT) for test in tests]
        digests = [digest for test in tests for digest in test.picks.data.digests]
        seen = np.array([digest in learnt for digest in digests], bool)
        recorded = np.array(
            [(old.held_out_wide if wide else learnt).get(d) for d in digests], float
        )
        new, now = (
            np.concatenate([test.picks.scores for test in each]) for each in (tests, theirs)
        )
        before = np.where(seen, recorded, now)
        errors = np.concatenate([test.time_errors for test in theirs])[~seen]
        return Pairs(new[np.isfinite(before)], before[np.isfinite(before)]), errors

    def time_errors(self) -> tuple[float | None, float | None]:
        """The median relative errors of the new model's predicted times, and of the old one's."""
        new = _median(np.concatenate([[], *(test.time_errors for test in self._default)]))
        if 2 * len(self._old_errors) < len(self.default.new):  # It learnt from most of them.
            return new, self._incumbent.card.get("time_error")
        return new, _median(self._old_errors)

    def carded(
        self, model: Model, timed: Sequence[Dataset], base: DeviceState, curve: Mapping[int, Array]
    ) -> Model:
        """`model` with its card. `curve` has held-out scores by the problems learnt from."""
        parts, wide = ([test.picks for test in each] for each in (self._default, self._wide))
        report = {"problems": sum(map(len, timed))} | _figures(self._default)
        if wide:
            count = {"problems": sum(len(picks.data) for picks in wide)}
            report["wide"] = count | card.wide_figures(wide, parts) | _figures(self._wide)
        report |= {
            "started_from": sorted(
                {m.device.name for data in timed if (m := base.model_of(data.op))}
            ),
            "ops": {
                data.op: {"problems": len(data)}
                | card.figures([picks for picks in parts if picks.data.op == data.op])
                for data in timed
                if len(data)
            },
            "worst_picks": card.worst_picks(parts),
            "verdict": self._verdict(curve),
        }
        held_out = dict.fromkeys(d for data in timed for d in data.digests) | by_digest(parts)
        held_out_wide = by_digest(wide)
        if self._same_picks:  # On what the incumbent learnt from, its twins are not held out.
            old = self._incumbent
            held_out |= {d: old.held_out[d] for d in held_out.keys() & old.held_out.keys()}
            held_out_wide |= {d: s for d, s in old.held_out_wide.items() if d in held_out_wide}
            report |= card.score_figures(self.default.old)
        return dataclasses.replace(
            model, card=report, held_out=held_out, held_out_wide=held_out_wide
        )

    def _verdict(self, curve: Mapping[int, Array]) -> dict[str, Any]:
        new = self.default.new
        verdict: dict[str, Any] = {"against": self._incumbent.device.name, "problems": len(new)}
        if len(new) < 2:
            return verdict
        verdict |= _compared(self.default) | {"same_picks": self._same_picks}
        if len(self.wide.new) > 1 and not self._same_picks:
            verdict["wide"] = _compared(self.wide)
        verdict |= dict(zip(("time_after", "time_before"), self.time_errors(), strict=True))
        verdict["curve"] = [
            [count, card.rounded(scores.mean())] for count, scores in curve.items() if count
        ]
        if len(curve) > 1:
            *_, half, whole = curve.values()
            verdict["still_rising"] = bool((whole - half).mean() > _margin(whole - half))
        return verdict


def _figures(tests: Sequence[Test]) -> dict[str, Any]:
    figures = card.figures([test.picks for test in tests])
    if tests:
        confidence = np.concatenate([test.confidence for test in tests])
        scores = np.concatenate([test.picks.scores for test in tests])
        if (known := np.isfinite(confidence)).any():
            figures["calibration_error"] = card.calibration_error(confidence[known], scores[known])
        figures["time_error"] = _median(np.concatenate([test.time_errors for test in tests]))
    return figures


def _compared(pairs: Pairs) -> dict[str, Any]:
    new, old = pairs
    means = {"before": card.rounded(old.mean()), "after": card.rounded(new.mean())}
    return {"problems": len(new), **means, "margin": _margin(new - old)}


def _margin(differences: Array) -> float:
    """Half the width of the 95% interval of their mean."""
    return card.rounded(_NINETY_FIVE * differences.std(ddof=1) / np.sqrt(len(differences)))


def _median(values: Array) -> float | None:
    known = values[np.isfinite(values)]
    return card.rounded(np.median(known)) if len(known) else None
