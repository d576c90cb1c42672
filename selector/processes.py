"""Child processes that run one of our modules, and never outlive their parent."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from ..kernels import affinity

Child = subprocess.Popen[bytes]


def start(
    module: str,
    descriptors: Sequence[int] = (),
    *,
    environment: Mapping[str, str] | None = None,
    niceness: int = 0,
    own_session: bool = False,
) -> Child:
    """Runs `module`, which must call `exit_with_parent`, with the descriptors as its arguments.

    The child imports what this process would, and has all of its CPUs. `environment` and
    `niceness` add to this process's own. In its own session, a child does not get Ctrl-C.
    """
    with affinity.unbound():
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, descriptors)],
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            env={**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=own_session,
        )
    if niceness:
        # Linux sets this for one thread, so it is done now, before the child starts any.
        os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + niceness)
    return child


def stop(child: Child) -> int:
    """Kills the child, unless it has ended, and returns its status."""
    with child:
        child.kill()
    return child.returncode


def exit_with_parent() -> None:
    """Ends this child when its standard input closes, as it does however the parent ends."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
