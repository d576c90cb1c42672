"""The GPU check's folder. All that is learnt goes into it at once, and a later run resumes from it.

`journal.jsonl` is the record. The timings and the failures are copied from it as it grows.
"""

import io
import itertools
import json
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import problem_from_dict
from kernelpick.kernels.problems import Problem
from kernelpick.selector.store.records import Timing, Timings
from kernelpick.selector.store.timings_csv import write_timings

JOURNAL, TIMINGS, FAILURES = "journal.jsonl", "timings.csv", "failures.txt"
TABLES, SUMMARY, LOG = "tables.md", "summary.txt", "output.log"

_VENDOR_FAULTS = 3  # Every ratio needs the vendor's kernel, so it gets more than one chance.


class Trouble(NamedTuple):
    severity: Literal["FAILED", "warning"]
    kernel: str
    """Empty if none is to blame."""
    place: str
    """A test's name, or a job's."""
    cause: str
    detail: str = ""
    stopped: str = ""
    """`tests` or `benchmarks`, if it cost that part its process."""


class Result(NamedTuple):
    """Of one job."""

    rows: dict[Problem, list[Timing]]
    picks: dict[Problem, str]
    """What the selector picks on a GPU with no timings."""
    peaks: dict[str, int]
    """The peak memory of some kernels, each in its better layout."""


def is_vendors(kernel: str) -> bool:
    return kernel.startswith("cuda.vendor.")


class Evidence:
    def __init__(self, folder: Path, device: Device, identity: str) -> None:
        """Resumes a run of the same `identity`. Another's files move to a folder beside this."""
        self.folder, self.device = folder, device
        self.tests: dict[str, str] = {}
        """The outcome of each test that was collected, which starts as `not reached`."""
        self.results: dict[str, Result] = {}
        self.troubles: list[Trouble] = []
        self.set_aside: Path | None = None
        folder.mkdir(parents=True, exist_ok=True)
        entries, first = self._read(), {"kind": "run", "identity": identity}
        if entries and entries[0] != first:
            self._set_aside()
            entries = []
        self.resumed = bool(entries)
        lines = (json.dumps(entry) + "\n" for entry in entries or [first])
        (rewritten := folder / f"{JOURNAL}.new").write_text("".join(lines))
        rewritten.replace(folder / JOURNAL)
        (folder / FAILURES).write_text("")
        with (folder / TIMINGS).open("w", newline="") as file:
            write_timings(file, [])
        for entry in entries[1:]:
            self._apply(entry)

    def add_tests(self, outcomes: dict[str, str]) -> None:
        self._record({"kind": "tests", "outcomes": outcomes})

    def add_trouble(self, trouble: Trouble) -> None:
        if trouble not in self.troubles:
            self._record({"kind": "trouble", **trouble._asdict()})

    def add_result(self, job: str, network: str, result: Result) -> None:
        rows = [(p.to_dict(), timings, result.picks.get(p)) for p, timings in result.rows.items()]
        entry = {"job": job, "network": network, "rows": rows, "peaks": result.peaks}
        self._record({"kind": "result", **entry})

    def left_out(self, part: str, place: str = "") -> set[str]:
        """The kernels that have cost `part` a process, and so do not run at `place`."""
        faults = [trouble for trouble in self.troubles if trouble.stopped == part]
        counts = Counter(fault.kernel for fault in faults)
        return {
            kernel
            for _, kernel, where, *_ in faults
            if not is_vendors(kernel) or where == place or counts[kernel] >= _VENDOR_FAULTS
        } - {""}

    def _record(self, entry: dict[str, Any]) -> None:
        self._append(JOURNAL, json.dumps(entry) + "\n")
        self._apply(entry)

    def _apply(self, entry: dict[str, Any]) -> None:
        if entry["kind"] == "tests":
            self.tests |= entry["outcomes"]
        elif entry["kind"] == "trouble":
            trouble = Trouble(*(entry[field] for field in Trouble._fields))
            self.troubles.append(trouble)
            heading = ": ".join(filter(None, trouble[:4]))
            self._append(FAILURES, f"{heading}\n{trouble.detail}\n")
        else:
            self.results[entry["job"]] = result = Result({}, {}, entry["peaks"])
            for fields, timings, pick in entry["rows"]:
                result.rows[problem := problem_from_dict(fields)] = [Timing(*t) for t in timings]
                result.picks[problem] = pick
            networks = dict.fromkeys(result.rows, entry["network"]) if entry["network"] else {}
            write_timings(table := io.StringIO(), [Timings(self.device, result.rows, networks)])
            self._append(TIMINGS, table.getvalue().partition("\n")[2])

    def _append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a", newline="") as file:
            file.write(text)

    def _read(self) -> list[dict[str, Any]]:
        """A last line without its end was cut off when a run was killed."""
        if not (path := self.folder / JOURNAL).exists():
            return []
        try:
            return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
        except ValueError as error:
            raise SystemExit(f"cannot resume from {path}: {error}. Give another --folder") from None

    def _set_aside(self) -> None:
        folder = self.folder.resolve()
        others = (folder.with_name(f"{folder.name}.{number}") for number in itertools.count(1))
        self.set_aside = next(other for other in others if not other.exists())
        self.set_aside.mkdir()
        for name in (JOURNAL, TIMINGS, FAILURES, TABLES, SUMMARY, LOG):
            if (folder / name).exists():
                (folder / name).rename(self.set_aside / name)
