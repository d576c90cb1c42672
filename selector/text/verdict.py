"""Plain words for how a refined model compares with the one that was in force before it."""

from collections.abc import Iterator, Mapping
from typing import Any

from .figures import FEW

_ENOUGH = 150  # Problems. With fewer, the learning curve is all noise.


def verdict_lines(device: str, card: Mapping[str, Any]) -> Iterator[str]:
    """None for a model that is no refinement."""
    if not (verdict := card.get("verdict")):
        return
    if (count := verdict["problems"]) < FEW:
        yield f"{count:,} held-out problems are too few to judge it: a longer tune would pay."
        return
    old = (
        "its earlier model"
        if verdict["against"] == device
        else f"the model of {verdict['against']}"
    )
    yield f"Compared with {old}, on {count:,} held-out problems:"
    if verdict.get("same_picks"):
        before = verdict.get("before", 0)
        yield f"  Picks: {before:.1%} of the best speed. They stay, since new ones did no better."
    else:
        yield f"  Picks: {_compared(verdict)}."
    if (wide := verdict.get("wide")) and wide["problems"] >= FEW and card.get("wide"):
        yield f"  With max_error={card['wide']['max_error']:g}: {_compared(wide)}."
    if None not in (errors := (verdict.get("time_before"), verdict.get("time_after"))):
        yield "  Predicted times: typically {:.0%} off with the old, {:.0%} with the new.".format(
            *errors
        )
    if count < _ENOUGH:
        yield f"A longer tune would pay: under {_ENOUGH} problems teach little, and prove less."
    elif verdict.get("still_rising"):
        yield "A longer tune would pay: the second half of these timings still improved the picks."
    else:
        yield (
            "Twice as long a tune would add little: the second half of these timings made no "
            "clear difference. To time your own layers, give the tune a workload."
        )


def _compared(figures: Mapping[str, Any]) -> str:
    before, after, margin = (figures.get(name, 0) for name in ("before", "after", "margin"))
    gain = after - before
    sure = "too close to tell" if abs(gain) <= margin else "better" if gain > 0 else "worse"
    return (
        f"{before:.1%} of the best speed with the old model, {after:.1%} with the new "
        f"({sure}: {100 * gain:+.1f} ± {100 * margin:.1f} points)"
    )
