"""`kernelpick models`, `rollback`, `reset` and `ship`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..kernels.devices import Device
from ..kernels.errors import DataError
from ..selector.choosing.dispatch import Selector
from ..selector.models import shipped
from ..selector.models.model import Model
from ..selector.text.figures import shown
from ..selector.text.terminal import printable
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
    version: Annotated[
        int | None,
        typer.Argument(
            help="0 for the shipped or borrowed model.", show_default="the one in force before"
        ),
    ] = None,
    device: DeviceName = None,
) -> None:
    """Put another stored version of a device's model in force, or go back to the shipped one."""
    from ..selector.training.versions import NONE, roll_back

    selector = Selector()
    where = timed_device(selector, device)
    if (version := roll_back(selector.store(), where.name, version)) != NONE:
        echo(f"Version {version} is now in force for {where.name}.")
        return
    echo(f"{_what_answers(selector, where)} Its timings still answer for their own problems.")


@app.command()
def reset(
    device: DeviceName = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Undo all tuning of a device: remove its timings and models. Its pins and rules stay."""
    selector = Selector()
    where = selector.device(device)
    if not yes:
        question = f"Remove all timings and models of {where.name}, for good?"
        typer.confirm(printable(question), abort=True, err=True)
    removed = selector.store().reset(where.name)
    echo(f"Removed {removed['timings']:,} timings and {removed['models']:,} models.")
    echo(_what_answers(selector, where))


def _what_answers(selector: Selector, device: Device) -> str:
    selector.reload(device)
    if not (model := selector.model(device)):
        return f"{device.name} now has no model."
    if model.device.name == device.name:
        return f"The shipped model is now in force for {device.name}."
    return f"The model of {model.device.name} is now in force for {device.name}."


@app.command(hidden=True)
def ship(
    root: Annotated[Path, typer.Argument(help="A checkout of kernelpick.")] = Path(),
    device: DeviceName = None,
) -> None:
    """For maintainers: train afresh, with the help of the other processors' timings in a
    checkout, and write the model and its own timings there."""
    from ..selector.training.trainer import train, training_sets

    if not all((root / folder).is_dir() for folder in ("models", "training_data")):
        raise DataError(f"cannot ship to {root}: it lacks the folder models or training_data")
    selector = Selector()
    timings = selector.store().timings(timed_device(selector, device).name).current().undisturbed()
    model = train(training_sets(timings, peers=shipped.recorded(root)))
    print_card(model.device, model.card)
    for path in shipped.write(root, model, timings):
        echo(f"Wrote {path}")
