"""Which kernels compete with each other, given that callers choose their error budget.

A kernel is worth its place if it is the fastest under some budget. So it is compared with the
kernels that are within the default budget or at least as accurate as itself, and with no others.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ...kernels.constraints import DEFAULT, Constraints
from ...kernels.devices import Device
from ...kernels.kernel import Kernel
from ...kernels.problems import Problem

WIDE = Constraints(max_error=2e-3)
"""The budget that admits the 16-bit kernels. Models are scored under it, and under the default."""

# A kernel is timed if its counterpart's time puts it within this factor of its fastest rival.
WORTH_TIMING = 1.2


class Rivalry:
    """Some kernels that can run one problem. Times are milliseconds by kernel name."""

    def __init__(self, problem: Problem, device: Device, kernels: Iterable[Kernel[Any]]) -> None:
        self._problem, self._device = problem, device
        self._kernels = {kernel.name: kernel for kernel in kernels}
        least = DEFAULT.error_budget(problem)
        self._budgets = {name: max(k.error(problem), least) for name, k in self._kernels.items()}

    def pace(self, name: str, times: Mapping[str, float]) -> float:
        """The least time that a caller can get who allows the error of this kernel."""
        budget = self._budgets[name]
        rivals = (ms for other, ms in times.items() if self._budgets.get(other, math.inf) <= budget)
        return min(rivals, default=math.inf)

    def leaders(self, times: Mapping[str, float]) -> set[str]:
        """The kernels that are the fastest under some budget."""
        return {n for n, ms in times.items() if n in self._budgets and ms <= self.pace(n, times)}

    def inferred_ms(self, name: str, times: Mapping[str, float]) -> float | None:
        """A kernel's time as a select would infer it from its counterpart's, if that has one."""
        kernel = self._kernels.get(name)
        if not kernel or kernel.counterpart not in times or kernel.counterpart not in self._kernels:
            return None
        own, theirs = (
            max(k.estimate_ms(self._problem, self._device), 1e-9)
            for k in (kernel, self._kernels[kernel.counterpart])
        )
        return times[kernel.counterpart] * own / theirs

    def is_outrun(self, name: str, times: Mapping[str, float], margin: float) -> bool:
        """Whether its counterpart's time shows that a kernel would lose by more than `margin`.

        A rival that beat its inferred time counts with that time, as this kernel may beat its own.
        """
        if (inferred := self.inferred_ms(name, times)) is None:
            return False
        cautious = {n: max(ms, self.inferred_ms(n, times) or 0) for n, ms in times.items()}
        return inferred > margin * self.pace(name, cautious)
