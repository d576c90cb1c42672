"""Reads a workload from a file of any known kind."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ...kernels.errors import DataError
from ..text.tables import peek, read_lines, short_lines
from ..text.terminal import printable
from .exported import read_exported
from .listings import read_csv, read_json
from .miopen import read_driver_line
from .onednn import BenchdnnReader, read_verbose
from .onnx_graph import read_onnx
from .onnx_samples import Feed
from .onnx_sizes import Sizes
from .tunableop import read_tunable_row
from .workload import Workload

_MOST_NAMED = 5  # Damaged lines that are each given a reason of their own.
_CSV_HEADER = re.compile(r"(^|[,;\t|])[\s\"\ufeff]*op[\s\"]*([,;\t|]|$)", re.IGNORECASE)
_JSON = re.compile(r"\s*(\[\s*\]\s*$|\[?\s*\{.*\"op\"\s*:)", re.DOTALL)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def read_workload(
    path: str | os.PathLike[str], *, sizes: Sizes | None = None, inputs: Feed | None = None
) -> Workload:
    """The convolutions and products in a model, a log or a list of problems.

    `.onnx` and `.pt2` files are known by their names, and text by its content. `sizes` gives the
    symbolic sizes of an ONNX model's inputs, such as `{"batch": 8}`. With several values, as in
    `{"batch": [1, 8]}`, the model is read once at every combination. Where sizes depend
    on data, give `inputs` instead: an array for each input by name, on which the model is run.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return read_onnx(path, sizes or {}, inputs)
    if suffix == ".pt2":
        return read_exported(path)
    if suffix in (".pt", ".pth", ".safetensors"):
        raise DataError(
            f"cannot read {path}: save the model with torch.export.save, as a .pt2 file"
        )
    head, lines = peek(read_lines(path, errors="replace"))  # A log may hold any bytes.
    if suffix == ".json" or _JSON.match("".join(head)):
        return read_json(path, lines)
    if any(_CSV_HEADER.search(line) for line in short_lines(path, head) if "_verbose" not in line):
        return read_csv(path, lines)
    return _read_log(path, lines)


def _read_log(path: Path, lines: Iterable[str]) -> Workload:
    """One log may hold the lines of several libraries, among any others."""
    workload, damaged = Workload(), list[str]()
    readers = (read_verbose, read_driver_line, read_tunable_row, BenchdnnReader())
    for number, line in enumerate(short_lines(path, lines), 1):
        if not line.isascii() or "\x1b" in line:
            line = _COLOUR.sub("", line).replace("\ufeff", "")
        try:
            for read in readers:
                if entries := read(line):
                    for entry, count in entries:
                        workload.add(entry, count)
                    break
        except ValueError as error:
            if len(damaged) < _MOST_NAMED:
                damaged.append(printable(f"line {number}: {error}"))
            else:
                workload.add("further damaged lines")
    if damaged and not workload.counts:
        raise DataError(f"cannot read {path}, {damaged[0]}")
    workload.skipped.update(f"damaged {cause}" for cause in damaged)
    if not workload.counts and not workload.skipped:
        raise DataError(
            f"cannot read {path}: it names no convolution or product. A workload is an .onnx or "
            ".pt2 model, or UTF-8 text: JSON, a CSV with an op column, a oneDNN verbose log, "
            "benchdnn descriptors, MIOpenDriver lines or a TunableOp CSV"
        )
    return workload
