"""What a workload gains over the vendor library, from measurements alone."""

from collections.abc import Mapping
from typing import NamedTuple

from ...kernels import registry
from ...kernels.constraints import DEFAULT
from ...kernels.problems import Problem
from ..choosing.choice import Choice
from ..choosing.state import State
from ..store.records import times_of


class Gain(NamedTuple):
    """Milliseconds for all calls of the problems on which both sides were timed."""

    chosen_ms: float
    vendor_ms: float
    timed: int
    problems: int

    def __str__(self) -> str:
        if not self.timed:
            return (
                "No gain over a vendor library is measured; `kernelpick tune WORKLOAD` times both."
            )
        return (
            f"Measured on {self.timed:,} of {self.problems:,} problems, weighted by calls: "
            f"{self.chosen_ms:.4g} ms against the vendor library's {self.vendor_ms:.4g} ms, "
            f"a speed-up of {self.vendor_ms / self.chosen_ms:.2f}x."
        )


def gain_over_vendor(
    state: State, choices: Mapping[Problem, Choice], calls: Mapping[Problem, int]
) -> Gain:
    """The vendor's time for each problem is that of its fastest library."""
    chosen_ms = vendor_ms = 0.0
    timed = 0
    for problem, choice in choices.items():
        times = times_of(state.timings.get(problem, ()))
        vendors = [
            times[name]
            for name, kernel in registry.kernels(state.device.backend, problem.op).items()
            if name in times
            and kernel.family == "vendor"
            and not DEFAULT.exclusion(kernel, problem, state.device)
        ]
        if vendors and choice.kernel in times:
            chosen_ms += calls[problem] * times[choice.kernel]
            vendor_ms += calls[problem] * min(vendors)
            timed += 1
    return Gain(chosen_ms, vendor_ms, timed, len(calls))
