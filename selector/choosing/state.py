"""Reads what is known of a device, from the database and from the shipped models."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DataError, DeviceError, KernelpickWarning
from ...kernels.problems import Problem
from ..store.records import Rule, Timing
from ..text.terminal import printable

# Models are imported where one is read: they need msgspec, which the GPU check does without.
if TYPE_CHECKING:
    from ..models.model import Model
    from ..store.database import Store


@dataclass(frozen=True)
class DeviceState:
    """All that a selector answers from for one device."""

    device: Device
    timings: dict[Problem, list[Timing]] = field(default_factory=dict)
    rules: Sequence[Rule] = ()
    model: "Model | None" = None


def warn(message: str) -> None:
    warnings.warn(printable(message), KernelpickWarning, stacklevel=2)


def is_here(device: Device) -> bool:
    """For a GPU this imports CuPy and starts the driver, so ask only if the answer matters."""
    try:
        return registry.backend(device.backend).device() == device
    except DeviceError:
        return False


def open_store(location: str | Path) -> "Store":
    from ..store.database import Store  # SQLAlchemy takes longer to import than all the rest.

    return Store(location)


def existing_store(location: str | Path | None) -> "Store | None":
    """Selecting creates no file."""
    try:
        absent = location is None or (isinstance(location, Path) and not location.exists())
    except OSError as error:
        raise DataError(f"cannot use the database {location}: {error.strerror}") from error
    return None if absent or location is None else open_store(location)


def read_state(store: "Store | None", device: Device) -> DeviceState:
    if store is None:
        return DeviceState(device, model=model_for(None, device))
    timings = store.timings(device.name).current().rows
    return DeviceState(device, timings, store.rules(device.name), model_for(store, device))


def own_model(store: "Store", device: str) -> "tuple[int, Model] | None":
    """The newest stored version that is active and whole."""
    from ..models.model import Model

    for stored in store.models(device):
        if stored.active:
            try:
                model = Model.from_bytes(store.model_data(stored.id))
            except DataError as error:
                warn(f"passing over version {stored.version} of the model of {device}: {error}")
                continue
            if model.device.name == device:
                return stored.version, model
            warn(f"passing over a model of {model.device.name}, stored for {device}")
    return None


def model_for(store: "Store | None", device: Device, stored_own: bool = True) -> "Model | None":
    """The device's own model, or else that of the device most like it."""
    if store and stored_own and (own := own_model(store, device.name)):
        return own[1]
    models = [model for model in _shipped_models() if _may_lend(model.device, device)]
    if store:
        lenders = [d for d in store.devices().values() if _may_lend(d, device)]
        lenders = [other for other in lenders if other.name != device.name]
        for lender in sorted(lenders, key=lambda other: _distance(other, device)):
            if lent := own_model(store, lender.name):
                models.insert(0, lent[1])
                break
    return min(models, key=lambda model: _distance(model.device, device), default=None)


def _shipped_models() -> Iterator["Model"]:
    from ..models import shipped

    for path in shipped.model_files():
        try:
            yield shipped.read_model(path)
        except DataError as error:
            warn(f"passing over a shipped model: {error}")


def _may_lend(lender: Device, device: Device) -> bool:
    return not device.imported and lender.backend == device.backend


def _distance(lender: Device, device: Device) -> tuple[bool, bool, float, bool, bool]:
    threads = abs(math.log((lender.threads or 1) / (device.threads or 1)))
    other = lender.name != device.name
    other_maker = lender.processor.split()[:1] != device.processor.split()[:1]
    other_processor = lender.processor != device.processor
    return other, lender.isa != device.isa, threads, other_maker, other_processor
