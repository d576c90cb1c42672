"""Decides which kernels to time again, and turns their repeats into times.

Repeats come in rounds, one for each kernel that is still in the race. A shared machine's speed
drifts by more than good kernels differ, so a repeat counts relative to the others of its round.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from statistics import median_low
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

Repeats = Mapping[int, float]
"""Milliseconds by round."""

# A kernel sits a round out while it takes this many times as long as the leader.
FIRST_MARGIN = 1.8
_MARGINS = (FIRST_MARGIN, 1.4, 1.22, 1.16, 1.12, 1.12, 1.1, 1.1, *[1.08] * 12)
# A race ends once it has had this many rounds after the first, and taken this many milliseconds.
# Noise alone costs a perfect selector about 2% against 3 repeats, and 1% against 8 or more.
_ENOUGH = ((3, 1500.0), (7, 300.0), (10, 40.0))
_BENEFIT_OF_DOUBT = 5  # Repeats.
_STALL_MS = 10.0  # What a busy host may add to a call.
_CHEAP_MS = 1.0
_BRISK_ROUNDS = (2, 7)  # After the first: the fewest, and the most.
_STEADY_MS = 250.0  # One call this long averages out a host's stalls.


def stays(repeats: Repeats, standing: float, limit: float, favourite: bool) -> bool:
    """Whether a kernel is timed again. Stalls come in spells that can cover a few repeats, so a
    favourite, or a kernel that was fast once, is not dropped on those alone."""
    if standing <= limit:
        return True
    if len(repeats) == 1:
        return favourite or standing <= limit + _CHEAP_MS
    doubtful = min(repeats.values()) <= limit or (favourite and standing <= limit + _STALL_MS)
    return doubtful and len(repeats) < _BENEFIT_OF_DOUBT


def may_end_briskly(turn: int, times: Mapping[K, float], out_of_time: bool) -> bool:
    """Whether a brisk race does without round `turn`, and those after it."""
    fewest, most = _BRISK_ROUNDS
    steady = min(times.values(), default=0) > _STEADY_MS
    return turn > most or (out_of_time and (turn > fewest or steady))


def standings(repeats: Mapping[K, Repeats]) -> dict[K, float]:
    """Tukey's median polish of the logarithms. Ties go to the lower: noise only ever adds time."""
    logs = {
        kernel: {turn: math.log(max(ms, 1e-9)) for turn, ms in its.items()}
        for kernel, its in repeats.items()
    }
    levels = {kernel: min(its.values()) for kernel, its in logs.items()}
    for _ in range(2 if levels else 0):
        offsets: dict[int, list[float]] = {}
        for kernel, its in logs.items():
            for turn, log in its.items():
                offsets.setdefault(turn, []).append(log - levels[kernel])
        drift = {turn: median_low(values) for turn, values in offsets.items()}
        usual = median_low(drift.values())
        levels = {
            kernel: usual + median_low([log - drift[turn] for turn, log in its.items()])
            for kernel, its in logs.items()
        }
    return {kernel: math.exp(level) for kernel, level in levels.items()}


def rounds(repeats: Mapping[K, Repeats]) -> Iterator[tuple[int, float]]:
    """Each round after the first, and its margin. `repeats` grows meanwhile."""
    for turn, margin in enumerate(_MARGINS, 1):
        yield turn, margin
        spent = sum(ms for its in repeats.values() for at, ms in its.items() if at)
        if any(turn >= count and spent >= ms for count, ms in _ENOUGH):
            return
