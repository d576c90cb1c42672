"""Reads files of timings, whichever kind each is."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from ..tables import read_lines
from .collector import Collector
from .find_db import is_find_db, read_find_db
from .timings_csv import read_timings

_HEAD = 50  # Lines that decide a file's kind.


def read_timing_files(paths: Iterable[Path], device: str | None = None) -> Collector:
    """`device` names the device of every row. Otherwise a CSV does, or a find-db's file name."""
    collector = Collector()
    for path in paths:
        if any(map(is_find_db, itertools.islice(read_lines(path), _HEAD))):
            read_find_db(path, device or path.name.partition(".")[0], collector)
        else:
            read_timings(path, collector, device)
    return collector
