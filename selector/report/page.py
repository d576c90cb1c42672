"""One page that needs no script, and no other file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

import numpy as np

from ...kernels import registry
from ...kernels.operations import problem_from_dict
from ..figures import card_rows, shown
from ..model import Model
from ..training.dataset import Array, Dataset
from ..workloads.summary import label
from . import charts
from .charts import Axis

_BINS = {"none": 0, "to 2%": 0.02, "to 5%": 0.05, "to 10%": 0.1, "to 20%": 0.2, "to 50%": 0.5}
_COLOURS = 8  # The last is for all other winners.
_MOST_DOTS = 2500
_SHAPE = {
    "conv2d": ("output pixels, all images", "multiplications for each pixel"),
    "matmul": ("elements of a result", "k"),
}


def render(model: Model, datasets: Sequence[Dataset], curve: Sequence[tuple[int, float]]) -> str:
    """`datasets` are the timings of the model's device, and `curve` is its learning curve."""
    card, name = model.card, escape(model.device.name)
    sections = [_card(model), _losses(model), _curve(curve), _noise(model, datasets)]
    sections += [*map(_winners, datasets), _worst(model)]
    headline = {
        "mean": "of the oracle, mean",
        "p10": "10th percentile",
        "best_single_score": "the best single kernel",
        "vendor_speedup": "over the vendor library",
    }
    figures = [
        f"<div><b>{shown(card, key)}</b>{text}</div>"
        for key, text in headline.items()
        if shown(card, key)
    ]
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
<p>Trained on {card["problems"]:,} problems. A score is the fastest kernel's time divided by that
of the chosen one, on networks or layers that the model had not seen.</p>
<div class="headline">{"".join(figures)}</div>
<div class="sections">{"".join(sections)}</div>
</main>
</html>
"""


def _section(title: str, note: str, body: str = "", kind: str = "") -> str:
    return (
        f'\n<section class="{kind}"><h2>{escape(title)}</h2><p>{escape(note)}</p>{body}</section>'
    )


def _table(header: Iterable[str], rows: Iterable[Iterable[str]], kind: str = "") -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f'<table class="{kind}">{line("th", header)}{body}</table>'


def _histogram(values: Array, x_title: str, y_title: str) -> str:
    counts = np.bincount(np.searchsorted(list(_BINS.values()), values), minlength=len(_BINS) + 1)
    return charts.bars(
        x_title, y_title, dict(zip([*_BINS, "more"], counts / len(values), strict=True))
    )


def _card(model: Model) -> str:
    card = model.card
    if not card["tested"]:
        return _section("Report card", "There are too few layers to hold any out.")
    columns = {"all": card} | (card["ops"] if len(card["ops"]) > 1 else {})
    note = f"The best single kernel is {card['best_single_kernel']}."
    if card["started_from"]:
        note += f" Training started from what is known of {', '.join(card['started_from'])}."
    return _section(
        "Report card", note, _table(["", *columns], card_rows(list(columns.values())), "figures")
    )


def _losses(model: Model) -> str:
    losses = 1 - np.array([score for score in model.held_out.values() if score is not None])
    if not len(losses):
        return ""
    chart = _histogram(losses, "speed lost against the fastest kernel", "held-out problems")
    return _section("Distribution of loss", f"The mean loss is {losses.mean():.1%}.", chart)


def _curve(curve: Sequence[tuple[int, float]]) -> str:
    if not curve:
        return ""
    counts, scores = zip(*curve, strict=True)
    x, y = Axis.powers("problems trained on", counts, 2), Axis.linear("mean score", [*scores, 1])
    dots = [(count, score, 0, f"{count:,} problems: {score:.2%}") for count, score in curve]
    note = "On one held-out fold. While it still rises, a longer tune will pay."
    return _section("Learning curve", note, charts.points(x, y, dots, joined=True))


def _noise(model: Model, datasets: Sequence[Dataset]) -> str:
    """Of the winners, since the others leave the race after few repeats."""
    noise = np.concatenate([data.noise[np.arange(len(data)), _winning(data)] for data in datasets])
    if not len(noise := noise[np.isfinite(noise)]):
        return _section(
            "Timing noise", "These timings record no spread, so their noise is unknown."
        )
    note = f"The median error of a winner's time is {np.median(noise):.1%}."
    if ceiling := shown(model.card, "noise_ceiling"):
        note += f" Against such timings, knowing the true times would score about {ceiling}."
    chart = _histogram(noise, "spread of the repeats, over the root of their number", "winners")
    return _section("Timing noise", note, chart)


def _winning(data: Dataset) -> Array:
    return np.asarray(np.nan_to_num(data.scores * data.allowed).argmax(1))


def _winners(data: Dataset) -> str:
    names = [data.kernels[column] for column in _winning(data)]
    kinds = [registry.kernel(name).family for name in names] if data.device.backend else names
    wins = Counter(kinds).most_common()
    if len(wins) > _COLOURS:
        wins[_COLOURS - 1 :] = [("others", sum(count for _, count in wins[_COLOURS - 1 :]))]
    colours = {kind: index for index, (kind, _) in enumerate(wins)}
    m, n, k = map(data.feature, ("rows", "columns", "depth"))
    across, up = (m, n * k) if data.op == "conv2d" else (m * n, k)
    dots = [
        (
            across[row],
            up[row],
            colours.get(kinds[row], _COLOURS - 1),
            f"{label(data.problems[row])}: {names[row]}",
        )
        for row in np.random.default_rng(0).permutation(len(data))[:_MOST_DOTS]
    ]
    x_title, y_title = _SHAPE[data.op]
    chart = charts.points(Axis.powers(x_title, across), Axis.powers(y_title, up), dots)
    legend = "".join(
        f'<li class="c{colours[kind]}">{escape(kind)} {count / len(data):.0%}</li>'
        for kind, count in wins
    )
    note = f"The fastest kernel on {len(dots):,} problems. Point at one to name it."
    return _section(
        f"Winners over shape: {data.op}", note, f'{chart}<ul class="legend">{legend}</ul>'
    )


def _worst(model: Model) -> str:
    rows = [
        (
            label(problem_from_dict(pick["problem"])),
            pick["picked"],
            pick["best"],
            f"{pick['score']:.0%}",
        )
        for pick in model.card["worst_picks"]
    ]
    if not rows:
        tested = model.card["tested"]
        return _section("Worst picks", "Every held-out pick was the fastest.") if tested else ""
    note = "On held-out problems. A pick that has no timing, or that failed, scores 0."
    table = _table(("problem", "picked", "fastest", "score"), rows)
    return _section("Worst picks", note, table, "wide")
