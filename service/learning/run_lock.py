"""A lock that a process holds while it runs a kernel. Its file records when that ended."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

FOLDER_VARIABLE = "_KERNELPICK_RUNTIME"


class RunLock:
    def __init__(self, folder: Path | None = None) -> None:
        folder = folder or Path(os.environ[FOLDER_VARIABLE])
        self._file = os.open(folder / "run-lock", os.O_RDWR | os.O_CREAT)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A kernel uses every core, so the kernels of all workers take turns."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            os.pwrite(self._file, time.monotonic_ns().to_bytes(8), 0)
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def idle_s(self) -> float:
        """For how long no kernel has run."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return 0.0
        last = int.from_bytes(os.pread(self._file, 8, 0))
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return (time.monotonic_ns() - last) / 1e9
