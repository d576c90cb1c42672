"""Keeps selectors in step with the database or the bundle, so that no request has to read it."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DataError, DeviceError
from ...selector.bundle.file import Bundle, read_bundle
from ...selector.choosing.dispatch import Selector
from ...selector.choosing.frozen import frozen_by_environment
from ...selector.models.model import Model
from ...selector.store import schema
from ...selector.store.database import Store
from ...selector.store.engine import Database, DatabaseError
from ...selector.store.location import bundle_location
from ..logs import event
from ..settings import Settings

# While another process writes without pause, at most this share of the time goes to reloading.
_RELOAD_SHARE = 0.1


class NotProbed(Exception):
    """This machine's device of a back end is not known until `DeviceSelectors.probe` has run."""

    def __init__(self, backend: str) -> None:
        super().__init__(backend)
        self.backend = backend


class LoadedDevice(NamedTuple):
    """A device with a selector of its own, which is loaded aside and then swapped in whole."""

    device: Device
    selector: Selector

    @property
    def model(self) -> Model | None:
        return self.selector.model(self.device)


class DeviceSelectors:
    """A selector for each device. With `only_here`, that is the default device, and this machine's
    others once they are asked for. `changed` is called after one is replaced or dropped."""

    def __init__(
        self,
        settings: Settings,
        only_here: bool = False,
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        self._settings, self._only_here, self._changed = settings, only_here, changed
        self.default = registry.backend(settings.device).device()
        self.frozen = frozen_by_environment()
        self._bundle_path = bundle_location()
        self.bundle: Bundle | None = None
        """The one in force, if it answers in place of a database."""
        self._bundle_complaint = ""
        self.loaded: dict[str, LoadedDevice] = {}
        """By device name. It is replaced and never changed, so readers need no lock."""
        self.up: bool | None = None
        """Whether the database answered the last refresh, or None before the first."""
        self._probed = {settings.device: self.default}
        """This machine's devices, by back end."""
        self._store: Store | None = None
        self._loaded_revisions: dict[str, object] = {}
        self._refreshing, self._swapping = threading.Lock(), threading.Lock()
        self._reload_s = 0.0

    def store(self) -> Store:
        store = self._store = self._store or Selector().store()
        return store

    def database(self) -> Database:
        return self.store().database

    def find(self, name: str | None) -> LoadedDevice:
        """`name` is a device's, or a back end's for this machine's device of that kind. This only
        reads memory, so the event loop may call it. Where that fails, it raises NotProbed."""
        name = self.default.name if name is None else name
        if name not in self.loaded and (backend := name.lower()) in registry.BACKENDS:
            if backend not in self._probed:
                raise NotProbed(backend)
            name = self._probed[backend].name
        if name not in self.loaded:
            raise DeviceError(f"there is no device named {name!r:.100}: /v1/devices lists them")
        return self.loaded[name]

    def probe(self, backend: str) -> None:
        """Finds this machine's device. For cuda that imports CuPy and starts the driver, which can
        take seconds. The next refresh brings in what the database has for the device."""
        device = registry.backend(backend).device()
        self._add_missing([device])
        with self._swapping:
            self._probed = self._probed | {backend: device}

    def find_or_probe(self, name: str | None) -> LoadedDevice:
        """`find`, for callers that are not on the event loop."""
        try:
            return self.find(name)
        except NotProbed as missing:
            self.probe(missing.backend)
            return self.find(name)

    def pause_s(self) -> float:
        """How long to wait before the next refresh."""
        return max(self._settings.poll_s, self._reload_s / _RELOAD_SHARE)

    def refresh(self) -> bool:
        """Returns whether the database answered. If not, what was loaded before stays."""
        with self._refreshing:
            if self._bundle_path:
                self._load_bundle(self._bundle_path)
                return False
            try:
                self._load_changes()
            except DataError as error:
                if self.up is not False:
                    event("database down", logging.WARNING, cause=str(error))
                self.up, self._store = False, None
                self._add_missing(self._devices(Selector.without_database()))
                return False
            if self.up is False:
                event("database up")
            self.up = True
            return True

    def _devices(self, selector: Selector) -> list[Device]:
        here = {device.name: device for device in self._probed.values()}
        others = {} if self._only_here else {device.name: device for device in selector.devices()}
        return list((here | others | here).values())

    def _load_bundle(self, path: Path) -> None:
        """Takes up a file that has been replaced, whole. If that is bad, the old one goes on."""
        try:
            if (bundle := read_bundle(path)) is self.bundle:
                return
            devices = self._devices(Selector.without_database(bundle))
            loaded = {device.name: self._without_database(device, bundle) for device in devices}
        except DataError as error:
            if not self.bundle:
                raise
            if str(error) != self._bundle_complaint:
                event("bundle not loaded", logging.WARNING, cause=str(error))
            self._bundle_complaint = str(error)
            return
        with self._swapping:
            probed = {d.name: d for d in self._probed.values() if d.name not in loaded}
            late = {name: self._without_database(d, bundle) for name, d in probed.items()}
            self.bundle, self.loaded, self._bundle_complaint = bundle, loaded | late, ""
        self._changed()
        if not self._only_here:
            event("bundle loaded", path=str(path), devices=list(bundle.devices()))

    def _load_changes(self) -> None:
        with self.database().transaction() as connection:
            query = sa.select(schema.devices.c.name, schema.devices.c.changes)
            changes = {row.name: row.changes for row in connection.execute(query)}
            active = sa.select(sa.func.sum(schema.models.c.id)).where(schema.models.c.active)
            models = connection.scalar(active)

        def revision(name: str) -> object:
            """Changes whenever the device's answers may. If it borrows a model, its revision also
            covers all the models in force."""
            loaded = self.loaded.get(name)
            own = loaded and loaded.model and not loaded.selector.state(loaded.device).borrows
            return changes.get(name), None if own else models

        here = (device.name for device in self._probed.values())
        watched = {*here, *self.loaded, *(() if self._only_here else changes)}
        self._reload_s, start = 0.0, time.monotonic()
        if all(self._loaded_revisions.get(name) == revision(name) for name in watched):
            return
        listing = Selector()
        listing.reload()
        devices = self._devices(listing)
        self._drop(self._loaded_revisions.keys() - {device.name for device in devices})
        for device in devices:
            if self._loaded_revisions.get(device.name) != revision(device.name):
                self._load(device)
                self._loaded_revisions[device.name] = revision(device.name)
        self._reload_s = time.monotonic() - start if self.up else 0.0

    def _load(self, device: Device) -> None:
        new = LoadedDevice(device, self._with_plan_file(Selector()))
        try:
            new.selector.reload(device)
        except DatabaseError:
            raise
        except DataError as error:  # One device's damaged rows must not hold up the others.
            event("device not loaded", logging.WARNING, device=device.name, cause=str(error))
            new = self.loaded.get(device.name) or self._without_database(device, None)
        with self._swapping:
            self.loaded = self.loaded | {device.name: new}
        self._changed()
        if not self._only_here and self.up is not None:
            event("loaded", device=device.name, model=new.model and new.model.device.name)

    def _drop(self, names: Collection[str]) -> None:
        """Stops answering for devices that have been removed from the database."""
        for name in names:
            with self._swapping:
                self.loaded = {key: each for key, each in self.loaded.items() if key != name}
            del self._loaded_revisions[name]
            self._changed()
            event("removed", device=name)

    def _add_missing(self, devices: Iterable[Device]) -> None:
        """Those that have no selector yet get one that answers without the database."""
        missing = [device for device in devices if device.name not in self.loaded]
        new = {device.name: self._without_database(device, self.bundle) for device in missing}
        with self._swapping:
            self.loaded = new | self.loaded

    def _without_database(self, device: Device, bundle: Bundle | None) -> LoadedDevice:
        selector = self._with_plan_file(Selector.without_database(bundle))
        selector.model(device)  # Reads the model's file now, so that no request has to.
        return LoadedDevice(device, selector)

    def _with_plan_file(self, selector: Selector) -> Selector:
        selector.use_frozen(self.frozen)
        return selector
