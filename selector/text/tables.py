"""Reads and writes text files and CSV tables as people and spreadsheets keep them."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import lzma
import math
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ...kernels.errors import DataError
from .destinations import open_destination
from .terminal import printable, printable_on_terminal

MAX_LINE = 1 << 20
MAX_JSON = 64 << 20  # Characters, which may all be on one line.
_HEAD = 50  # Lines that decide a file's kind. A title or notes may stand above a header.
_NOT_UTF8 = "it is not UTF-8 text; save it as UTF-8"
_UNCLOSED = "a cell opens a quote that its row does not close"
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(\1\d{3})*")
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y"), True) | dict.fromkeys(
    ("", "0", "0.0", "false", "no", "n"), False
)


def read_lines(
    path: Path, errors: str = "strict", opened: IO[bytes] | None = None
) -> Iterator[str]:
    """The lines of a UTF-8 file, which may be compressed as its suffix says.

    Call it once for a path: a pipe cannot be read again. For the same reason, a caller that has
    already opened it passes that file.
    """
    try:
        unpacking = _OPENERS.get(path.suffix.lower(), contextlib.nullcontext)
        with (
            opened or path.open("rb") as raw,
            unpacking(raw) as binary,
            io.TextIOWrapper(binary, "utf-8-sig", errors) as file,
        ):
            while line := file.readline(MAX_JSON):
                if len(line) == MAX_JSON:
                    raise DataError(f"cannot read {path}: a line has {MAX_JSON} characters or more")
                yield line
    except UnicodeDecodeError as error:
        raise DataError(f"cannot read {path}: {_NOT_UTF8}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from error


def peek(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """The first lines, by which to tell a file's kind, and then all lines from the start."""
    head, size = [], 0
    for line in itertools.islice(lines, _HEAD):
        head.append(line)
        if (size := size + len(line)) >= MAX_LINE:
            break
    return head, itertools.chain(head, lines)


def short_lines(path: Path, lines: Iterable[str]) -> Iterator[str]:
    """For formats with a record to a line, where a very long line means a wrong file."""
    for line in lines:
        if len(line) >= MAX_LINE:
            raise DataError(f"cannot read {path}: a line has {MAX_LINE} characters or more")
        yield line


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """Writes text, compressed as the suffix says. A file appears whole or not at all."""
    try:
        with open_destination(path) as raw:
            compressor = _OPENERS.get(path.suffix.lower())
            binary = compressor(raw, "wb") if compressor else raw
            with (
                io.TextIOWrapper(binary, encoding="utf-8", newline="") as text,
                printable_on_terminal(text) as file,
            ):
                yield file
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror or error}") from error


def write_table(file: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe, which `Table` removes."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    for row in rows:
        writer.writerow([f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row])


class Table:
    """A CSV file whose header has the `required` columns. Iterating gives its rows' cells.

    `text`, `number`, `integer` and `flag` read a column of the row that was given last.
    """

    def __init__(self, path: Path, lines: Iterable[str], required: Collection[str]) -> None:
        self.path, self._lines = path, short_lines(path, lines)
        self._line_number, delimiter, names = self._find_header(self._lines, required)
        if any("\ufffd" in name for name in names):
            raise DataError(f"cannot read {path}: {_NOT_UTF8}")
        self.columns = {name: index for index, name in enumerate(names) if name}
        if repeated := [name for name in self.columns if names.count(name) > 1]:
            raise DataError(f"cannot read {path}: the column {repeated[0]} appears twice")
        self._names, self._delimiter = names, delimiter
        self._cells: list[str] = []
        self._decimal_mark = "." if delimiter == "," else ""

    def _find_header(
        self, lines: Iterator[str], required: Collection[str]
    ) -> tuple[int, str, list[str]]:
        missing = set(required)
        for number, line in enumerate(itertools.islice(lines, _HEAD), 1):
            for delimiter in ",;\t|":
                with contextlib.suppress(csv.Error):
                    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                    names = [_column_name(cell) for cell in cells]
                    missing = min(missing, set(required) - set(names), key=len)
                    if not missing:
                        return number, delimiter, names
        raise DataError(f"cannot read {self.path}: no header has {', '.join(sorted(missing))}")

    def __iter__(self) -> Iterator[list[str]]:
        width = len(self._names)
        for cells in self._rows():
            self._cells = cells = [cell.strip() for cell in cells]
            if not any(cells) or (cells[0].startswith("#") and len(cells) < width):
                continue
            if (
                _column_name(cells[0]) == self._names[0]
                and [*map(_column_name, cells)] == self._names
            ):
                continue  # Files that were joined repeat their header.
            if any(cells[width:]):
                raise self.error(f"it has {len(cells)} cells, but the header has {width}")
            cells += [""] * (width - len(cells))
            yield cells

    def _rows(self) -> Iterator[list[str]]:
        """A quoted cell may span lines, but a stray quote must not swallow the rows after it."""
        spanned: list[str] = []  # The lines of the row that is being read.

        def feed() -> Iterator[str]:
            for line in self._lines:
                spanned.append(line)
                yield line
            if spanned:
                raise self.error(_UNCLOSED)

        self._line_number += 1
        try:
            for cells in csv.reader(feed(), delimiter=self._delimiter, skipinitialspace=True):
                if len(spanned) > 1:
                    # A later quote closes a stray one. Then several lines are each a whole row.
                    delimiters = max(1, min(len(cells), len(self._names)) - 1)
                    if sum(line.count(self._delimiter) >= delimiters for line in spanned) > 1:
                        raise self.error(_UNCLOSED)
                yield cells
                self._line_number += len(spanned)
                spanned.clear()
        except csv.Error as error:
            raise self.error(_UNCLOSED if len(spanned) > 1 else str(error)) from error

    def error(self, cause: str) -> DataError:
        return DataError(printable(f"cannot read {self.path}, line {self._line_number}: {cause}"))

    def text(self, column: str, required: bool = False) -> str:
        index = self.columns.get(column)
        cell = "" if index is None else self._cells[index]
        if required and not cell:
            raise self.error(f"{column} is empty")
        cell = unicodedata.normalize("NFC", cell)
        return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell

    def number(self, column: str) -> float | None:
        """A file that is not comma-separated may use a decimal comma, but then throughout."""
        if not (cell := self.text(column)):
            return None
        plain = re.sub(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3})", "", cell)
        marks = [c for c in plain if c in ".,"]
        if marks and self._delimiter == "," and marks[-1] == ",":
            if _GROUPED.fullmatch(plain):
                raise self.error(f"{column}={cell} is ambiguous: write it without a comma")
            plain = plain.replace(".", "").replace(",", ".")
        elif marks:
            if self._decimal_mark not in ("", marks[-1]):
                raise self.error(f"{column}={cell} is ambiguous: the file has both decimal marks")
            self._decimal_mark = marks[-1]
            plain = plain.replace("." if marks[-1] == "," else ",", "").replace(",", ".")
        if not _DECIMAL.fullmatch(plain) or not math.isfinite(value := float(plain)):
            raise self.error(f"{column}={cell:.40} is not a number")
        return value

    def integer(self, column: str) -> int | None:
        cell = self.text(column)
        if cell.isdecimal() and len(cell) < 19:
            return int(cell)
        if grouped := _GROUPED.fullmatch(cell):
            mark = self._decimal_mark or ".,"
            if grouped[1] not in mark or grouped[2] or not cell.endswith("000"):
                cell = cell.replace(grouped[1], "")
                if len(cell) < 19:
                    return int(cell)
            elif not self._decimal_mark:
                raise self.error(f"{column}={cell} is ambiguous: write it without a separator")
        value = self.number(column)
        if value is not None and not (value.is_integer() and 0 <= value < 2**63):
            raise self.error(f"{column}={cell:.40} is not a whole number, zero or more")
        return None if value is None else int(value)

    def flag(self, column: str) -> bool:
        if (cell := self.text(column).lower()) not in _FLAGS:
            raise self.error(f"{column}={cell:.40} is neither true nor false")
        return _FLAGS[cell]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lstrip("\ufeff").lower())
