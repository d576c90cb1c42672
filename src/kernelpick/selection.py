"""The public functions that choose kernels, and those that steer the choice."""

import os
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .kernels.constraints import DEFAULT, Constraints
from .kernels.errors import KernelpickWarning
from .kernels.fields import Fields
from .kernels.operations import checked_problem
from .kernels.problems import Problem
from .selector.choosing import rules
from .selector.choosing.choice import Choice
from .selector.choosing.dispatch import DeviceLike, default_selector
from .selector.choosing.frozen import Frozen, read_frozen, write_frozen


def select(
    problem: Problem,
    device: DeviceLike = None,
    max_workspace: float | None = None,
    max_error: float | None = None,
    exact: bool = False,
    *,
    explain: bool = False,
    measure: bool = False,
) -> Choice:
    """The fastest kernel for `problem` that the constraints allow.

    `explain` lists every other kernel, as an alternative or with the reason against it. Nothing
    runs, unless `measure` allows a race of the best three for an answer that is uncertain.
    """
    constraints = DEFAULT
    if max_workspace is not None or max_error is not None or exact is not False:
        constraints = Constraints(max_workspace, max_error, exact)
    if measure:
        return default_selector().select_measuring(problem, device, constraints, explain=explain)
    return default_selector().select(problem, device, constraints, explain=explain)


def pin(problem: Problem, kernel: str | None, device: DeviceLike = None) -> None:
    """Stores `kernel` as the answer for `problem`. None removes the pin."""
    rules.pin(default_selector(), _checked("pin", [problem]), kernel, device)


def deny(kernel: str, problem: Problem | None = None, device: DeviceLike = None) -> None:
    """Stores a rule against the kernels that a name or a pattern such as `*.winograd.*` covers."""
    scope = _checked("deny", [] if problem is None else [problem])
    rules.deny(default_selector(), kernel, scope, device)


def allow(kernel: str, problem: Problem | None = None, device: DeviceLike = None) -> None:
    """Removes the rule that `deny` stored with the same arguments."""
    scope = _checked("allow", [] if problem is None else [problem])
    rules.allow(default_selector(), kernel, scope, device)


def freeze(
    problems: Iterable[Problem],
    path: str | os.PathLike[str],
    device: DeviceLike = None,
    max_workspace: float | None = None,
    max_error: float | None = None,
    exact: bool = False,
) -> None:
    """Writes today's choices for `problems`, or for a workload's, to a plan file."""
    selector, constraints = default_selector(), Constraints(max_workspace, max_error, exact)
    where = selector.device(device)
    kernels = {
        p: selector.select(p, where, constraints).kernel for p in _checked("freeze", problems)
    }
    write_frozen(Path(path), Frozen(where, kernels))


def use_frozen(path: str | os.PathLike[str] | None) -> None:
    """Answers from a plan file in this process, ahead of any stored pin. None ends that."""
    default_selector().use_frozen(None if path is None else read_frozen(Path(path)))


def reload() -> None:
    """Takes up the timings, models and rules that other processes have stored since."""
    default_selector().reload()


def tune(
    problems: Iterable[Problem] = (),
    budget: float = 60,
    device: DeviceLike = None,
    *,
    max_error: float | None = None,
) -> Mapping[str, Any]:
    """Does what `kernelpick tune` does, for about `budget` seconds, and returns the report card.

    `problems` may be a workload, or a mapping from problems to their numbers of calls.
    `max_error` is the error budget that they will run with. If too little could be timed to train
    on, the card is that of the model that stays in force.
    """
    from .selector.profiling import tuning
    from .selector.profiling.profiler import profile
    from .selector.training.curriculum import Curriculum

    listed = _checked("tune", problems)
    counts = getattr(problems, "counts", problems)
    calls = Counter(counts if isinstance(counts, Mapping) else listed)
    selector, limits = default_selector(), Constraints(max_error=max_error)
    tuning.check_budget(budget)
    where, store = tuning.local_device(selector, device), selector.store()
    selector.reload(where)
    ends = tuning.Schedule.of(budget, refines=bool(selector.model(where)))
    curriculum = Curriculum(selector, where, calls, 0, limits, ends.profiling, quick=True)
    seconds = ends.profiling - time.monotonic()
    done = profile(store, where, curriculum.everything(), seconds, guide=curriculum)
    outcome = tuning.learn(selector, where, ends.training, bool(done.problems))
    selector.reload(where)
    if busy := tuning.busy_warning(done):
        warnings.warn(busy, KernelpickWarning, stacklevel=2)
    model = outcome.model if outcome else selector.model(where)
    assert model
    return model.card


def _checked(action: str, problems: Any) -> list[Problem]:
    problems = getattr(problems, "counts", problems)
    if not isinstance(problems, Iterable):
        Fields(action).reject(
            "problems", problems, "problems must be a workload or a list of problems"
        )
    return [checked_problem(action, problem) for problem in problems]
