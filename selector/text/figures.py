"""Words for the figures of a report card, and for problems, as commands and pages show them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...kernels.devices import Device

FEW = 20
"""Fewer problems than this support no percentage, and cannot tell two models apart."""

_FIGURES = {
    "tested": ("held-out problems", "{:,}"),
    "mean": ("percent of the oracle, mean", "{:.1%}"),
    "p10": ("percent of the oracle, 10th percentile", "{:.1%}"),
    "worst": ("percent of the oracle, worst", "{:.1%}"),
    "top1_accuracy": ("top-1 accuracy", "{:.1%}"),
    "top2_timed": ("percent of the oracle, timing the top two", "{:.1%}"),
    "best_single_score": ("best single kernel", "{:.1%}"),
    "vendor_speedup": ("speed-up over the vendor library", "{:.2f}x"),
    "budget_speedup": ("speed-up over the default budget", "{:.2f}x"),
    "noise_ceiling": ("ceiling from timing noise", "{:.1%}"),
    "time_error": ("median error of the predicted time", "{:.0%}"),
    "calibration_error": ("calibration error of the confidence", "{:.1%}"),
}


_NEEDED = {"tested": 0, "p10": 50, "worst": 100, "calibration_error": 100}  # Problems, if not FEW.


def shown(figures: Mapping[str, Any], name: str) -> str:
    """Empty if the figure is unknown, or rests on too few problems."""
    if figures.get(name) is None or figures.get("tested", 0) < _NEEDED.get(name, FEW):
        return ""
    return _FIGURES[name][1].format(figures[name])


def card_columns(card: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Figures by heading: of all problems, of each op if there are several, and of the wide error
    budget. Those that were tested on too few problems are left out."""
    ops = {op: its for op, its in card["ops"].items() if its["tested"] >= FEW}
    columns = {"all": card} | (ops if len(card["ops"]) > 1 else {})
    if (wide := card.get("wide")) and wide["tested"] >= FEW:
        columns[f"max_error={wide['max_error']:g}"] = wide
    return columns


def card_rows(columns: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A label and a cell for each column, of the figures that any has."""
    rows = [[label, *(shown(c, name) for c in columns)] for name, (label, _) in _FIGURES.items()]
    return [row for row in rows if any(row[1:])]


def held_out_caveat(device: Device, card: Mapping[str, Any]) -> str:
    """Why the figures of a device's card may be too good, if they may.

    An imported device starts from other devices' timings, and the held-out layers are taken out of
    those. Any other starts from a finished model, out of which nothing can be taken.
    """
    if device.imported or not card["tested"] or not card["started_from"]:
        return ""
    caveat = (
        f"Training started from the model of {', '.join(card['started_from'])}, which may have "
        "seen the held-out networks, so a network that is new to both may score lower."
    )
    raced = "The oracle knows only the kernels that raced, which in a tune are the likeliest few. "
    return raced * ("verdict" in card) + caveat
