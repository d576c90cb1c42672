"""Reads files of timings, whichever kind each is."""

from collections.abc import Iterable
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
        head, lines = peek(read_lines(path))
        if not any(map(is_find_db, head)):
            read_timings(path, collector, device, lines)
        elif device or descriptor_of(path) is None:
            read_find_db(path, lines, device or path.name.partition(".")[0], collector)
        else:
            raise DataError(f"cannot read {path}: a find-db without a file name needs --device")
    return collector
