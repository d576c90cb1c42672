"""Prints the benchmarks' tables, and judges their targets."""

import statistics
from collections.abc import Iterable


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
