"""`kernelpick models`, `rollback` and `ship`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..kernels.errors import DataError
from ..selector.choosing.dispatch import Selector
from ..selector.models import shipped
from ..selector.models.model import Model
from ..selector.text.figures import shown
from ._output import echo, print_json, print_table
from ._shared import AsJson, DeviceName, print_card, timed_device

app = typer.Typer()


@app.command()
def models(device: DeviceName = None, as_json: AsJson = False) -> None:
    """List the versions of a device's model, and print the report card of the one in force."""
    selector = Selector()
    store, where = selector.store(), timed_device(selector, device)
    rows: list[dict[str, Any]] = []
    for stored in store.models(where.name):
        try:
            card = Model.from_bytes(store.model_data(stored.id)).card
            superseded = any(row["status"] == "in force" for row in rows)
            status = (
                "set aside" if not stored.active else "superseded" if superseded else "in force"
            )
        except DataError:
            card, status = {}, "damaged"
        created = f"{stored.created:%Y-%m-%d %H:%M:%S}"
        rows.append({"version": stored.version, "created": created, "status": status, "card": card})
    if as_json:
        print_json(rows)
        return
    if rows:
        cells = [
            (
                r["version"],
                r["created"],
                r["card"].get("problems", ""),
                shown(r["card"], "mean"),
                r["status"],
            )
            for r in rows
        ]
        print_table(("version", "created (UTC)", "problems", "mean", "status"), cells, (0, 2, 3))
    if model := selector.model(where):
        print_card(model.device, model.card)
    else:
        echo(f"{where.name} has no model.")


@app.command()
def rollback(
    version: Annotated[int | None, typer.Argument(show_default="the one in force before")] = None,
    device: DeviceName = None,
) -> None:
    """Put another stored version of a device's model in force."""
    from ..selector.training.promotion import roll_back

    selector = Selector()
    name = timed_device(selector, device).name
    echo(f"Version {roll_back(selector.store(), name, version)} is now in force for {name}.")


@app.command(hidden=True)
def ship(
    root: Annotated[Path, typer.Argument(help="A checkout of kernelpick.")] = Path(),
    device: DeviceName = None,
) -> None:
    """For maintainers: train afresh, and write the model and its timings into a checkout."""
    from ..selector.training.trainer import train, training_sets

    selector = Selector()
    timings = selector.store().timings(timed_device(selector, device).name).current()
    model = train(training_sets(timings))
    print_card(model.device, model.card)
    for path in shipped.write(root, model, timings):
        echo(f"Wrote {path}")
