"""Scores what a select would answer against timings that the models behind it never saw."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from kernelpick.kernels.constraints import DEFAULT
from kernelpick.selector.choosing.state import DeviceState
from kernelpick.selector.profiling.budgets import WIDE
from kernelpick.selector.store.records import Timings
from kernelpick.selector.training.answers import Answerer
from kernelpick.selector.training.dataset import Dataset, datasets, layer_of

FOLDS = 4
COLUMNS = "problems | mean | 10th percentile | worst | error of `predicted_ms` | pick did not race"


def part(timings: Timings, keeps: Callable[[int], bool]) -> Timings:
    """Some folds. A family of networks lies in the same one on every device."""

    def fold(group: str) -> int:
        return zlib.crc32(group.encode()) % FOLDS

    rows = {
        problem: its
        for problem, its in timings.rows.items()
        if keeps(fold(timings.networks.get(problem) or layer_of(problem)))
    }
    return Timings(timings.device, rows, timings.networks)


@dataclass
class Scores:
    """By problem. Where the pick did not race, the best ranked kernel that did stands in."""

    scores: list[float] = field(default_factory=list)
    time_errors: list[float] = field(default_factory=list)
    stand_ins: list[bool] = field(default_factory=list)

    def add(self, answer: Answerer, tables: Iterable[Dataset], wide: bool) -> None:
        constraints = WIDE if wide else DEFAULT
        for data in filter(len, tables):
            test, times = answer.test(data, constraints), answer(data, constraints).times
            self.scores += test.picks.scores.tolist()
            self.time_errors += test.time_errors.tolist()
            picks = np.nan_to_num(times, nan=np.inf).argmin(1)
            self.stand_ins += (picks != test.picks.columns[:, 0]).tolist()

    def __str__(self) -> str:
        shares = np.mean(self.scores), np.quantile(self.scores, 0.1), min(self.scores)
        shares += np.nanmedian(self.time_errors), np.mean(self.stand_ins)
        return " | ".join([f"{len(self.scores):,}", *(f"{share:.1%}" for share in shares)])


class Tally:
    """Scores of every operation, under the default error budget and the wide one."""

    def __init__(self) -> None:
        self.default, self.wide = Scores(), Scores()

    def add(self, models: DeviceState, reference: Timings) -> None:
        answer, tables = Answerer(models), list(datasets(reference).values())
        self.default.add(answer, tables, wide=False)
        self.wide.add(answer, map(Dataset.wide, tables), wide=True)

    def print(self, title: str) -> None:
        for budget, scores in (("default", self.default), (f"{WIDE.max_error:g}", self.wide)):
            if scores.scores:
                print(f"| {title} | {budget} | {scores} |", flush=True)


def print_heading(title: str) -> None:
    print(f"| {title} | error budget | {COLUMNS} |\n" + "| --- " * 8 + "|")
