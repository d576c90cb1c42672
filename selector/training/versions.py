"""Which of a device's stored models is in force, and whether it has met today's kernels."""

import contextlib
from typing import Any

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DataError, DeviceError
from ..choosing.state import model_for
from ..models.model import Model
from ..store.database import Store

NONE = 0
"""The version that stands for no stored model, so that a shipped or borrowed one answers."""


def roll_back(store: Store, device: str, version: int | None = None) -> int:
    """Puts `version` in force, or else what was before the present one. Returns which."""
    if not (described := store.devices().get(device)):
        raise DeviceError(f"cannot roll back {device!r:.100}: the database has no such device")
    stored = store.models(device)
    if version is None:
        active = [model.version for model in stored if model.active]
        if len(active) < 2 and not (active and model_for(store, described, stored_own=False)):
            raise DataError(f"cannot roll back {device}: no earlier model was in force")
        version = [*active, NONE][1]
    if version == NONE:
        store.activate_model(device, None)
        return NONE
    if not (wanted := [model for model in stored if model.version == version]):
        raise DataError(
            f"cannot roll back {device} to version {version}: it has {len(stored)} versions"
        )
    Model.from_bytes(store.model_data(wanted[0].id))
    store.activate_model(device, wanted[0].id)
    return version


def kernel_versions(device: Device) -> dict[str, int]:
    """Of the kernels that this installation can run. A tune notes them on its model's card."""
    return {k.name: k.version for k in registry.kernels_of(device.backend) if not k.missing()}


def unmet_kernels(store: Store | None, device: Device, in_force: Model | None) -> list[str] | None:
    """The kernels that are new or have changed since the device was tuned. None if it never was.

    A tune counts even if its model did not pass the gate, or was rolled back.
    """
    models = [in_force] if in_force and in_force.device.name == device.name else []
    if store and (stored := store.models(device.name)) and not stored[0].active:
        with contextlib.suppress(DataError):
            latest = Model.from_bytes(store.model_data(stored[0].id))
            models += [latest] * ("kernels" in latest.card)
    if not models:
        return None
    met = {pair for model in models for pair in _met(model).items()}
    return [name for name, version in kernel_versions(device).items() if (name, version) not in met]


def _met(model: Model) -> dict[str, Any]:
    learnt = {name: v for ranker in model.rankers.values() for name, v in ranker.kernels.items()}
    # A model lacks a kernel with a counterpart that never had a chance in a race.
    kernels = registry.kernels_of(model.device.backend)
    implied = {k.name: k.version for k in kernels if k.counterpart in learnt}
    return dict(model.card.get("kernels") or implied | learnt)
