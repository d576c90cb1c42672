"""The main job: profile a workload and the built-in suites, then train."""

import itertools
import math
from collections.abc import Iterable, Mapping

from ..kernels.devices import Device
from ..kernels.errors import DeviceError
from ..kernels.fields import Fields
from ..kernels.problems import Problem
from .dispatch import DeviceLike, Selector
from .profiling.refine import is_here
from .store.database import Store
from .training.curriculum import by_expected_loss, curriculum
from .workloads.sampler import Task

MAX_BUDGET_S = 7 * 24 * 3600


def check_budget(seconds: float) -> float:
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, int | float)
        or not 0 < seconds <= MAX_BUDGET_S
    ):
        rule = f"budget must be a number of seconds, above 0 and at most {MAX_BUDGET_S}"
        Fields("tune").reject("budget", seconds, rule)
    return seconds


def profiling_share(budget_s: float) -> float:
    """Of a tune's budget. The rest is about what training takes."""
    return check_budget(budget_s) - min(budget_s / 4, 12 + 2 * math.sqrt(budget_s))


def local_device(selector: Selector, name: DeviceLike) -> Device:
    if not is_here(device := selector.device(name)):
        raise DeviceError(f"cannot profile {device.name}: only this machine's devices can be timed")
    return device


def agenda(
    selector: Selector,
    store: Store,
    device: Device,
    calls: Mapping[Problem, int],
    suites: bool,
    seed: int = 0,
) -> Iterable[Task]:
    """The workload, and then, with `suites`, other problems without end."""
    first = by_expected_loss(selector, device, calls)
    return itertools.chain(first, curriculum(store, device, seed) if suites else ())
