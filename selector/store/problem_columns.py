"""A problem as columns of a CSV table, in timings and workloads alike.

The first columns have plain names and a fixed order. Every other one is named `OP.FIELD`, so that a
reader can tell a field that it does not know from a column of someone's notes.
"""

import json
from collections.abc import Container
from typing import Any

from ...kernels.errors import DataError, ProblemError
from ...kernels.operations import OPERATIONS
from ...kernels.problems import Problem
from ..text.tables import Table

_CONV = "n c h w k r s stride_h stride_w pad_h pad_w dilation_h dilation_w groups"
_CONV_EXTRA = ("pad_bottom", "pad_right", "max_pool")
_PRODUCT_EXTRA = ("m", "batch", "trans_a", "trans_b", "constant_b")
BASIC = ("op", *_CONV.split(), "dtype", "layout")
EXTRA = (*_CONV_EXTRA, *_PRODUCT_EXTRA)
_PLAIN = {"conv2d": {*BASIC, *_CONV_EXTRA}, "matmul": {"n", "k", "dtype", *_PRODUCT_EXTRA}}


def _heading(op: str, column: str) -> str:
    return column if column in _PLAIN.get(op, ("dtype",)) else f"{op}.{column}"


def later_columns(ops: Container[str]) -> list[str]:
    """Those beyond `BASIC` and `EXTRA` that these operations need. They go at the end of a table,
    so a new operation changes no table that has none of its problems."""
    used = (op for op in OPERATIONS if op in ops)
    headings = (_heading(op, name) for op in used for name in OPERATIONS[op].columns)
    return [heading for heading in headings if "." in heading]


def problem_cells(problem: Problem) -> dict[str, object]:
    operation = OPERATIONS[problem.op]
    row = operation.to_row(problem) | {"dtype": problem.dtype}
    cells = {
        _heading(problem.op, name): _cell(row[name], kind)
        for name, kind in operation.columns.items()
        if name in row
    }
    return {"op": problem.op, **cells}


def _cell(value: Any, kind: object) -> object:
    if kind in (int, bool):
        return int(value)
    return value if kind in (str, float) else json.dumps(value, separators=(",", ":"))


class UnknownProblem(DataError):
    """A row has an operation or a field that this installation does not know."""

    def __init__(self, error: DataError, part: str) -> None:
        super().__init__(*error.args)
        self.part = part


class ProblemReader:
    """Reads the problem of each row of a table, and each spelling only once."""

    def __init__(self, table: Table) -> None:
        self._table = table
        dotted = [name for name in table.columns if "." in name]
        self._unknown = sorted(set(dotted) - set(later_columns(OPERATIONS)))
        self._indexes = [table.columns[n] for n in (*BASIC, *EXTRA, *dotted) if n in table.columns]
        self._seen: dict[tuple[str, ...], Problem] = {}

    def __call__(self, cells: list[str]) -> Problem:
        spelling = tuple([cells[index] for index in self._indexes])
        if spelling not in self._seen:
            try:
                self._seen[spelling] = self._read()
            except ProblemError as error:
                raise self._table.error(str(error)) from error
        return self._seen[spelling]

    def _read(self) -> Problem:
        table = self._table
        if (op := table.text("op", required=True).lower()) not in OPERATIONS:
            error = table.error(f"op={op:.40} is neither {' nor '.join(OPERATIONS)}")
            raise UnknownProblem(error, f"the operation {op!r:.40}")
        for heading in self._unknown:
            if heading.startswith(f"{op}.") and table.text(heading):
                part = f"the field {heading.removeprefix(f'{op}.')!r:.40} of {op}"
                raise UnknownProblem(table.error(f"{part} is unknown"), part)
        row = {
            name: self._value(_heading(op, name), kind)
            for name, kind in OPERATIONS[op].columns.items()
            if table.text(_heading(op, name))
        }
        try:
            problem: Problem = OPERATIONS[op].from_row(row)
        except KeyError as error:
            raise table.error(f"{_heading(op, error.args[0])} is missing") from None
        return problem

    def _value(self, heading: str, kind: object) -> object:
        table = self._table
        readers: dict[object, Any] = {int: table.integer, bool: table.flag, float: table.number}
        if kind in readers:
            return readers[kind](heading)
        try:
            return table.text(heading) if kind is str else json.loads(table.text(heading))
        except (ValueError, RecursionError):
            raise table.error(f"{heading}={table.text(heading):.40} is not JSON") from None
