"""What a worker and its child say to each other: a length, a pickled head, then a body."""

import pickle
from typing import NamedTuple

from ...kernels.problems import Problem

LENGTH_BYTES = 4


class Job(NamedTuple):
    name: str
    arguments: dict[str, str]
    headers: dict[str, str]
    size: int


class KernelRun(NamedTuple):
    device: str
    problem: Problem
    kernel: str
    source: str | None
    """The source of the selector's choice, or None if the caller forced the kernel."""


class Result(NamedTuple):
    status: int
    headers: tuple[tuple[str, str], ...]
    size: int
    ran: KernelRun | None


def framed(head: Job | Result) -> bytes:
    data = pickle.dumps(head)
    return len(data).to_bytes(LENGTH_BYTES) + data
