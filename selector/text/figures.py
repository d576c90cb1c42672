"""Words for the figures of a report card, and for problems, as commands and pages show them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...kernels.devices import Device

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


def shown(figures: Mapping[str, Any], name: str) -> str:
    return "" if figures.get(name) is None else _FIGURES[name][1].format(figures[name])


def card_columns(card: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Figures by heading: of all problems, of each op if there are several, and of the wide error
    budget if it was tested."""
    columns = {"all": card} | (dict(card["ops"]) if len(card["ops"]) > 1 else {})
    if wide := card.get("wide"):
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
    return (
        f"Training started from the model of {', '.join(card['started_from'])}, which may have "
        "seen the held-out networks, so a network that is new to both may score lower."
    )
