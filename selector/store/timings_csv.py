"""The CSV in which timings are exchanged. docs/data.md describes it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DataError, DeviceError
from ..text.tables import Table, read_lines, write_table
from .collector import Collector
from .problem_columns import (
    BASIC,
    EXTRA,
    ProblemReader,
    UnknownProblem,
    later_columns,
    problem_cells,
)
from .records import Timing, Timings, current_version

_MEASUREMENT = ("kernel_version", "spread", "repeats", "error", "prepare_ms", "failure")
_COLUMNS = (
    *("device", *BASIC, "kernel", "time_ms", "workspace_bytes"),
    *(*EXTRA, *_MEASUREMENT, "network", "device_description"),
)


def write_timings(file: IO[str], devices: Iterable[Timings]) -> None:
    devices = list(devices)
    ops = {problem.op for timings in devices for problem in timings.rows}
    columns = (*_COLUMNS, *later_columns(ops))
    write_table(file, columns, (row for timings in devices for row in _rows(timings, columns)))


def _rows(timings: Timings, columns: Sequence[str]) -> Iterator[Sequence[object]]:
    description = timings.device.to_dict()
    shared: dict[str, object] = {"device": description.pop("name")}
    if not timings.device.imported:
        shared["device_description"] = json.dumps(description, separators=(",", ":"))
    for problem, rows in timings.rows.items():
        cells = shared | problem_cells(problem) | {"network": timings.networks.get(problem)}
        for timing in rows:
            cells |= timing._asdict() | {"kernel_version": timing.version}
            yield [cells.get(column) for column in columns]


def read_timings(
    path: Path, into: Collector, named: str | None = None, lines: Iterable[str] | None = None
) -> None:
    """`lines` are the file's, if the caller has opened it already."""
    required = ("op", "kernel", "time_ms", *(() if named else ("device",)))
    table = Table(path, read_lines(path) if lines is None else lines, required)
    problem_of, described = ProblemReader(table), set()
    first_unknown, any_known = None, False
    for cells in table:
        try:
            device, problem = named or table.text("device", required=True), problem_of(cells)
        except UnknownProblem as unknown:
            into.skipped[f"{unknown.part} is unknown here"] += 1
            first_unknown = first_unknown or unknown
            continue
        any_known = True
        timing, description = _timing(table), table.text("device_description")
        try:
            if description and (device, description) not in described:
                into.describe(_device(device, description))
                described.add((device, description))
            into.add(device, problem, timing, table.text("network"))
        except (DataError, DeviceError) as error:
            raise table.error(str(error)) from error
    if first_unknown and not any_known:
        raise first_unknown


def _timing(table: Table) -> Timing:
    kernel, failure = table.text("kernel", required=True), table.text("failure") or None
    time_ms = None if failure else table.number("time_ms")
    if time_ms is None and not failure:
        raise table.error("time_ms is empty")
    return Timing(
        kernel,
        table.integer("kernel_version") or current_version(kernel),
        time_ms,
        table.integer("workspace_bytes"),
        table.number("spread"),
        table.integer("repeats"),
        table.number("error"),
        table.number("prepare_ms"),
        failure,
    )


def _device(name: str, description: str) -> Device:
    try:
        device = Device.from_dict(json.loads(description) | {"name": name})
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError("device_description is not a JSON object") from error
    registry.backend(device.backend).check(device)
    return device
