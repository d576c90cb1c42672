"""The project's own workload files: JSON and CSV."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...kernels.errors import DataError, ProblemError
from ...kernels.fields import Fields
from ...kernels.operations import OPERATIONS, problem_from_dict
from ..store.problem_columns import ProblemReader
from ..text.tables import MAX_JSON, Table
from .operations import dtype_name
from .workload import Workload

_MAX_COUNT = 2**63 - 1
_FOREIGN_OP = re.compile(r"\w*(transpose|backward|bwd)\w*")
_FOREIGN_DTYPES = ("int8", "int4", "float8", "complex")
_VALUE = re.compile(r"\S")


def _unsupported(op: object, dtype: object) -> str | None:
    """Names what is well known but not computed here. Any other word is an error."""
    op, dtype = str(op).lower()[:40], dtype_name(str(dtype))
    if _FOREIGN_OP.fullmatch(op) and op not in OPERATIONS:
        return op
    return f"{dtype} {op}" if dtype in _FOREIGN_DTYPES else None


def read_csv(path: Path, lines: Iterable[str]) -> Workload:
    workload, table = Workload(), Table(path, lines, ("op",))
    problem_of, timings = ProblemReader(table), "time_ms" in table.columns
    for cells in table:
        entry = _unsupported(table.text("op"), table.text("dtype")) or problem_of(cells)
        count = table.integer("count")
        # A file of timings repeats a problem for each kernel, not for each call.
        if not (timings and entry in workload.counts):
            workload.add(entry, 1 if count is None else count)
    return workload


def read_json(path: Path, lines: Iterable[str]) -> Workload:
    workload = Workload()
    for number, item in enumerate(_items(path, lines), 1):
        try:
            fields = item if isinstance(item, dict) else {"problem": item}
            count = Fields("read a problem").size("count", fields.pop("count", 1), 0, _MAX_COUNT)
            problem = fields.get("problem", fields)
            reason = isinstance(problem, dict) and _unsupported(*map(problem.get, ("op", "dtype")))
            workload.add(reason or problem_from_dict(problem), count)
        except ProblemError as error:
            raise DataError(f"cannot read {path}, entry {number}: {error}") from error
    return workload


def _items(path: Path, lines: Iterable[str]) -> Iterator[Any]:
    """The entries of one JSON value, or of several in a row."""
    text = ""
    for line in lines:
        text += line
        if len(text) > MAX_JSON:
            raise DataError(
                f"cannot read {path}: a JSON workload has at most {MAX_JSON} characters"
            )
    if not _VALUE.search(text):
        raise DataError(f"cannot read {path}: it is empty")
    decoder, end = json.JSONDecoder(parse_float=_number), 0
    while start := _VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise DataError(f"cannot read {path} as JSON: {error}") from error
        if isinstance(value, dict):
            value = value.get("problems", value)
        yield from value if isinstance(value, list) else [value]


def _number(text: str) -> float:
    """Data frames write a column with gaps as 3.0."""
    number = float(text)
    return int(number) if number.is_integer() else number
