"""Divides a call's time among its parts, for `explain`."""

import contextvars
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")


class Part(NamedTuple):
    name: str
    note: str
    """What runs it, and why if that is PyTorch."""


def in_kernelpick(name: str) -> Part:
    return Part(name, "kernelpick")


def in_pytorch(name: str, reason: str) -> Part:
    return Part(name, f"PyTorch: {reason}")


LAYERS = in_kernelpick("layers")


class Ledger:
    """Each moment of one call is charged to one part: the innermost that is running."""

    def __init__(self) -> None:
        self.seconds: dict[Part, float] = defaultdict(float)
        self.calls: Counter[Part] = Counter()
        self.graph_breaks: list[str] = []
        self._running: Part | None = None
        self._since = 0.0

    def charge(self, part: Part, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        self.calls[part] += 1
        outer = self._switch(part)
        try:
            return call(*args, **kwargs)
        finally:
            self._switch(outer)

    def run_instructions(
        self,
        run: Callable[..., None],
        instructions: Sequence[tuple[int, str]],
        arena: int,
        addresses: list[int],
        first: int,
        end: int,
    ) -> None:
        """Does what a native schedule's `run` does, one instruction at a time."""
        for index in range(first, end):
            kind = instructions[index][1]
            part = LAYERS if kind == "layer" else in_kernelpick(kind)
            self.charge(part, run, arena, addresses, index, index + 1)

    def _switch(self, part: Part | None) -> Part | None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now, outer = time.perf_counter(), self._running
        if outer:
            self.seconds[outer] += now - self._since
        self._running, self._since = part, now
        return outer


current: contextvars.ContextVar[Ledger | None] = contextvars.ContextVar("ledger", default=None)
"""Set while `explain` times a call."""
