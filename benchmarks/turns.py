"""Times contenders in short turns, so that a drift in the host's speed falls on all of them."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

Call = Callable[[], object]
Timer = Callable[[], float]

_SELF_WARMING_S = 0.3


class Turns:
    """Each timer gives the milliseconds of one call. Every turn takes them in another order."""

    def __init__(self, timers: Mapping[str, Timer], count: int) -> None:
        self._times: dict[str, list[float]] = {name: [] for name in timers}
        shuffler = random.Random(0)
        for _ in range(count):
            for name in shuffler.sample(list(timers), len(timers)):
                wait_for_idle()
                self._times[name].append(timers[name]())

    @classmethod
    def of_calls(cls, calls: Mapping[str, Call], count: int = 7) -> "Turns":
        return cls({name: burst(call) for name, call in calls.items()}, count)

    def fastest(self, names: Iterable[str]) -> str:
        return min(names, key=self.ms)

    def ms(self, name: str) -> float:
        return statistics.median(self._times[name])

    def gain(self, name: str, over: str) -> float:
        """The median, over the turns, of how many times faster `name` was."""
        pairs = zip(self._times[over], self._times[name], strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)


def burst(call: Call, seconds: float = 0.02) -> Timer:
    """The median call of a burst. A first call, which wakes the threads, counts only if it is so
    long that waking them is nothing."""

    def timed() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def timer() -> float:
        first = timed()
        times = [first if first > _SELF_WARMING_S else timed()]
        end = time.perf_counter() + seconds - times[0]
        while time.perf_counter() < end:
            times.append(timed())
        return statistics.median(times) * 1e3

    return timer


def wait_for_idle() -> None:
    """Each library's threads spin for a while after a call, and would take a core from the next."""
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
