"""Whether other work is running on this machine. Only Linux tells; elsewhere, none is seen."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from ...kernels.affinity import allowed_cpus

_SAMPLE_S = 0.25
MAX_CONTENTION = 0.1
"""Timings are disturbed if their threads waited for a CPU for more than this share of the time."""


def free_cpus() -> float:
    """How many of this process's CPUs are idle, over a moment."""
    if not hasattr(os, "sched_getaffinity"):
        return float("inf")
    ours = {f"cpu{number}" for number in allowed_cpus()}

    def ticks() -> tuple[int, int]:
        lines = map(str.split, Path("/proc/stat").read_text().splitlines())
        rows = [[int(count) for count in line[1:9]] for line in lines if line[0] in ours]
        return sum(row[3] + row[4] for row in rows), sum(map(sum, rows))  # Idle or awaiting I/O.

    before = ticks()
    time.sleep(_SAMPLE_S)
    idle, total = (now - then for now, then in zip(ticks(), before, strict=True))
    return len(ours) * idle / total if total else len(ours)


class SchedulerTimes(NamedTuple):
    """Nanoseconds for which a process's threads have run, and have waited for a CPU."""

    ran: int = 0
    waited: int = 0

    @classmethod
    def of(cls, pid: int, proc: Path = Path("/proc")) -> "SchedulerTimes":
        ran = waited = 0
        for path in (proc / f"{pid}/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):
                running, waiting, _ = map(int, path.read_text().split())
                ran, waited = ran + running, waited + waiting
        return cls(ran, waited)

    def contention_since(self, before: "SchedulerTimes") -> float:
        """The share of the time that it was ready to run, but something else had the CPU."""
        ran, waited = self.ran - before.ran, self.waited - before.waited
        return waited / (ran + waited) if ran + waited > 0 else 0.0
