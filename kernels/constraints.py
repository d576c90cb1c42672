"""The caller's limits, by which the rule in native/kernel.cpp says whether a kernel may run."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from .. import _native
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
        return _native.exclusion(self, kernel, problem, device)


DEFAULT = Constraints()
ANY_ERROR = Constraints(max_error=math.inf)


def constraints_of(max_workspace: Any, max_error: Any, exact: Any) -> Constraints:
    """Gives `DEFAULT` itself where it can, which the selector answers soonest."""
    if max_workspace is None and max_error is None and exact is False:
        return DEFAULT
    return Constraints(max_workspace, max_error, exact)
