"""One page that needs no script, and no other file."""

from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources

import numpy as np

from ...kernels.devices import Device
from ...kernels.operations import problem_from_dict
from ..models.model import Model
from ..store.unknown import unknown_part
from ..text.figures import FEW, card_columns, card_rows, held_out_caveat, shown
from ..text.verdict import verdict_lines
from ..training.dataset import Array, Dataset
from ..workloads.summary import label
from . import charts, winners
from .charts import Axis
from .markup import section, table

_BINS = {"none": 0, "≤2%": 0.02, "≤5%": 0.05, "≤10%": 0.1, "≤20%": 0.2, "≤50%": 0.5}
_HEADLINE = {
    "mean": "of the oracle, mean",
    "p10": "of the oracle, 10th percentile",
    "best_single_score": "with the best single kernel",
    "vendor_speedup": "over the vendor library",
}


def render(
    model: Model, datasets: Sequence[Dataset], curve: Sequence[tuple[int, float]], asked: Device
) -> str:
    """`datasets` are the timings of the model's device, and `curve` is its learning curve. `asked`
    is the device that the report is for, which may only borrow the model."""
    card, name = model.card, escape(model.device.name)
    sections = [
        _verdict(model),
        _card(model),
        _losses(model),
        _curve(curve),
        _noise(model, datasets),
    ]
    sections += [*winners.sections(model, datasets), _worst(model)]
    figures = [
        f"<div><b>{shown(card, key)}</b>{text}</div>"
        for key, text in _HEADLINE.items()
        if shown(card, key)
    ]
    if gain := shown(wide := card.get("wide") or {}, "budget_speedup"):
        figures.append(f"<div><b>{gain}</b>faster with max_error={wide['max_error']:g}</div>")
    notices = "".join(f'<p class="notice">{escape(text)}</p>' for text in _caveats(model, asked))
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>kernelpick report: {name}</title>
<style>{style}</style>
<main>
<h1>Kernel selection on {name}</h1>
<p>The <dfn>oracle</dfn> always runs the kernel that was timed fastest. A pick's score is the
oracle's time divided by its own, so 100% is the best possible. The model learnt from
{card["problems"]:,} problems. To score it, it was trained again with some networks or layers
<dfn>held out</dfn>, and tested on those.</p>
{notices}
<div class="headline">{"".join(figures)}</div>
<div class="sections">{"".join(sections)}</div>
</main>
</html>
"""


def _caveats(model: Model, asked: Device) -> Iterator[str]:
    """What a reader must know before believing the figures."""
    if model.device.name != asked.name:
        yield (
            f"These figures were measured on {model.device.name}, and may not hold on "
            f"{asked.name}, which borrows that device's model. Running “kernelpick tune” on it "
            "gives it a model and a report of its own."
        )
    if caveat := held_out_caveat(model.device, model.card):
        yield f"{caveat} “kernelpick evaluate” leaves that model out."


def _histogram(values: Array, x_title: str, y_title: str) -> str:
    counts = np.bincount(np.searchsorted(list(_BINS.values()), values), minlength=len(_BINS) + 1)
    return charts.bars(
        x_title, y_title, dict(zip([*_BINS, "more"], counts / len(values), strict=True))
    )


def _verdict(model: Model) -> str:
    lines = " ".join(verdict_lines(model.device.name, model.card))
    return section("Verdict", lines) if lines else ""


def _card(model: Model) -> str:
    card = model.card
    if card["tested"] < FEW:
        return section("Report card", "Too few problems could be held out for any figure.")
    columns = card_columns(card)
    note = f"The best single kernel for each operation: {card['best_single_kernel']}."
    if card.get("wide"):
        note += (
            " The last column covers the problems on which that budget admits more kernels, with"
            " an oracle that may use them. The rest of this page keeps to the default budget."
        )
    if card["started_from"] and model.device.imported:
        lenders = ", ".join(card["started_from"])
        note += f" Training also drew on the timings of {lenders}, less the held-out layers."
    style = "figures records" if len(columns) > 3 else "figures"  # More would not fit a phone.
    return section(
        "Report card", note, table(["", *columns], card_rows(list(columns.values())), style)
    )


def _losses(model: Model) -> str:
    losses = 1 - np.array([score for score in model.held_out.values() if score is not None])
    if len(losses) < FEW:
        return ""
    chart = _histogram(losses, "speed lost against the fastest kernel", "held-out problems")
    return section("Distribution of loss", f"The mean loss is {losses.mean():.1%}.", chart)


def _curve(curve: Sequence[tuple[int, float]]) -> str:
    if not curve:
        return ""
    counts, scores = zip(*curve, strict=True)
    x = Axis.powers("problems trained on", counts, 2, "{:,}".format)
    y = Axis.linear("mean score", [*scores, 1])
    dots = [(count, score, "plain", f"{count:,} problems: {score:.2%}") for count, score in curve]
    note = "On held-out problems. While it still rises, a longer tune will pay."
    return section("Learning curve", note, charts.points(x, y, dots, joined=True))


def _noise(model: Model, datasets: Sequence[Dataset]) -> str:
    """Of the winners, since the others leave the race after few repeats."""
    each = (data.noise[np.arange(len(data)), winners.columns(data)] for data in datasets)
    noise = np.concatenate([[], *each])
    if not len(noise := noise[np.isfinite(noise)]):
        return section("Timing noise", "These timings record no spread, so their noise is unknown.")
    note = f"The median error of a winner's time is {np.median(noise):.1%}."
    if ceiling := shown(model.card, "noise_ceiling"):
        note += f" Against such timings, knowing the true times would score about {ceiling}."
    chart = _histogram(noise, "spread of the repeats / √repeats", "winners")
    return section("Timing noise", note, chart)


def _worst(model: Model) -> str:
    rows = [
        (
            unknown_part(pick["problem"]) or label(problem_from_dict(pick["problem"])),
            pick["picked"],
            pick["best"],
            f"{pick['score']:.0%}",
        )
        for pick in model.card["worst_picks"]
    ]
    if not rows:
        tested = model.card["tested"]
        return section("Worst picks", "Every held-out pick was the fastest.") if tested else ""
    note = "On held-out problems. A pick that has no timing, or that failed, scores 0."
    body = table(("problem", "picked", "fastest", "score"), rows, "records")
    return section("Worst picks", note, body, "wide")
