"""Gathers the timings that files hold, and counts what it passes over."""

import math
from collections import Counter

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DataError
from ...kernels.problems import Problem
from .records import Timing, Timings

MAX_NAME = 200


class Collector:
    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()
        """Rows by the reason that they were left out."""
        self._devices: dict[str, Timings] = {}
        self._indexes: dict[tuple[str, Problem], dict[tuple[str, int], int]] = {}
        """Where the row of each kernel and version is, by device and problem."""

    def describe(self, device: Device) -> None:
        self._timings(device.name).device = device

    def add(self, device: str, problem: Problem, timing: Timing, network: str = "") -> None:
        if timing.failure is None and not (timing.time_ms or 0) > 0:
            self.skipped["the time is not positive"] += 1
            return
        check_name("kernel", timing.kernel)
        timings = self._timings(device)
        rows = timings.rows.setdefault(problem, [])
        if network:
            timings.networks[problem] = network
        index = self._indexes.setdefault((device, problem), {}).setdefault(timing[:2], len(rows))
        if index == len(rows):
            rows.append(timing)
        else:
            self.skipped["a repeat, of which the fastest was kept"] += 1
            rows[index] = min(rows[index], timing, key=lambda row: row.time_ms or math.inf)

    def collected(self) -> list[Timings]:
        return list(self._devices.values())

    def _timings(self, device: str) -> Timings:
        if device not in self._devices:
            check_name("device", device)
            self._devices[device] = Timings(Device(device), networks_given=True)
        return self._devices[device]


def check_name(kind: str, name: str) -> None:
    if not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise DataError(f"a {kind}'s name has 1 to {MAX_NAME} printable characters: {name!r:.60}")
    if kind == "device":
        check_not_reserved(name)


def check_not_reserved(device: str) -> None:
    if device.lower() in registry.BACKENDS:
        raise DataError(
            f"a device cannot be named {device}, which stands for the machine that is asked: "
            "give it another name, as with `import --device NAME`"
        )
