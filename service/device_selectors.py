"""Keeps selectors in step with the database, so that no request has to read it."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from ..kernels import registry
from ..kernels.devices import Device
from ..kernels.errors import DataError, DeviceError
from ..selector.dispatch import Selector
from ..selector.frozen import frozen_by_environment
from ..selector.model import Model
from ..selector.store import schema
from ..selector.store.database import Store
from ..selector.store.engine import Database, DatabaseError
from .logs import event
from .settings import Settings

_RELOAD_SHARE = 0.1  # Of the time, at most, while something writes without pause.


class LoadedDevice(NamedTuple):
    """A device with a selector of its own, which is loaded aside and then swapped in whole."""

    device: Device
    selector: Selector

    @property
    def model(self) -> Model | None:
        return self.selector.model(self.device)

    @property
    def has_own_model(self) -> bool:
        return self.model is not None and self.model.device.name == self.device.name


class DeviceSelectors:
    """With `only_here`, it loads the default device, and this machine's others once asked."""

    def __init__(
        self,
        settings: Settings,
        only_here: bool = False,
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        self._settings, self._only_here, self._changed = settings, only_here, changed
        self.default = registry.backend(settings.device).device()
        self._frozen = frozen_by_environment()
        self.loaded: dict[str, LoadedDevice] = {}
        self.up: bool | None = None
        self._here = {self.default.name: self.default}
        self._store: Store | None = None
        self._seen: dict[str, object] = {}
        self._refreshing = threading.Lock()
        self._reload_s = 0.0

    def store(self) -> Store:
        store = self._store = self._store or Store()
        return store

    def database(self) -> Database:
        return self.store().database

    def find(self, name: str | None) -> LoadedDevice:
        """`name` is a device's, or a back end's for this machine's device of that kind."""
        name = self.default.name if name is None else name
        if name not in self.loaded and name.lower() in registry.BACKENDS:
            device = registry.backend(name.lower()).device()
            name = device.name
            if name not in self.loaded:  # The next poll brings in what is stored of it.
                self._here = self._here | {name: device}
                self.loaded = {name: self._without_database(device)} | self.loaded
        if name not in self.loaded:
            raise DeviceError(f"there is no device named {name!r:.100}: /v1/devices lists them")
        return self.loaded[name]

    def pause_s(self) -> float:
        return max(self._settings.poll_s, self._reload_s / _RELOAD_SHARE)

    def refresh(self) -> bool:
        """Returns whether the database answered. If not, what was loaded before stays."""
        with self._refreshing:
            try:
                self._load_changes()
            except DataError as error:
                if self.up is not False:
                    event("database down", logging.WARNING, cause=str(error))
                self.up, self._store = False, None
                missing = (d for d in self._devices(_offline()) if d.name not in self.loaded)
                self.loaded = {d.name: self._without_database(d) for d in missing} | self.loaded
                return False
            if self.up is False:
                event("database up")
            self.up = True
            return True

    def _devices(self, selector: Selector) -> list[Device]:
        others = {} if self._only_here else {device.name: device for device in selector.devices()}
        return list((self._here | others | self._here).values())

    def _load_changes(self) -> None:
        with self.database().transaction() as connection:
            query = sa.select(schema.devices.c.name, schema.devices.c.changes)
            changes = {row.name: row.changes for row in connection.execute(query)}
            active = sa.select(sa.func.sum(schema.models.c.id)).where(schema.models.c.active)
            models = connection.scalar(active)

        def mark(name: str) -> object:
            """A device without a model borrows another's, so any model may change its answers."""
            own = name in self.loaded and self.loaded[name].has_own_model
            return changes.get(name), None if own else models

        watched = {*self._here, *self.loaded, *(() if self._only_here else changes)}
        self._reload_s, start = 0.0, time.monotonic()
        if all(self._seen.get(name) == mark(name) for name in watched):
            return
        listing = Selector()
        listing.reload()
        for device in self._devices(listing):
            if self._seen.get(device.name) != mark(device.name):
                self._load(device)
                self._seen[device.name] = mark(device.name)
        self._reload_s = time.monotonic() - start if self.up else 0.0

    def _load(self, device: Device) -> None:
        # Workers remember answers themselves. Cached choices would also refer back to their
        # selector, and keep a replaced one in memory until a full collection.
        entry = LoadedDevice(device, Selector(cached=self._only_here))
        entry.selector.use_frozen(self._frozen)
        try:
            entry.selector.reload(device)
        except DatabaseError:
            raise
        except DataError as error:  # One device's damaged rows must not hold up the others.
            event("device not loaded", logging.WARNING, device=device.name, cause=str(error))
            entry = self.loaded.get(device.name) or self._without_database(device)
        self.loaded = self.loaded | {device.name: entry}
        self._changed()
        if not self._only_here and self.up is not None:
            event("loaded", device=device.name, model=entry.model and entry.model.device.name)

    def _without_database(self, device: Device) -> LoadedDevice:
        selector = _offline()
        selector.use_frozen(self._frozen)
        selector.model(device)
        return LoadedDevice(device, selector)


def _offline() -> Selector:
    selector = Selector()
    selector.location = None
    return selector
