"""What a workload gains over the vendor library and from its budget, from measurements alone."""

from collections.abc import Mapping
from typing import NamedTuple

from ...kernels import registry
from ...kernels.constraints import DEFAULT, Constraints
from ...kernels.problems import Problem
from ..choosing.choice import Choice
from ..choosing.state import DeviceState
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
    state: DeviceState,
    choices: Mapping[Problem, Choice],
    calls: Mapping[Problem, int],
    constraints: Constraints = DEFAULT,
) -> Gain:
    """The vendor's time for each problem is that of its fastest library within `constraints`."""
    chosen_ms = vendor_ms = 0.0
    timed = 0
    for problem, choice in choices.items():
        times = times_of(state.timings.get(problem, ()))
        vendors = [
            times[name]
            for name, kernel in registry.kernels(state.device.backend, problem.op).items()
            if name in times
            and kernel.family == "vendor"
            and not constraints.exclusion(kernel, problem, state.device)
        ]
        if vendors and choice.kernel in times:
            chosen_ms += calls[problem] * times[choice.kernel]
            vendor_ms += calls[problem] * min(vendors)
            timed += 1
    return Gain(chosen_ms, vendor_ms, timed, len(calls))


class BudgetGain(NamedTuple):
    """Milliseconds for all calls of the problems on which the picks of both budgets were timed."""

    max_error: float
    chosen_ms: float
    default_ms: float
    timed: int

    def __str__(self) -> str:
        if not self.timed:
            return f"No gain from max_error={self.max_error:g} is measured."
        return (
            f"With max_error={self.max_error:g}, {self.timed:,} measured problems take "
            f"{self.chosen_ms:.4g} ms against {self.default_ms:.4g} ms at the default budget, "
            f"a speed-up of {self.default_ms / self.chosen_ms:.2f}x."
        )


def gain_over_default(
    state: DeviceState,
    choices: Mapping[Problem, Choice],
    defaults: Mapping[Problem, Choice],
    calls: Mapping[Problem, int],
    max_error: float,
) -> BudgetGain:
    """`choices` were made with `max_error`, and `defaults` without."""
    chosen_ms = default_ms = 0.0
    timed = 0
    for problem in choices.keys() & defaults.keys():
        times = times_of(state.timings.get(problem, ()))
        chosen, default = choices[problem].kernel, defaults[problem].kernel
        if chosen in times and default in times:
            chosen_ms += calls[problem] * times[chosen]
            default_ms += calls[problem] * times[default]
            timed += 1
    return BudgetGain(max_error, chosen_ms, default_ms, timed)
