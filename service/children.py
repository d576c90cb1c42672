"""Child processes for heavy work. They yield the cores to selects, and end with their parent."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator, Sequence

from ..kernels import affinity, registry
from ..selector import processes
from . import logs
from .settings import Settings

# Selects come first, then jobs, then what runs in the background.
_JOB_NICENESS, _BACKGROUND_NICENESS = 10, 19
_RESTART_AFTER_S = 5.0


def spawn(
    module: str, descriptors: Sequence[int] = (), niceness: int = _JOB_NICENESS
) -> processes.Child:
    return processes.start(f"{__package__}.{module}", descriptors, niceness=niceness)


def use_every_cpu() -> None:
    """Undoes OpenMP's binding of this thread, which would put all the service's processes on one
    CPU. The threads that OpenMP starts for kernels stay bound."""
    registry.backend("cpu")  # This loads OpenMP, which binds the thread only then.
    affinity.unbind()


@contextlib.contextmanager
def kept_running(module: str) -> Iterator[None]:
    def watch() -> None:
        child = spawn(module, niceness=_BACKGROUND_NICENESS)
        while not over.wait(_RESTART_AFTER_S):
            if child.poll() is not None:
                status = processes.stop(child)
                logs.event("child restarted", logging.WARNING, child=module, status=status)
                child = spawn(module, niceness=_BACKGROUND_NICENESS)
        processes.stop(child)

    over, watcher = threading.Event(), threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def become_child() -> Settings:
    """A signal to the whole group is for the parent, which needs its children while it drains."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    processes.exit_with_parent()
    use_every_cpu()
    settings = Settings.from_environment()
    logs.configure(settings)
    return settings
