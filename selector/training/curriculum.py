"""The order in which a tune takes its problems."""

from collections.abc import Iterator, Mapping

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import NoKernelError
from ...kernels.problems import Problem
from ..dispatch import Selector
from ..store.database import Store
from ..workloads.sampler import Task, tasks


def by_expected_loss(
    selector: Selector, device: Device, calls: Mapping[Problem, int]
) -> list[Task]:
    """A workload's problems: first those on which a wrong pick is likeliest to cost most time."""

    def at_stake(problem: Problem) -> float:
        try:
            choice = selector.select(problem, device)
        except NoKernelError:
            return 0
        return calls[problem] * (choice.predicted_ms or 0) * (1.1 - (choice.confidence or 0))

    return [Task(problem) for problem in sorted(calls, key=at_stake, reverse=True)]


def curriculum(store: Store, device: Device, seed: int = 0) -> Iterator[Task]:
    yield from tasks(registry.backend(device.backend), seed)
