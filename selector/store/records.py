"""What the store holds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.problems import Problem


class Timing(NamedTuple):
    """One kernel on one problem: a time, or the reason that it failed."""

    kernel: str
    version: int
    time_ms: float | None = None
    workspace_bytes: int | None = None
    spread: float | None = None
    """The interquartile range of the repeats, as a share of their median."""
    repeats: int | None = None
    """0 if none was undisturbed: other work competed for the processor."""
    error: float | None = None
    """Relative L2 error against float64."""
    prepare_ms: float | None = None
    failure: str | None = None


class Rule(NamedTuple):
    action: Literal["pin", "deny"]
    kernel: str
    """A name; to deny, a shell-style pattern."""
    problem: Problem | None = None
    """None denies for every problem."""

    def to_dict(self) -> dict[str, object]:
        return self._asdict() | {"problem": self.problem and self.problem.to_dict()}


@dataclass
class Timings:
    """One device's timings."""

    device: Device
    rows: dict[Problem, list[Timing]] = field(default_factory=dict)
    networks: dict[Problem, str] = field(default_factory=dict)
    """The family of networks that a problem comes from, where that is known."""
    networks_given: bool = field(default=False, compare=False)
    """They are a user's labels, which may replace stored ones. The profiler's only fill gaps."""

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    def current(self) -> "Timings":
        """Without the rows of kernels that have changed since."""
        versions = {name: kernel.version for name, kernel in registry.all_kernels().items()}
        kept = {
            problem: fresh
            for problem, rows in self.rows.items()
            if (fresh := [t for t in rows if versions.get(t.kernel, t.version) == t.version])
        }
        return Timings(self.device, kept, self.networks)

    def undisturbed(self) -> "Timings":
        """Without the problems that were timed beside other work, unless those are the most."""
        kept = {problem: rows for problem, rows in self.rows.items() if not is_disturbed(rows)}
        return Timings(self.device, kept, self.networks) if 2 * len(kept) > len(self.rows) else self


def is_disturbed(rows: Iterable[Timing]) -> bool:
    return any(row.repeats == 0 for row in rows)


def times_of(rows: Iterable[Timing]) -> dict[str, float]:
    """Milliseconds by kernel, for those that did not fail."""
    return {row.kernel: row.time_ms for row in rows if row.time_ms is not None}


def current_version(kernel: str) -> int:
    """The version of a timing that names none."""
    known = registry.all_kernels().get(kernel)
    return known.version if known else 1
