"""Checks pins and rules to deny before they are stored, so that a slip is not silently idle."""

from collections.abc import Sequence

from ... import _native
from ...kernels import registry
from ...kernels.constraints import ANY_ERROR
from ...kernels.devices import Device
from ...kernels.errors import NoKernelError
from ...kernels.fields import Fields
from ...kernels.problems import Problem
from ..store.records import Rule
from .dispatch import DeviceLike, Selector


def pin(
    selector: Selector, problems: Sequence[Problem], kernel: str | None, device: DeviceLike
) -> None:
    where = selector.device(device)
    if kernel is None:
        selector.change_rules(where, remove=[Rule("pin", "", problem) for problem in problems])
        return
    if where.imported and (not isinstance(kernel, str) or kernel not in _kernels(selector, where)):
        raise NoKernelError(f"cannot pin {kernel!r:.100}: no timing of {where.name} names it")
    for problem in () if where.imported else problems:
        if reason := ANY_ERROR.exclusion(registry.kernel(kernel), problem, where):
            raise NoKernelError(f"cannot pin {kernel} for {problem}: {reason}")
    selector.change_rules(where, add=[Rule("pin", kernel, problem) for problem in problems])


def deny(selector: Selector, pattern: str, problems: Sequence[Problem], device: DeviceLike) -> None:
    where = selector.device(device)
    if not isinstance(pattern, str) or not any(
        _native.pattern_covers(pattern, name) for name in _kernels(selector, where)
    ):
        Fields("deny").reject("kernel", pattern, f"it covers no kernel of {where.name}")
    selector.change_rules(where, add=_denials(pattern, problems))


def allow(
    selector: Selector, pattern: str, problems: Sequence[Problem], device: DeviceLike
) -> None:
    if not isinstance(pattern, str) or not selector.change_rules(
        device, remove=_denials(pattern, problems)
    ):
        Fields("allow").reject(
            "kernel", pattern, "no rule denies just that; `kernelpick rules` lists them"
        )


def _denials(pattern: str, problems: Sequence[Problem]) -> list[Rule]:
    """No problem stands for all."""
    return [Rule("deny", pattern, problem) for problem in problems] or [Rule("deny", pattern)]


def _kernels(selector: Selector, device: Device) -> set[str]:
    if not device.imported:
        return {kernel.name for kernel in registry.kernels_of(device.backend)}
    state = selector.state(device)
    learnt = [ranker.names for ranker in state.model.rankers.values()] if state.model else []
    return {row.kernel for rows in state.timings.values() for row in rows}.union(*learnt)
