"""Keeps a selector in step with the database, so that no request has to read it."""

import logging
import threading
import time
from collections.abc import Callable

import sqlalchemy as sa

from ..kernels import registry
from ..kernels.devices import Device
from ..kernels.errors import DataError, DeviceError
from ..selector.dispatch import Selector
from ..selector.store import schema
from ..selector.store.engine import Database
from ..selector.store.location import default_location
from .logs import event
from .settings import Settings

_RELOAD_SHARE = 0.1  # Of the time, at most, while something writes without pause.


class Catalog:
    def __init__(
        self,
        settings: Settings,
        every_device: bool = True,
        changed: Callable[[str], None] = lambda device: None,
    ) -> None:
        self._settings, self._every_device, self._changed = settings, every_device, changed
        self._database: Database | None = None
        self._seen: dict[str, int] = {}
        self._refreshing = threading.Lock()
        self._reload_s = 0.0
        self.up: bool | None = None
        self.selector = Selector()
        self.devices = {device.name: device for device in self.selector.devices()}

    def database(self) -> Database:
        self._database = self._database or Database(default_location())
        return self._database

    def device(self, name: str | None) -> Device:
        name = self._settings.device if name is None else name
        if name in registry.BACKENDS:
            return registry.backend(name).device()
        if name not in self.devices:
            raise DeviceError(f"there is no device named {name!r:.100}: /v1/devices lists them")
        return self.devices[name]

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
                self.up, self._database = False, None
                return False
            if self.up is False:
                event("database up")
            self.up = True
            return True

    def _load_changes(self) -> None:
        with self.database().transaction() as connection:
            query = sa.select(schema.devices.c.name, schema.devices.c.changes)
            changes = {row.name: row.changes for row in connection.execute(query)}
        start = time.monotonic()
        if changes != self._seen:
            self.selector.reload()
            self.devices = {device.name: device for device in self.selector.devices()}
            for name in changes:
                self._changed(name)
            self._seen = changes
        self._reload_s = time.monotonic() - start
