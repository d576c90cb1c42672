"""Does work on the GPU in child processes, so that a fault or a hang costs one step of it.

Children are forked, and so know all that their parent has heard. The parent must never start CUDA.
"""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Protocol

Tell = Callable[[Any], None]

_START_S = 240  # The least patience until a first message, which follows the import of torch.
_EXIT_S = 20  # For the driver to take down a process whose kernel hangs.


class Stop(NamedTuple):
    """Why a child did not finish its work."""

    cause: str
    detail: str = ""


class Work(Protocol):
    def run(self, tell: Tell) -> None:
        """In the child. Every message starts the watchdog's clock afresh."""

    def hear(self, message: Any) -> None:
        """In the parent."""

    def stopped(self, stop: Stop) -> bool:
        """In the parent. Returns whether to go on in a new child."""


def _serve(work: Work, ours: Connection, parents: Connection, log: Path | None) -> None:
    parents.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its children.
    if log:
        sys.stdout = sys.stderr = file = log.open("a", buffering=1)
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        work.run(ours.send)
    except Exception as error:
        ours.send(Stop(f"{type(error).__name__}: {error}".splitlines()[0], traceback.format_exc()))


class _Child:
    def __init__(self, work: Work, patience_s: float, log: Path | None) -> None:
        context = multiprocessing.get_context("fork")
        self.work, (self.pipe, theirs) = work, context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(work, theirs, self.pipe, log))
        self.process.start()
        theirs.close()
        self._patience_s, self._stop = patience_s, None
        self.due = time.monotonic() + max(patience_s, _START_S)

    def attend(self) -> bool:
        """Passes on what it has said, and returns whether it is still at work."""
        try:
            while self.pipe.poll():
                if isinstance(message := self.pipe.recv(), Stop):
                    self._stop = message
                    return False
                self.work.hear(message)
                self.due = time.monotonic() + self._patience_s
        except (EOFError, ConnectionError):
            self.process.join(_EXIT_S)
            if code := self.process.exitcode:
                how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                self._stop = Stop(f"crashed: {how}")
            return False
        if time.monotonic() > self.due:
            self._stop = Stop(f"hung: no answer in {self._patience_s:g} s")
        return self._stop is None

    def end(self) -> Stop | None:
        self.process.kill()
        self.process.join(_EXIT_S)
        self.pipe.close()
        return self._stop


def watch(
    works: Sequence[Work], deadline: float, patience_s: float, log: Path | None = None
) -> None:
    """Runs them side by side. At `deadline` the steps in hand are dropped, without blame."""
    children = [_Child(work, patience_s, log) for work in works if time.monotonic() < deadline]
    try:
        while children and (now := time.monotonic()) < deadline:
            due = min(deadline, *(child.due for child in children))
            wait([child.pipe for child in children], max(0.0, due - now))
            for child in [child for child in children if not child.attend()]:
                children.remove(child)
                if (stop := child.end()) and child.work.stopped(stop):
                    children.append(_Child(child.work, patience_s, log))
    finally:
        for child in children:
            child.end()
