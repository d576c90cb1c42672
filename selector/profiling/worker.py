"""Runs `measure` in a child process, so that a crash or a hang costs one kernel, not the run."""

import contextlib
import math
import mmap
import os
import pickle
import signal
import struct
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from ...kernels.cpu.host import host_threads
from ...kernels.devices import Device
from ...kernels.errors import DeviceError
from ...kernels.kernel import Kernel
from ...kernels.problems import Problem
from .. import processes
from ..store.records import Timing
from .contention import MAX_CONTENTION, SchedulerTimes
from .measure import measure

# The child counts its steps and names its kernel in shared memory. A message would wake the
# parent in the middle of a timing.
_PROGRESS = struct.Struct("qq")
_NO_KERNEL = -1
_POLL_S = 0.25
_FROZEN_S = 5.0  # Between two polls. The job was paused, as a container can be: no kernel hung.
_SUSPECT = 0.2  # Of the patience. A step that has taken this long may have hung.
_SETUP_S = 300.0  # For a step that runs no kernel: starting up, or making operands.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OMP_THREAD_LIMIT",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)


class KernelFailure(Exception):
    """The child died, or was stopped, inside the kernel at `index`; or outside any, if None."""

    def __init__(self, index: int | None, cause: str) -> None:
        super().__init__(cause)
        self.index = index


class Worker(contextlib.AbstractContextManager["Worker"]):
    def __init__(self, device: Device) -> None:
        self._device = device
        self._process: processes.Child | None = None

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _start(self) -> processes.Child:
        threads = str(self._device.threads)
        # Idle threads of one library must soon stop spinning, or they slow the next one down.
        settings = {"GOMP_SPINCOUNT": "10000", "OPENBLAS_THREAD_TIMEOUT": "19"}
        # glibc must keep what is freed: on a virtual machine a fresh page costs more than its use.
        settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
        if self._device.backend == "cpu":
            settings |= dict.fromkeys(_THREAD_VARIABLES, threads) | {"OMP_DYNAMIC": "false"}
        self._pipe, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as shared:
            shared.truncate(_PROGRESS.size)
            self._progress = mmap.mmap(shared.fileno(), _PROGRESS.size)
            descriptors = (theirs.fileno(), shared.fileno())
            # Ctrl-C is for the parent, which then stops the child.
            return processes.start(__name__, descriptors, environment=settings, own_session=True)

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with self._pipe, self._progress:
                processes.stop(process)

    def measure(
        self,
        problem: Problem,
        kernels: Sequence[Kernel[Any]],
        patience_s: float,
        deadline: float,
        allowance_ms: float = math.inf,
    ) -> list[Timing]:
        """Raises KernelFailure, or TimeoutError at `deadline` on the monotonic clock.

        A kernel has hung if one step takes `patience_s` more than any slow kernel could. If other
        work competed for the processor, the timings have no undisturbed `repeats`.
        """
        try:  # Unlike pickle, this carries a user's kernel from a script or a notebook.
            request = cloudpickle.dumps((problem, self._device, kernels, allowance_ms))
        except (pickle.PicklingError, TypeError) as error:
            raise DeviceError(
                f"cannot send a kernel to the process that times it: {error}"
            ) from error
        self._process = self._process or self._start()
        _PROGRESS.pack_into(self._progress, 0, 0, _NO_KERNEL)
        last, since = (0, _NO_KERNEL), (now := time.monotonic())
        try:
            self._pipe.send_bytes(request)
            while not self._pipe.poll(_POLL_S):
                before, now, progress = now, time.monotonic(), _PROGRESS.unpack(self._progress)
                if progress != last or now - before > _FROZEN_S:
                    last, since = progress, now
                limit = _SETUP_S
                if (index := progress[1]) != _NO_KERNEL:
                    limit = patience_s + 0.1 * kernels[index].estimate_ms(problem, self._device)
                # A kernel that seems to hang is waited for, so that the next run need not meet it.
                if now > deadline and (index == _NO_KERNEL or now - since < _SUSPECT * limit):
                    self._stop()
                    raise TimeoutError
                if now - since > limit:
                    raise self._failure(f"hung: no answer in {limit:.0f} s")
            answer: list[Timing] | str = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._failure(None) from None
        if isinstance(answer, str):
            raise self._failure(answer)
        return answer

    def _failure(self, cause: str | None) -> KernelFailure:
        _, index = _PROGRESS.unpack(self._progress)
        if cause is None and self._process:
            code = self._process.wait()
            cause = f"crashed: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
        self._stop()
        return KernelFailure(None if index == _NO_KERNEL else index, str(cause))


def _check_threads(device: Device) -> None:
    """Timings are stored under the device's name, which states its threads."""
    if device.backend == "cpu" and (threads := host_threads()) < device.threads:
        raise DeviceError(
            f"it has {device.threads} threads, but this process now has CPUs for only {threads}"
        )


def _serve(pipe: Connection, progress: mmap.mmap) -> None:
    def announce(index: int) -> None:
        _PROGRESS.pack_into(progress, 0, _PROGRESS.unpack(progress)[0] + 1, index)

    processes.exit_with_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            problem, device, kernels, allowance_ms = pipe.recv()
            try:
                _check_threads(device)
                before = SchedulerTimes.of(os.getpid())
                timings = measure(problem, device, kernels, announce, True, allowance_ms)
                announce(_NO_KERNEL)
                contention = SchedulerTimes.of(os.getpid()).contention_since(before)
                if device.backend == "cpu" and contention > MAX_CONTENTION:
                    timings = [row._replace(repeats=0) if row.repeats else row for row in timings]
                _check_threads(device)  # CPUs can be taken away at any time.
                pipe.send(timings)
            except (DeviceError, MemoryError) as error:
                pipe.send(f"{error}" or "out of memory")


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), mmap.mmap(int(sys.argv[2]), _PROGRESS.size))
