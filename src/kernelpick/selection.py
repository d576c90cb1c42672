"""The public functions that choose kernels."""

from .kernels.constraints import DEFAULT, Constraints
from .kernels.devices import Device
from .kernels.problems import Problem
from .selector.choice import Alternative, Choice
from .selector.dispatch import default_selector

__all__ = ["Alternative", "Choice", "reload", "select"]


def select(
    problem: Problem,
    device: Device | str | None = None,
    max_workspace: float | None = None,
    max_error: float | None = None,
    exact: bool = False,
    *,
    explain: bool = False,
) -> Choice:
    """The fastest kernel for `problem` that the constraints allow, without running anything."""
    constraints = DEFAULT
    if max_workspace is not None or max_error is not None or exact is not False:
        constraints = Constraints(max_workspace, max_error, exact)
    return default_selector().select(problem, device, constraints, explain=explain)


def reload() -> None:
    """Takes up the timings, models and rules that other processes have stored since."""
    default_selector().reload()
