"""The caller's limits, and the one rule that says whether a kernel may run."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from .devices import Device
from .dtypes import DEFAULT_MAX_ERROR
from .fields import Fields
from .kernel import Kernel
from .problems import Problem

_READER = Fields("select")


@dataclass(frozen=True)
class Constraints:
    max_workspace: float | None = None
    max_error: float | None = None
    exact: bool = False

    def __post_init__(self) -> None:
        for field in ("max_workspace", "max_error"):
            value: Any = getattr(self, field)
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, numbers.Real) or not value >= 0  # type: ignore[operator]
            ):
                _READER.reject(field, value, f"{field} must be a number, zero or more")
        _READER.flag("exact", self.exact)

    def error_budget(self, problem: Problem) -> float:
        return DEFAULT_MAX_ERROR[problem.dtype] if self.max_error is None else self.max_error

    def exclusion(self, kernel: Kernel[Any], problem: Problem, device: Device) -> str | None:
        """Why `kernel` may not run `problem` on `device`, or None if it may."""
        if kernel.op != problem.op:
            return f"it computes {kernel.op}, not {problem.op}"
        if kernel.backend != device.backend:
            return f"it runs on {kernel.backend}, not on {device.name}"
        if reason := kernel.declines(problem, device):
            return reason
        if self.exact and not kernel.exact:
            return "it mixes the inputs of different outputs, which exact=True forbids"
        error, budget = kernel.error(problem), self.error_budget(problem)
        if error > budget:
            return f"its error of up to {error:.1e} exceeds max_error={budget:g}"
        if self.max_workspace is not None:
            needed = kernel.workspace(problem, device)
            if needed > self.max_workspace:
                return f"its workspace of {needed} bytes exceeds max_workspace={self.max_workspace}"
        return None


DEFAULT = Constraints()
ANY_ERROR = Constraints(max_error=math.inf)


def constraints_of(max_workspace: Any, max_error: Any, exact: Any) -> Constraints:
    """Gives `DEFAULT` itself where it can, which the selector answers soonest."""
    if max_workspace is None and max_error is None and exact is False:
        return DEFAULT
    return Constraints(max_workspace, max_error, exact)
