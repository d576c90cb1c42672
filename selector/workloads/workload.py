"""A program's problems, each with the number of its calls."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ...kernels.errors import DataError
from ...kernels.operations import OPERATIONS
from ...kernels.problems import Problem
from ..store.problem_columns import BASIC, EXTRA, later_columns, problem_cells
from ..text.tables import replacing, write_table

# A problem, or the name of an operation that no problem describes.
Entry = Problem | str


@dataclass
class Workload:
    counts: Counter[Problem] = field(default_factory=Counter)
    """Calls of each problem, in the order of their first appearance."""
    skipped: Counter[str] = field(default_factory=Counter)
    """Calls that no problem describes, by reason."""

    def add(self, entry: Entry, count: int = 1) -> None:
        """Counts calls of a problem, or skipped ones if `entry` is a reason."""
        if count and isinstance(entry, str):
            self.skipped[entry] += count
        elif count and not isinstance(entry, str):
            self.counts[entry] += count

    def with_layout(self, layout: str) -> "Workload":
        """The same calls, with `layout` for every problem that has one."""
        moved = Workload(skipped=self.skipped.copy())
        for problem, count in self.counts.items():
            moved.add(OPERATIONS[problem.op].with_layout(problem, layout), count)
        return moved

    def to_json(self) -> str:
        """`[{"problem": {…}, "count": N}]`, one problem to a line."""
        rows = (json.dumps({"problem": p.to_dict(), "count": n}) for p, n in self.counts.items())
        return "[" + ",\n ".join(rows) + "]"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the problems as JSON or CSV, as the name says."""
        path = Path(path)
        kinds = {".json", ".csv"}.intersection(suffix.lower() for suffix in path.suffixes[-2:])
        if len(kinds) != 1:
            raise DataError(f"cannot save a workload as {path}: the name must end in .json or .csv")
        with replacing(path) as file:
            if ".json" in kinds:
                file.write(self.to_json() + "\n")
            else:
                columns = (*BASIC, *EXTRA, "count", *later_columns({p.op for p in self.counts}))
                rows = (problem_cells(p) | {"count": n} for p, n in self.counts.items())
                write_table(file, columns, ([row.get(c) for c in columns] for row in rows))
