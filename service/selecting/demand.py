"""Counts the problems that are asked about, in bounded memory."""

import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from ...kernels.problems import Problem
from ...selector.store.demand import Demand, add_demand
from ...selector.store.engine import Database

CAPACITY = 8192
_SAVED_AT_ONCE = 256

K = TypeVar("K")


class Answer(msgspec.Struct, eq=False, gc=False):
    """It hashes by identity, so counting it costs a request next to nothing."""

    device: str
    problem: Problem
    source: str
    body: bytes = b""


class Tally:
    """Requests add to it on the event loop, and other threads save it."""

    def __init__(self) -> None:
        self._recent: Counter[Answer] = Counter()
        self._unsaved: Counter[tuple[str, Problem]] = Counter()
        self._saving = threading.Lock()

    def __len__(self) -> int:
        return len(self._recent) + len(self._unsaved)

    def add(self, answers: Iterable[Answer]) -> None:
        self._recent.update(answers)
        self._recent = _bounded(self._recent)

    def take(self) -> Counter[Answer]:
        """To be called on the event loop, for `save`."""
        recent, self._recent = self._recent, Counter()
        return recent

    def save(self, recent: Counter[Answer], database: Callable[[], Database] | None) -> None:
        """Writes the largest counts. The rest wait and grow, or give way to larger ones."""
        with self._saving:
            for answer, count in recent.items():
                self._unsaved[answer.device, answer.problem] += count
            self._unsaved = _bounded(self._unsaved)
            if database and (largest := dict(self._unsaved.most_common(_SAVED_AT_ONCE))):
                add_demand(database(), largest)
                for key in largest:
                    del self._unsaved[key]

    def most_asked(self, device: str | None, limit: int) -> list[Demand]:
        """Of the counts that wait to be saved, which are all there are without a database."""
        with self._saving:
            asked = [Demand(*key, count) for key, count in self._unsaved.most_common()]
        return [each for each in asked if device in (None, each.device)][:limit]


def _bounded(counts: Counter[K]) -> Counter[K]:
    """Of equal counts the later stay, as they have had less time to grow."""
    if len(counts) <= CAPACITY:
        return counts
    return Counter(dict(sorted(counts.items(), key=operator.itemgetter(1))[-CAPACITY // 2 :]))
