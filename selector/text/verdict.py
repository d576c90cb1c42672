"""Plain words for how a refined model compares with the one that was in force before it."""

from collections.abc import Iterator, Mapping
from typing import Any

from .figures import FEW

_ENOUGH = 150  # Problems. In replays, a refinement has made most of its gain by then.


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
    before, after, margin = (verdict.get(name, 0) for name in ("before", "after", "margin"))
    gain = after - before
    if gain == margin == 0:
        sure = "the same picks"
    else:
        sure = "too close to tell" if abs(gain) <= margin else "better" if gain > 0 else "worse"
        sure += f": {100 * gain:+.1f} ± {100 * margin:.1f} points, at 95% confidence"
    yield f"Compared with {old}, on {count:,} held-out problems:"
    yield f"Picks: {before:.1%} of the best speed timed before, {after:.1%} after ({sure})."
    if None not in (errors := (verdict.get("time_before"), verdict.get("time_after"))):
        yield "Predicted times: typically {:.0%} off before, {:.0%} after.".format(*errors)
    if count < _ENOUGH:
        yield f"A longer tune would pay: most of the gain takes about {_ENOUGH} problems."
    elif verdict.get("still_rising"):
        yield "A longer tune would pay: the second half of these timings still improved the picks."
    else:
        yield (
            "A longer tune would add little: the second half of these timings made no clear "
            "difference. To time your own layers, give the tune a workload."
        )
