"""Reads MIOpen's find-db: a line for each problem, with the times of its fastest solvers."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...kernels.errors import DataError, ProblemError
from ...kernels.operations import Conv2d
from ..text.tables import short_lines
from .collector import Collector
from .records import Timing

_SHAPE = (
    r"(\d+)-(\d+)-(\d+)-(\d+)x(\d+)-(\d+)-(\d+)-(\d+)-(\d+)-(\d+)x(\d+)-(\d+)x(\d+)-(\d+)x(\d+)"
)
_TAIL = r"-\d+-((?:[A-Za-z]+-)+?)([A-Z]+\d\w*)-([FBW])(?:_g(\d+))?"
_KEY = re.compile((_SHAPE + _TAIL).replace(r"\d+", r"\d{1,10}"))
_ANY_KEY = re.compile(r"\d+-\d+-\d+-[\w-]+-([FBW])(_\w+)?\s*=")
_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16", "FP64": "float64"}
_ALGORITHM = "miopenConvolutionFwdAlgo"


class _Skip(Exception):
    """A well-formed line that no problem describes."""


def is_find_db(line: str) -> bool:
    return bool(_ANY_KEY.match(line.strip()))


def read_find_db(path: Path, lines: Iterable[str], device: str, into: Collector) -> None:
    for number, line in enumerate(short_lines(path, lines), 1):
        if not (line := line.strip().lstrip("\ufeff")) or line.startswith("#"):
            continue
        try:
            if not (start := _ANY_KEY.match(line)):
                raise DataError("it is not KEY=ENTRIES")
            if start[1] != "F":
                raise _Skip("a backward convolution")
            key, _, entries = line.partition("=")
            problem = _problem(key.strip())
            for timing in list(_timings(entries)):
                into.add(device, problem, timing)
        except _Skip as reason:
            into.skipped[str(reason)] += line.count(":")
        except DataError as error:
            raise DataError(f"cannot read {path}, line {number}: {error}") from error


def _problem(key: str) -> Conv2d:
    if not (match := _KEY.fullmatch(key)):
        raise _Skip(
            "a 3-D convolution" if re.search(r"\dx\d+x\d", key) else "an unknown kind of key"
        )
    *sizes, layouts, dtype, _, groups = match.groups()
    c, h, w, r, s, k, out_h, out_w, n, *geometry = map(int, sizes)
    if (layout := set(layouts.lower().split("-")[:-1])) not in ({"nchw"}, {"nhwc"}):
        raise _Skip("a layout other than NCHW or NHWC throughout")
    if dtype not in _DTYPES:
        raise _Skip(f"the dtype {dtype:.20}")
    padding, stride, dilation = geometry[:2], geometry[2:4], geometry[4:]
    count = int(groups or 1)
    try:
        weight = (k, c // max(count, 1), r, s)
        problem = Conv2d(
            (n, c, h, w), weight, stride, padding, dilation, count, _DTYPES[dtype], *layout
        )
    except ProblemError as error:
        raise _Skip("a key with inconsistent sizes") from error
    if problem.output[2:] != (out_h, out_w):
        raise _Skip("a key with inconsistent sizes")
    return problem


def _timings(entries: str) -> Iterator[Timing]:
    """An older file gives only the best solver of each algorithm, so that is the kernel there."""
    for entry in entries.strip("; ").split(";"):
        name, _, rest = entry.strip().partition(":")
        values = rest.split(",")
        if name.startswith(_ALGORITHM):
            name, values = name.removeprefix(_ALGORITHM), values[1:]
        try:
            time_ms, workspace, _algorithm = float(values[0]), int(values[1]), values[2]
        except (ValueError, IndexError) as error:
            raise DataError(f"{entry!r:.80} is not NAME:TIME,WORKSPACE,ALGORITHM") from error
        known = 0 <= workspace < 2**63
        yield Timing(
            name, 1, time_ms if math.isfinite(time_ms) else 0, workspace if known else None
        )
