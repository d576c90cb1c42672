"""Accounts for all of a call's time, part by part."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _ledger
from ._gradients import Inputs
from ._ledger import Ledger, Part

Call = Callable[[Any, Any], object]
"""A model, as a function of its arguments and keyword arguments."""

OUTSIDE = Part(
    "outside graphs", "Python: guards, the check of weights, and code that is not traced"
)
_TURNS = 3


class Entry(NamedTuple):
    part: Part
    calls: int
    time_ms: float


class Account(NamedTuple):
    entries: list[Entry]
    """The costliest first. Together they are one call."""
    graph_breaks: list[str]
    call_ms: float
    """Of a call whose parts are not timed."""
    eager_ms: float


def account_for(ours: Call, eager: Call, inputs: Callable[[], Inputs], outside: Part) -> Account:
    """`inputs` makes new ones for each call. `outside` is charged with what runs in no graph."""
    _timed(ours, inputs(), outside, by_part=True)  # It generates the code that charges.
    turns = [
        (
            _timed(eager, inputs(), outside).seconds[outside],
            _timed(ours, inputs(), outside).seconds[outside],
            _timed(ours, inputs(), outside, by_part=True),
        )
        for _ in range(_TURNS)
    ]
    *wholes, ledgers = zip(*turns, strict=True)
    # One call's ledger, since the medians of parts would not add up to any call.
    ledger = sorted(ledgers, key=lambda each: sum(each.seconds.values()))[_TURNS // 2]
    entries = [
        Entry(part, count, 1e3 * ledger.seconds[part]) for part, count in ledger.calls.items()
    ]
    eager_ms, call_ms = (1e3 * statistics.median(seconds) for seconds in wholes)
    entries.sort(key=lambda entry: -entry.time_ms)
    return Account(entries, list(dict.fromkeys(ledger.graph_breaks)), call_ms, eager_ms)


def _timed(call: Call, inputs: Inputs, outside: Part, by_part: bool = False) -> Ledger:
    ledger = Ledger()
    token = _ledger.current.set(ledger if by_part else None)
    try:
        ledger.charge(outside, call, *inputs)
    finally:
        _ledger.current.reset(token)
    return ledger
