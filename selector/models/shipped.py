"""The models that come with the package, and the timings behind them."""

import functools
import json
from importlib import resources
from pathlib import Path

from ...kernels.devices import device_name
from ...kernels.errors import DataError
from ..store.files import read_timing_files
from ..store.records import Timings
from ..store.timings_csv import write_timings
from ..text.tables import replacing
from .model import Model

MODEL_SUFFIX = ".model.json.gz"
TIMINGS_SUFFIX = ".timings.csv.xz"


@functools.cache
def model_files() -> list[Path]:
    files = resources.files("kernelpick.models").iterdir()
    return sorted(Path(str(file)) for file in files if file.name.endswith(MODEL_SUFFIX))


def timings(model: Model) -> Timings | None:
    """Those behind a shipped model."""
    name = device_name(model.device.name) + TIMINGS_SUFFIX
    if not (path := Path(str(resources.files("kernelpick.training_data") / name))).exists():
        return None
    return read_timing_files([path]).collected()[0]


def recorded(root: Path) -> list[Timings]:
    """Every device's timings in a checkout."""
    paths = sorted((root / "training_data").glob(f"*{TIMINGS_SUFFIX}"))
    return read_timing_files(paths).collected() if paths else []


def write(root: Path, model: Model, timings: Timings) -> list[Path]:
    """Into a checkout: the model, its report card to read, and the timings."""
    name = device_name(model.device.name)
    card = root / "models" / f"{name}.card.json"
    table = root / "training_data" / f"{name}{TIMINGS_SUFFIX}"
    with replacing(card) as file:
        file.write(json.dumps(model.card, indent=1) + "\n")
    with replacing(table) as file:
        write_timings(file, [timings])
    (path := card.with_name(name + MODEL_SUFFIX)).write_bytes(model.to_bytes())
    return [path, card, table]


def read_model(path: Path) -> Model:
    try:
        return Model.from_bytes(path.read_bytes())
    except (OSError, DataError) as error:
        raise DataError(f"cannot use {path}: {getattr(error, 'strerror', error)}") from error
