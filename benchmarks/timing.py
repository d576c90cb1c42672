"""Times contenders side by side."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping

Call = Callable[[], object]

# Each library's threads spin for a while after a call, and would take a core from the next.
_SETTLE_S = 0.03
_SELF_WARMING_MS = 50


def race(calls: Mapping[str, Call], rounds: int = 5, burst_s: float = 0.04) -> dict[str, float]:
    """Milliseconds a call: the median of each contender's best burst, over interleaved rounds.

    Other guests of the same host only ever add time, and do so for whole bursts.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            _wait_for_idle()
            if min(medians[name], default=0) < _SELF_WARMING_MS:
                call()
            times, end = [], time.perf_counter() + burst_s
            while (start := time.perf_counter()) < end or not times:
                call()
                times.append(time.perf_counter() - start)
            medians[name].append(statistics.median(times) * 1e3)
    return {name: min(values) for name, values in medians.items()}


def _wait_for_idle() -> None:
    for _ in range(30):
        before = time.process_time()
        time.sleep(_SETTLE_S / 3)
        if time.process_time() - before < _SETTLE_S / 30:
            return


def print_row(cells: Iterable[object]) -> None:
    """One row of a Markdown table."""
    texts = (_rounded(cell) if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(texts) + " |", flush=True)


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def print_header(*titles: str) -> None:
    print()
    print_row(titles)
    print_row(["---"] * len(titles))


def report_target(title: str, ratios: Iterable[float], target: float) -> bool:
    """Prints the geometric mean beside its target, and returns whether it reaches it."""
    values = list(ratios)
    mean = statistics.geometric_mean(values)
    verdict = "met" if mean >= target else "MISSED"
    print(
        f"{title}: {mean:.2f} ({min(values):.2f} to {max(values):.2f}); target {target}: {verdict}"
    )
    return mean >= target
