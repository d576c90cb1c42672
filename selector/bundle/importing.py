"""Reads whatever `kernelpick import` takes, and stores all of it or none."""

import codecs
import contextlib
import copy
import dataclasses
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from ... import _native
from ...kernels.devices import Device
from ...kernels.errors import DataError
from ..models.model import MAX_BYTES, Model
from ..store.collector import Collector, check_name
from ..store.database import Store
from ..store.engine import Database
from ..store.files import read_timing_file
from ..store.records import Rule
from ..text.tables import read_lines
from .file import Bundle, read_listed_rules

_GZIP = b"\x1f\x8b"
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')


@dataclasses.dataclass
class Found:
    """What some files hold."""

    timings: Collector = dataclasses.field(default_factory=Collector)
    models: dict[str, Model] = dataclasses.field(default_factory=dict)
    """By device. Of several, the last is kept."""
    rules: dict[str, list[Rule]] = dataclasses.field(default_factory=dict)
    """By device."""


class Stored(NamedTuple):
    new_timings: int
    model_versions: dict[str, int | None]
    """By device. None stands for a model that was in force already."""
    new_rules: int
    kept_pins: int
    """Stored pins that stayed, although a file pins another kernel."""


def read_files(paths: Iterable[Path], device: str | None = None) -> Found:
    """Each is a bundle, a model, the service's list of rules, or timings, by its first bytes.

    `device` replaces the name of the device that they are of.
    """
    if device:
        check_name("device", device)
    found = Found()
    for path in paths:
        try:
            with path.open("rb") as file:
                _read(file, path, device, found)
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror or error}") from error
    return found


def _read(file: io.BufferedReader, path: Path, device: str | None, found: Found) -> None:
    start = file.peek()
    # No text starts with the magic's first byte. Either half tells a bundle whose other is damaged.
    if start[:4] == _native.BUNDLE_MAGIC[:4] or start[4:8] == _native.BUNDLE_MAGIC[4:]:
        _add_bundle(Bundle.read(file, path), device, found)
    elif start.startswith(_GZIP) and _JSON_OBJECT.match(_unpacked_start(start)):
        _add_model(_model(file.read(MAX_BYTES), path), device, found)
    elif not _JSON_OBJECT.match(start):
        read_timing_file(path, read_lines(path, opened=file), device, found.timings)
    elif b'"rankers"' in (text := file.read(MAX_BYTES).removeprefix(codecs.BOM_UTF8)):
        # A browser may unpack a model that it downloads.
        _add_model(_model(gzip.compress(text, 0), path), device, found)
    else:
        owner, rules = read_listed_rules(text, f"{path} as the service's list of rules")
        found.rules.setdefault(device or owner.name, []).extend(rules)


def _unpacked_start(start: bytes) -> bytes:
    with contextlib.suppress(zlib.error):
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(start, 100)
    return b""


def _model(data: bytes, path: Path) -> Model:
    try:
        return Model.from_bytes(data)
    except DataError as error:
        raise DataError(f"cannot use {path}: {error}") from error


def _renamed(device: Device, name: str | None) -> Device:
    return dataclasses.replace(device, name=name) if name else device


def _add_model(model: Model, name: str | None, found: Found) -> None:
    device = _renamed(model.device, name)
    found.models[device.name] = dataclasses.replace(model, device=device)


def _add_bundle(bundle: Bundle, name: str | None, found: Found) -> None:
    devices = bundle.devices()
    if name and len(devices) > 1:
        raise DataError(f"cannot store {bundle.label} as {name}: it holds {len(devices)} devices")
    for device in devices.values():
        timings, stored_as = bundle.timings(device.name), _renamed(device, name)
        found.timings.describe(stored_as)
        for problem, rows in timings.rows.items():
            for row in rows:
                found.timings.add(stored_as.name, problem, row, timings.networks.get(problem, ""))
        found.rules.setdefault(stored_as.name, []).extend(bundle.rules(device.name))
    for model in bundle.models():
        _add_model(model, name if model.device.name in devices else None, found)


def store_found(store: Store, found: Found, replace: bool) -> Stored:
    """Models are put in force. Stored timings and pins stay, unless `replace`."""
    with store.database.transaction(write=True) as connection:
        store = copy.copy(store)
        store.database = _OneTransaction(store.database, connection)
        new_timings = store.add(found.timings.collected(), replace)
        versions = {name: _put_in_force(store, model) for name, model in found.models.items()}
        new_rules = kept_pins = 0
        for name, rules in found.rules.items():
            stored = set(store.rules(name))
            pinned = {rule.problem for rule in stored if rule.action == "pin"}
            fresh = [rule for rule in _binding(rules) if rule not in stored]
            added = [r for r in fresh if replace or r.action != "pin" or r.problem not in pinned]
            if added:
                store.change_rules(Device(name), add=added)
            new_rules, kept_pins = new_rules + len(added), kept_pins + len(fresh) - len(added)
    return Stored(new_timings, versions, new_rules, kept_pins)


def _binding(rules: Iterable[Rule]) -> list[Rule]:
    """Each once, and of a problem's pins the last: the database holds one."""
    return list({r._replace(kernel="") if r.action == "pin" else r: r for r in rules}.values())


def _put_in_force(store: Store, model: Model) -> int | None:
    data = model.to_bytes()
    active = [stored for stored in store.models(model.device.name) if stored.active]
    if active and store.model_data(active[0].id) == data:
        return None
    return store.add_model(model.device, data)


class _OneTransaction(Database):
    """Makes all of a store's reads and writes part of a transaction that is already open."""

    def __init__(self, database: Database, connection: sa.Connection) -> None:
        vars(self).update(vars(database))
        self._connection = connection

    @contextlib.contextmanager
    def transaction(self, write: bool = False) -> Iterator[sa.Connection]:
        yield self._connection
