"""`kernelpick bundle` and `import`."""

from pathlib import Path
from typing import Annotated

import typer

from ..kernels.errors import DataError
from ..selector.choosing.dispatch import Selector, default_selector
from ..selector.choosing.sources import warn
from ..selector.store.location import bundle_location
from ..selector.text.destinations import descriptor_of, open_destination
from ._output import echo

app = typer.Typer()


@app.command()
def bundle(
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    device: Annotated[
        list[str] | None,
        typer.Option(help="cpu, cuda or a device's name. Repeat it for more.", show_default="all"),
    ] = None,
) -> None:
    """Write the models, measurements and rules into one file, for KERNELPICK_BUNDLE."""
    from ..selector.bundle.file import Bundle
    from ..selector.bundle.gathering import gather

    selector = default_selector()
    selector.reload()  # A database that fails must stop this, where a select would go on without.
    data = gather(selector, [selector.device(name) for name in device or ()])
    written = Bundle(data, "the new bundle")
    written.check()
    try:
        _check_not_an_input(output)
        with open_destination(output) as file:
            file.write(data)
    except OSError as error:
        raise DataError(f"cannot write {output}: {error.strerror or error}") from error
    piped = descriptor_of(output) is not None
    counts, modelled = written.problem_counts(), [each.device.name for each in written.lenders()]
    for name in dict.fromkeys([*written.devices(), *modelled]):
        problems, rules = counts.get(name, 0), len(written.rules(name))
        if not (name in modelled or problems or rules):
            warn(f"nothing is stored for {name}; `kernelpick tune` measures it")
        model = "a model" if name in modelled else "no model of its own"
        echo(f"{name}: {model}, timings of {problems:,} problems, {rules:,} rules", err=piped)
    echo(f"Wrote {output}, {len(data):,} bytes.", err=piped)


def _check_not_an_input(output: Path) -> None:
    if descriptor_of(output) is not None or not output.is_file():
        return
    with output.open("rb") as file:
        is_database = file.read(16) == b"SQLite format 3\0"
    if is_database:
        raise DataError(f"cannot write {output}: it is a database")
    if (source := bundle_location()) and output.samefile(source):
        raise DataError(f"cannot write {output}: it is being read, as KERNELPICK_BUNDLE")


@app.command("import")
def import_files(
    files: Annotated[
        list[Path],
        typer.Argument(help="Bundles, timings as CSV, MIOpen find-db files, models, or rules."),
    ],
    device: Annotated[
        str | None, typer.Option(help="Store them under this name, whatever the files say.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite stored timings, pins and network labels.")
    ] = False,
) -> None:
    """Store what was measured or learnt elsewhere: all of it or, if a file is bad, none."""
    from ..selector.bundle.importing import read_files, store_found

    found = read_files(files, device)
    stored = store_found(Selector().store(), found, replace)
    timed = found.timings.collected()
    for timings in timed:
        echo(f"{timings.device.name}: {len(timings):,} timings of {len(timings.rows):,} problems")
    for reason, count in found.timings.skipped.most_common():
        echo(f"skipped {count:,}: {reason}")
    for name, version in stored.model_versions.items():
        verdict = f"is now in force, as version {version}" if version else "was already in force"
        echo(f"The model of {name} {verdict}.")
    if any(found.rules.values()):
        kept = f"; {stored.kept_pins:,} stored pins differ, and stay" if stored.kept_pins else ""
        echo(f"Imported {stored.new_rules:,} new rules{kept}.")
    if timed or not (found.models or any(found.rules.values())):
        known = sum(map(len, timed)) - stored.new_timings
        rest = f"; {known:,} were already stored, and {'are replaced' if replace else 'stay'}"
        echo(f"Imported {stored.new_timings:,} new timings{rest if known else ''}.")
