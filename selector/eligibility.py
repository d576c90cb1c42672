"""Which kernels may answer a request, and why the others may not."""

import fnmatch
from collections.abc import Sequence
from typing import NamedTuple

from ..kernels import registry
from ..kernels.constraints import DEFAULT, Constraints
from ..kernels.dtypes import DEFAULT_MAX_ERROR
from ..kernels.operations import OPERATIONS
from ..kernels.problems import Problem
from .state import State, is_here
from .store.records import Timing


class Request(NamedTuple):
    constraints: Constraints = DEFAULT
    one_shot: bool = False
    """Whether preparing the weights counts as well."""
    vendor: bool = True
    """Whether vendor libraries may answer."""


class Facts(NamedTuple):
    """What is stored about one problem."""

    pins: Sequence[str] = ()
    """Most binding first."""
    denied: Sequence[str] = ()
    timings: Sequence[Timing] = ()


NO_FACTS = Facts()
UNKNOWN = "no kernel of that name is registered"


class Eligibility:
    def __init__(self, state: State) -> None:
        self._device = device = state.device
        self.kernels = {
            op: registry.kernels(device.backend, op) if device.backend else {} for op in OPERATIONS
        }
        """Empty for a device that is known only from its timings."""
        self._denied = [r.kernel for r in state.rules if r.action == "deny" and r.problem is None]
        # What this installation lacks says nothing of another machine's GPU.
        local = device.backend == "cpu" or is_here(device)
        self._barred = {
            name: reason
            for kernels in self.kernels.values()
            for name, kernel in kernels.items()
            if (reason := _denial(name, self._denied) or (local and kernel.missing()))
        }
        self._workspace = {
            op: dict(zip(ranker.names, ranker.workspace, strict=True))
            for op, ranker in (state.model.rankers if state.model else {}).items()
        }

    def exclusion(self, name: str, problem: Problem, request: Request, facts: Facts) -> str | None:
        timing = None
        if facts is not NO_FACTS:
            timing = next((row for row in facts.timings if row.kernel == name), None)
            if timing and timing.failure:
                return f"it failed here: {timing.failure}"
            if reason := _denial(name, facts.denied):
                return reason
        if not self._device.backend:
            return _denial(name, self._denied) or self._by_data(name, problem, request, timing)
        kernel = self.kernels[problem.op].get(name)
        if kernel is None:
            return UNKNOWN
        if not request.vendor and kernel.family == "vendor":
            return "it is a vendor library, and none was wanted"
        return self._barred.get(name) or request.constraints.exclusion(
            kernel, problem, self._device
        )

    def _by_data(
        self, name: str, problem: Problem, request: Request, timing: Timing | None
    ) -> str | None:
        """An imported kernel passes a constraint only as far as its timings vouch for it."""
        constraints = request.constraints
        if constraints.exact:
            return "its timings do not say whether it is exact"
        budget = constraints.error_budget(problem)
        if timing and timing.error is not None:
            if timing.error > budget:
                return f"its error of {timing.error:.1e} exceeds max_error={budget:g}"
        elif budget < DEFAULT_MAX_ERROR[problem.dtype]:
            return f"its timings do not say whether it meets max_error={budget:g}"
        if (limit := constraints.max_workspace) is None:
            return None
        if timing and timing.workspace_bytes is not None:
            needed: float = timing.workspace_bytes
        elif (ratio := self._workspace.get(problem.op, {}).get(name)) is not None:
            needed = ratio * problem.nbytes
        else:
            return "its timings do not give its workspace"
        if needed > limit:
            return f"its workspace of up to {needed:.0f} bytes exceeds max_workspace={limit}"
        return None


def _denial(name: str, patterns: Sequence[str]) -> str | None:
    for pattern in patterns:
        if name == pattern or fnmatch.fnmatchcase(name, pattern):
            return f"the rule to deny {pattern} covers it"
    return None
