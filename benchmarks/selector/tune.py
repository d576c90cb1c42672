"""Runs real tunes on this processor, and scores them against a second, independent timing.

python benchmarks/selector/tune.py training_data/DEVICE.timings.csv.xz [--budgets 60 600]

The file holds this processor's timings from `kernelpick profile`. Each tune starts from an empty
database, and a shipped model that learnt from this processor is hidden. For the scores, the tune's
training is repeated four times, each without the networks that are then tested. The borrowed model
has seen those networks on its own processor; left_out.py takes them from it too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import public
import scoring

from kernelpick.cli import main as command
from kernelpick.kernels import registry
from kernelpick.selector.choosing.state import models_for
from kernelpick.selector.models import shipped
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.records import Timings
from kernelpick.selector.training.promotion import retrain

HERE = registry.backend("cpu").device()
_AS_COMMAND = "--as-command"


def hide_own_models() -> None:
    def knows_it(path: Path) -> bool:
        model = shipped.read_model(path)
        return HERE.name in (model.device.name, *model.card.get("pooled_with", ()))

    others = [path for path in shipped.model_files() if not knows_it(path)]
    shipped.model_files = lambda: others


def tune(home: Path, budget: float) -> tuple[Timings, float]:
    """What `kernelpick tune` timed, and the seconds that it took."""
    environment = os.environ | {"KERNELPICK_HOME": str(home), "KERNELPICK_DB": ""}
    arguments = [sys.executable, __file__, _AS_COMMAND, "tune", "--budget", str(budget)]
    start = time.perf_counter()
    subprocess.run(arguments, env=environment, check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - start
    return Store(home / "kernelpick.db").timings(HERE.name), seconds


def held_out(timed: Timings, reference: Timings, folder: Path) -> scoring.Tally:
    tally = scoring.Tally()
    for fold in range(scoring.FOLDS):
        store = Store(folder / f"fold-{fold}.db")
        store.add([scoring.part(timed, fold.__ne__)])
        retrain(store, HERE.name)
        tally.add(models_for(store, HERE), scoring.part(reference, fold.__eq__))
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--budgets", type=float, nargs="+", default=[60])
    options = parser.parse_args()
    if (reference := public.of_a_tune(options.reference)).device != HERE:
        raise SystemExit(f"{options.reference} is of {reference.device.name}, not {HERE.name}.")
    scoring.print_heading("picks")
    untuned, borrowed = scoring.Tally(), models_for(None, HERE)
    for fold in range(scoring.FOLDS):
        untuned.add(borrowed, scoring.part(reference, fold.__eq__))
    untuned.print("untuned")
    for budget in options.budgets:
        with tempfile.TemporaryDirectory() as home:
            timed, seconds = tune(Path(home), budget)
            title = f"a tune of {budget:g} s, which timed {len(timed.rows):,} in {seconds:.0f} s"
            held_out(timed, reference, Path(home)).print(title)


if __name__ == "__main__":
    hide_own_models()
    if _AS_COMMAND in sys.argv:
        sys.argv.remove(_AS_COMMAND)
        command()
    main()
