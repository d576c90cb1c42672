"""Times the few best candidates of a problem that the selector is unsure of, and remembers."""

import threading
from typing import Any

from ...kernels import registry
from ...kernels.constraints import DEFAULT, Constraints
from ...kernels.devices import Device
from ...kernels.errors import NoKernelError
from ...kernels.problems import Problem
from ..choosing.choice import Choice
from ..choosing.dispatch import DeviceLike, Selector
from ..choosing.state import is_here
from .measure import measure

TOP = 3
SURE = 0.9
_ONE_AT_A_TIME = threading.Lock()  # Two races at once would slow each other's kernels.


def is_uncertain(choice: Choice) -> bool:
    if choice.source != "model":
        return choice.source == "heuristic"
    unsure = (choice.confidence or 0) < SURE
    return unsure or choice.out_of_distribution or choice.borrowed_from is not None


def refine(
    selector: Selector,
    problem: Problem,
    device: DeviceLike = None,
    constraints: Constraints = DEFAULT,
    top: int = TOP,
    **options: Any,
) -> Choice:
    """Selects, after a race on scratch data if the answer is uncertain and the device is here."""

    def select() -> Choice:
        return Selector.select(selector, problem, device, constraints, **options)

    if not is_uncertain(choice := select()) or not problem.flops:
        return choice
    if not is_here(where := selector.device(device)):
        return choice
    with _ONE_AT_A_TIME:
        if is_uncertain(select()):  # Another thread may have been first.
            ranked = Selector.select(
                selector, problem, where, constraints, **options | {"explain": True}
            )
            names = [ranked.kernel, *(other.kernel for other in ranked.alternatives)][:top]
            kernels = map(
                registry.kernel, dict.fromkeys(names + _favourite(selector, problem, where))
            )
            selector.record(where, problem, measure(problem, where, list(kernels)))
    return select()


def _favourite(selector: Selector, problem: Problem, device: Device) -> list[str]:
    """The timings will answer callers without constraints too, so their kernel must take part."""
    try:
        choice = Selector.select(selector, problem, device)
    except NoKernelError:
        return []
    return [] if choice.source == "measured" else [choice.kernel]


class MeasuringSelector(Selector):
    def select(
        self,
        problem: Problem,
        device: DeviceLike = None,
        constraints: Constraints = DEFAULT,
        **options: Any,
    ) -> Choice:
        return refine(self, problem, device, constraints, **options)
