"""Reads and writes a bundle's file. docs/data.md describes it, and native/bundle.h reads it too."""

import contextlib
import functools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ... import _native
from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DataError, DeviceError, ProblemError
from ...kernels.operations import problem_from_dict
from ...kernels.problems import Problem
from ..choosing.sources import Lender
from ..models.model import Model
from ..store.collector import check_name
from ..store.records import Rule, Timing, Timings
from ..store.unknown import unknown_part, warn_of_unknown

_HEADER = struct.Struct(">8sIIQ")  # The magic, the format, and the contents' CRC-32 and size.

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Number = Annotated[float, Meta(ge=-1e308, le=1e308)] | None
# The fields of a Timing, with the limits that are checked when they are read.
_Row = tuple[
    str, _Count, _Number, _Count | None, _Number, _Count | None, _Number, _Number, str | None
]


class _Timed(msgspec.Struct):
    problem: dict[str, Any]
    network: str | None
    timings: list[_Row]


class _Rule(msgspec.Struct):
    action: Literal["pin", "deny"]
    kernel: str
    problem: dict[str, Any] | None


class _Described(msgspec.Struct):
    """A model, of which the rest is read when it is needed."""

    device: dict[str, Any]


class _Entry(_Described):
    problems: msgspec.Raw
    rules: msgspec.Raw


class _Contents(msgspec.Struct):
    devices: list[_Entry]
    models: list[msgspec.Raw]


def bundle_bytes(
    devices: Iterable[tuple[Timings, Sequence[Rule]]], models: Iterable[Model]
) -> bytes:
    entries = [
        {
            "device": timings.device.to_dict(),
            "problems": [
                {"problem": p.to_dict(), "network": timings.networks.get(p), "timings": rows}
                for p, rows in timings.rows.items()
            ],
            "rules": [rule.to_dict() for rule in rules],
        }
        for timings, rules in devices
    ]
    documents = [model.document() for model in models]
    contents = msgspec.msgpack.encode({"devices": entries, "models": documents})
    if _HEADER.size + len(contents) > _native.MAX_BUNDLE_BYTES:
        raise DataError("cannot write a bundle of more than 1 GiB: name fewer devices")
    sums = zlib.crc32(contents), len(contents)
    return _HEADER.pack(_native.BUNDLE_MAGIC, _native.BUNDLE_FORMAT, *sums) + contents


class Bundle:
    """A file whose checksum is right. A device's part is decoded when it is asked for.

    `label` names it in messages, as in "the bundle tuned.kpb".
    """

    def __init__(self, data: bytes, label: str) -> None:
        self.data, self.label = data, label
        with _reading(label):
            _native.check_bundle(data)
            contents = msgspec.msgpack.decode(memoryview(data)[_HEADER.size :], type=_Contents)
            entries = [(_device(entry), entry) for entry in contents.devices]
            models = [
                (_device(msgspec.msgpack.decode(raw, type=_Described)), raw)
                for raw in contents.models
            ]
            self._devices = {device.name: device for device, _ in entries}
            self._entries = {device.name: entry for device, entry in entries}
            if len(self._entries) < len(entries) or len({d.name for d, _ in models}) < len(models):
                raise ValueError("it holds a device twice")
        self._lenders = [
            Lender(device, functools.cache(functools.partial(self._model, raw)))
            for device, raw in models
        ]

    @classmethod
    def read(cls, file: IO[bytes], path: Path) -> "Bundle":
        """Takes no more than the header asks for, so a wrong file is refused at once."""
        with _reading(label := f"the bundle {path}"):
            data = file.read(_HEADER.size)
            # One more byte shows a file that is too long.
            data += file.read(_native.bundle_size(data) + 1 - len(data))
        return cls(data, label)

    def devices(self) -> dict[str, Device]:
        return dict(self._devices)

    def problem_counts(self) -> dict[str, int]:
        """By device. One without timings is left out."""
        with _reading(self.label):
            counts = {
                name: len(msgspec.msgpack.decode(entry.problems, type=list[msgspec.Raw]))
                for name, entry in self._entries.items()
            }
        return {name: count for name, count in counts.items() if count}

    def timings(self, device: str) -> Timings:
        """All of a device's timings, of every kernel version."""
        timings = Timings(self._devices.get(device, Device(device)), networks_given=True)
        if device not in self._entries:
            return timings
        with _reading(self.label):
            for timed in msgspec.msgpack.decode(self._entries[device].problems, type=list[_Timed]):
                if timed.timings and (problem := _known_problem(timed.problem, self.label)):
                    timings.rows.setdefault(problem, []).extend(map(Timing._make, timed.timings))
                    if timed.network:
                        timings.networks[problem] = timed.network
            for kernel in {row.kernel for rows in timings.rows.values() for row in rows}:
                check_name("kernel", kernel)
        return timings

    def answering(self, device: str) -> Timings:
        return self.timings(device).current()

    def rules(self, device: str) -> list[Rule]:
        if device not in self._entries:
            return []
        with _reading(self.label):
            stored = msgspec.msgpack.decode(self._entries[device].rules, type=list[_Rule])
            return list(_rules(stored, self.label))

    def lenders(self, device: str | None = None) -> list[Lender]:
        return list(self._lenders)

    def models(self) -> list[Model]:
        return [model for lender in self._lenders if (model := lender.read())]

    def check(self) -> None:
        """Decodes every part, so that none can fail later."""
        self.models()
        for name in self._devices:
            self.timings(name)
            self.rules(name)

    def _model(self, raw: msgspec.Raw) -> Model:
        with _reading(self.label):
            return Model.from_msgpack(bytes(raw))


def read_bundle(path: Path) -> Bundle:
    """The same object, for as long as the file stays the same."""
    with _reading(f"the bundle {path}"):
        status = path.stat()
    return _read_version(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(1)
def _read_version(path: Path, version: object) -> Bundle:
    with _reading(f"the bundle {path}"):
        file = path.open("rb")
    with file:
        return Bundle.read(file, path)


class _ListedRules(msgspec.Struct):
    device: str
    rules: list[_Rule]


def read_listed_rules(text: bytes, label: str) -> tuple[Device, list[Rule]]:
    """From the JSON in which the service lists a device's rules."""
    with _reading(label):
        listed = msgspec.json.decode(text, type=_ListedRules)
        check_name("device", listed.device)
        return Device(listed.device), list(_rules(listed.rules, label))


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {label}: {error.strerror or error}") from error
    except RecursionError as error:
        raise DataError(f"cannot read {label}: it is nested too deeply") from error
    except (ValueError, msgspec.DecodeError, DataError, DeviceError, ProblemError) as error:
        raise DataError(f"cannot read {label}: {error}") from error


def _device(described: _Described) -> Device:
    device = Device.from_dict(described.device)
    check_name("device", device.name)
    if not device.imported:
        registry.backend(device.backend).check(device)
    return device


def _known_problem(description: dict[str, Any], label: str) -> Problem | None:
    if part := unknown_part(description):
        warn_of_unknown(part, label)
        return None
    return problem_from_dict(description)


def _rules(stored: Iterable[_Rule], label: str) -> Iterator[Rule]:
    for rule in stored:
        if not rule.kernel.isprintable() or (rule.action == "pin" and rule.problem is None):
            raise ValueError("a rule is not printable, or pins no problem")
        if rule.problem is None:
            yield Rule(rule.action, rule.kernel)
        elif problem := _known_problem(rule.problem, label):
            yield Rule(rule.action, rule.kernel, problem)
