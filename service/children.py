"""Child processes for heavy work. They yield the cores to selects, and end with their parent."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from . import logs
from .settings import Settings

# Selects come first, then jobs, then what runs in the background.
_JOB_NICENESS, _BACKGROUND_NICENESS = 10, 19
_RESTART_AFTER_S = 5.0


def spawn(
    module: str, descriptors: Sequence[int] = (), niceness: int = _JOB_NICENESS
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", *map(str, descriptors)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors, env=environment)
    # Linux sets this for one thread, so it is done now, before the child starts any.
    os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + niceness)
    return child


def stop(child: subprocess.Popen[bytes]) -> int:
    with child:
        child.kill()
    return child.returncode


@contextlib.contextmanager
def kept_running(module: str) -> Iterator[None]:
    def watch() -> None:
        child = spawn(module, niceness=_BACKGROUND_NICENESS)
        while not over.wait(_RESTART_AFTER_S):
            if child.poll() is not None:
                logs.event("child restarted", logging.WARNING, child=module, status=stop(child))
                child = spawn(module, niceness=_BACKGROUND_NICENESS)
        stop(child)

    over, watcher = threading.Event(), threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def become_child() -> Settings:
    """A signal to the whole group is for the parent, which needs its children while it drains."""

    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    settings = Settings.from_environment()
    logs.configure(settings)
    return settings
