"""Times contenders in short turns, so that a drift in the host's speed falls on all of them."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

from timing import Call, _wait_for_idle

Timer = Callable[[], float]


class Turns:
    """Each timer gives the milliseconds of one call. Every turn takes them in another order."""

    def __init__(self, timers: Mapping[str, Timer], count: int) -> None:
        self._times: dict[str, list[float]] = {name: [] for name in timers}
        shuffler = random.Random(0)
        for _ in range(count):
            for name in shuffler.sample(list(timers), len(timers)):
                _wait_for_idle()
                self._times[name].append(timers[name]())

    def ms(self, name: str) -> float:
        return statistics.median(self._times[name])

    def gain(self, name: str, over: str) -> float:
        """The median, over the turns, of how many times faster `name` was."""
        pairs = zip(self._times[over], self._times[name], strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)


def burst(call: Call, seconds: float = 0.02) -> Timer:
    """The median call of a burst. A first call, which wakes the threads, does not count."""

    def timer() -> float:
        call()
        times, end = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or not times:
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e3

    return timer
