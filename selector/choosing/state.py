"""Reads what is known of a device, from a database or a bundle, and from the shipped models."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ... import _native
from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DataError, DeviceError
from ...kernels.operations import OPERATIONS
from ...kernels.problems import Problem
from ..store.records import Rule, Timing
from .sources import DatabaseSource, Lender, Source, warn

# Models are imported where one is read: they need msgspec, which the GPU check does without.
if TYPE_CHECKING:
    from ..models.model import Model, Ranker
    from ..store.database import Store


@dataclass(frozen=True)
class DeviceState:
    """All that a selector answers from for one device."""

    device: Device
    timings: dict[Problem, list[Timing]] = field(default_factory=dict)
    rules: Sequence[Rule] = ()
    model: "Model | None" = None
    further_models: Sequence["Model"] = ()
    """For the operations that `model` lacks, in the order in which they are asked."""

    def model_of(self, op: str) -> "Model | None":
        return next((m for m in (self.model, *self.further_models) if m and op in m.rankers), None)

    def ranker_of(self, op: str) -> "Ranker | None":
        model = self.model_of(op)
        return model.rankers[op] if model else None

    def led_by(self, model: "Model") -> "DeviceState":
        """With `model` ahead of the others, which still answer for the operations that it lacks."""
        others = [each for each in (self.model, *self.further_models) if each]
        return DeviceState(self.device, self.timings, self.rules, model, others)

    @property
    def borrows(self) -> bool:
        """Whether another device's model answers for an operation, or would if there were one."""
        own = (
            self.model.rankers if self.model and self.model.device.name == self.device.name else ()
        )
        return any(op not in own for op in _operations(self.device))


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


def read_state(source: Source | None, device: Device) -> DeviceState:
    models = _needed(_candidates(source.lenders(device.name) if source else [], device), device)
    timings = source.answering(device.name).rows if source else {}
    rules = source.rules(device.name) if source else ()
    return DeviceState(device, timings, rules, models[0] if models else None, models[1:])


def model_for(store: "Store | None", device: Device, stored_own: bool = True) -> "Model | None":
    """The device's own model, or else that of the device most like it."""
    return next(_candidates(_lenders(store, device, stored_own), device), None)


def models_for(store: "Store | None", device: Device, stored_own: bool = True) -> DeviceState:
    """What answers for a device where no timing or rule does."""
    models = _needed(_candidates(_lenders(store, device, stored_own), device), device)
    return DeviceState(device, model=next(iter(models), None), further_models=models[1:])


def _lenders(store: "Store | None", device: Device, stored_own: bool) -> list[Lender]:
    stored = DatabaseSource(store).lenders(device.name) if store else []
    return [lender for lender in stored if stored_own or lender.device.name != device.name]


def stored_models_for(source: Source, device: Device) -> list["Model"]:
    """Those of the source's models that answer for a device."""
    stored = [Lender(d, functools.cache(read)) for d, read in source.lenders(device.name)]
    if all(lender.device.name == device.name for lender in stored):
        return [model for lender in stored[:1] if (model := lender.read())]  # Spares reading more.
    models = _needed(_candidates(stored, device), device)
    return [m for m in models if any(d.name == m.device.name and read() is m for d, read in stored)]


def _operations(device: Device) -> list[str]:
    """Those for which it may borrow a model."""
    return [op for op in OPERATIONS if not device.imported and registry.kernels(device.backend, op)]


def _needed(candidates: Iterable["Model"], device: Device) -> list["Model"]:
    """The first, and each later one that has an operation which those before it lack."""
    models: list[Model] = []
    lacking = set(_operations(device))
    for model in candidates:
        if not models or lacking & model.rankers.keys():
            models.append(model)
        if not (lacking := lacking - model.rankers.keys()):
            break
    return models


def _candidates(stored: Sequence[Lender], device: Device) -> Iterator["Model"]:
    """The device's own model, and then the lenders'. Each is read when it is reached."""
    others = []
    for lender in stored:
        if lender.device.name != device.name:
            others.append(lender)
        elif model := lender.read():
            yield model
    others += [Lender(m.device, functools.partial(_itself, m)) for m in _shipped_models()]
    for place in _native.lending_order(device, [lender.device for lender in others]):
        if model := others[place].read():
            yield model


def _itself(model: "Model") -> "Model":
    return model


def _shipped_models() -> Iterator["Model"]:
    from ..models import shipped

    for path in shipped.model_files():
        try:
            yield shipped.read_model(path)
        except DataError as error:
            warn(f"passing over a shipped model: {error}")
