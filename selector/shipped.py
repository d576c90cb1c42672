"""The models that come with the package, and the timings behind them."""

import functools
from importlib import resources
from pathlib import Path

from ..kernels.errors import DataError
from .model import Model

MODEL_SUFFIX = ".model.json.gz"
TIMINGS_SUFFIX = ".timings.csv.xz"


def _files(folder: str, suffix: str) -> dict[str, Path]:
    files = resources.files(f"kernelpick.{folder}").iterdir()
    found = sorted(Path(str(file)) for file in files if file.name.endswith(suffix))
    return {path.name.removesuffix(suffix): path for path in found}


@functools.cache
def model_files() -> dict[str, Path]:
    """By device."""
    return _files("models", MODEL_SUFFIX)


@functools.cache
def timing_files() -> dict[str, Path]:
    """By device."""
    return _files("training_data", TIMINGS_SUFFIX)


def read_model(path: Path) -> Model:
    try:
        return Model.from_bytes(path.read_bytes())
    except (OSError, DataError) as error:
        raise DataError(f"cannot use {path}: {getattr(error, 'strerror', error)}") from error
