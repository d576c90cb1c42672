"""`kernelpick train`, `evaluate` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from ..selector.choosing.dispatch import Selector
from ..selector.models import shipped
from ..selector.text.figures import shown
from ..selector.text.tables import replacing
from ._output import echo, echo_written, print_json, print_table
from ._shared import AsJson, DeviceName, print_outcome, timed_device

app = typer.Typer()

_REPORT = Path("kernelpick-report.html")
_COMPARED = {
    "mean": "mean",
    "p10": "10th percentile",
    "worst": "worst",
    "top1_accuracy": "top-1 accuracy",
    "top2_timed": "timing the top two",
}


@app.command()
def train(device: DeviceName = None, as_json: AsJson = False) -> None:
    """Train a model on the stored timings. It takes over unless the old one is better."""
    from ..selector.training.promotion import retrain

    selector = Selector()
    outcome = retrain(selector.store(), timed_device(selector, device).name)
    if as_json:
        model, promoted, reason, version = outcome
        verdict = {"version": version, "promoted": promoted, "reason": reason}
        print_json({"device": model.device.name, **verdict, "card": model.card})
    else:
        print_outcome(outcome)


@app.command()
def evaluate(device: DeviceName = None, as_json: AsJson = False) -> None:
    """Compare six selectors on the same held-out groups of problems. Stores nothing."""
    from ..selector.training.baselines import compare
    from ..selector.training.promotion import stored_training_sets

    selector = Selector()
    name = timed_device(selector, device).name
    results = compare(stored_training_sets(selector.store(), name, use_prior=False))
    if as_json:
        print_json(results)
        return
    tested = max(figures["tested"] for figures in results.values())
    echo(f"Percent of the oracle on {tested:,} held-out problems of {name}")
    rows = [[method, *(shown(f, key) or "-" for key in _COMPARED)] for method, f in results.items()]
    print_table(["selector", *_COMPARED.values()], rows, range(1, len(_COMPARED) + 1))


@app.command()
def report(
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = _REPORT,
    device: DeviceName = None,
) -> None:
    """Write one self-contained HTML page on the model in force and the timings behind it."""
    from ..selector.report.page import render
    from ..selector.training.dataset import datasets

    selector = Selector()
    where = timed_device(selector, device)
    model, curve = selector.model(where), []
    with replacing(output) as file:
        stored = selector.store().timings(model.device.name if model else where.name)
        if model and "verdict" in model.card:
            curve = model.card["verdict"].get("curve", [])
        elif model and (model.device.name != where.name or not stored.rows):
            # The page describes a model that came from elsewhere, by the timings behind that.
            stored = shipped.timings(model) or stored
        else:
            from ..selector.training import baselines, promotion, trainer

            sets = promotion.stored_training_sets(selector.store(), where.name, use_prior=False)
            model, curve = model or trainer.train(sets), baselines.learning_curve(sets)
        file.write(render(model, list(datasets(stored).values()), curve, where))
    echo_written(f"Wrote {output}", output)
