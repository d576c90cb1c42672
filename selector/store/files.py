"""Reads files of timings, whichever kind each is."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ...kernels.errors import DataError
from ..text.destinations import descriptor_of
from ..text.tables import peek, read_lines
from .collector import Collector, check_name
from .find_db import is_find_db, read_find_db
from .timings_csv import read_timings


def read_timing_files(paths: Iterable[Path], device: str | None = None) -> Collector:
    """`device` names the device of every row. Otherwise a CSV does, or a find-db's file name."""
    if device:
        check_name("device", device)
    collector = Collector()
    for path in paths:
        read_timing_file(path, read_lines(path), device, collector)
    return collector


def read_timing_file(path: Path, lines: Iterator[str], device: str | None, into: Collector) -> None:
    head, lines = peek(lines)
    if not any(map(is_find_db, head)):
        read_timings(path, into, device, lines)
    elif device or descriptor_of(path) is None:
        read_find_db(path, lines, device or path.name.partition(".")[0], into)
    else:
        raise DataError(f"cannot read {path}: a find-db without a file name needs --device")
