"""Spreads profiling over a Ray cluster.

Actors only measure. The driver runs `profile` for each of them in a thread, and alone writes to the
store, so a timing that is lost with its actor is taken again, and none can arrive twice.
"""

import contextlib
import logging
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from ...kernels import registry
from ...kernels.devices import Device
from ...kernels.errors import DeviceError, KernelpickWarning
from ...kernels.kernel import Kernel
from ...kernels.problems import Problem
from ..store.database import Store
from ..store.records import Timing
from ..workloads.sampler import ProfilingTask
from .profiler import Guide, Progress, profile
from .worker import KernelFailure, Worker

_START_S = 300.0  # A node that is too busy to start its actor within this time is left out.
_ATTEMPTS = 3  # A problem is passed over if this many actors in a row die while measuring it.
_POLL_S = 0.2
_MOST_NAMED = 3


def profile_on_cluster(
    address: str,
    store: Store,
    backend_name: str,
    tasks_for: Callable[[Device], Iterable[ProfilingTask]],
    budget_s: float,
    report: Callable[[Progress], None] = lambda progress: None,
    guide_for: Callable[[Device], Guide] = lambda device: Guide(),
) -> dict[Device, Progress]:
    """Profiles each kind of device in the cluster. Devices of one kind share its tasks."""
    with _connected(address) as ray:
        run = _ClusterRun(store, tasks_for, guide_for, budget_s)
        workers = [
            _RemoteWorker(ray, node, backend_name, run)
            for node in ray.nodes()
            if node["Alive"]
            for _ in range(_device_count(node, backend_name))
        ]
        if not workers:
            raise DeviceError(f"cannot profile on {address}: no node has a {backend_name} device")
        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                causes = run.supervise(threads, workers, report)
            finally:
                run.stopped.set()
    if len(causes) == len(workers):
        raise DeviceError(f"cannot profile on {address}: {'; '.join(causes[:_MOST_NAMED])}")
    for cause in causes:
        warnings.warn(f"profiling went on without {cause}", KernelpickWarning, stacklevel=2)
    return {device: run.total(device) for device in run.queues}


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address in ("", "local"):  # Ray would start a cluster of its own.
        raise DeviceError("cannot use Ray without a running cluster: give HOST:PORT, or auto")
    try:
        import ray

        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ImportError as error:
        raise DeviceError(f"cannot use Ray: {error}; install the `ray` extra") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise DeviceError(f"cannot connect to Ray at {address}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _device_count(node: dict[str, Any], backend_name: str) -> int:
    resources = node["Resources"]
    return int(resources.get("CPU", 0) >= 1 if backend_name == "cpu" else resources.get("GPU", 0))


class _TaskQueue:
    """One kind of device's tasks, for many threads. Each problem is handed out once."""

    def __init__(self, tasks: Iterable[ProfilingTask]) -> None:
        self._tasks, self._lock = iter(tasks), threading.Lock()
        self._seen: set[Problem] = set()
        self._ever_returned: set[Problem] = set()
        self.returned: list[ProfilingTask] = []
        self.passed_over: list[tuple[Problem, str]] = []

    def give_back(self, task: ProfilingTask, cause: str) -> None:
        """Offers the task of a lost node to the others. A problem that has cost two nodes is
        probably itself the cause, and is passed over before it costs them all."""
        with self._lock:
            if task.problem in self._ever_returned:
                self.passed_over.append((task.problem, f"two nodes were lost on it: {cause}"))
            else:
                self._ever_returned.add(task.problem)
                self.returned.append(task)

    def take(self) -> ProfilingTask | None:
        with self._lock:
            if self.returned:
                return self.returned.pop()
            for task in self._tasks:
                if task.problem not in self._seen:
                    self._seen.add(task.problem)
                    return task
        return None


class _ClusterRun:
    def __init__(
        self,
        store: Store,
        tasks_for: Callable[[Device], Iterable[ProfilingTask]],
        guide_for: Callable[[Device], Guide],
        budget_s: float,
    ) -> None:
        self._store, self._tasks_for, self._guide_for = store, tasks_for, guide_for
        self._start = time.monotonic()
        self.deadline = self._start + budget_s
        self.stopped = threading.Event()
        self.queues: dict[Device, _TaskQueue] = {}
        self.turns: dict[Hashable, threading.Lock] = {}
        self._lock = threading.Lock()
        self._progress: dict[object, tuple[Device, Progress]] = {}

    def supervise(
        self,
        threads: ThreadPoolExecutor,
        workers: Sequence["_RemoteWorker"],
        report: Callable[[Progress], None],
    ) -> list[str]:
        """Returns why each lost node was left out. Others take over the problem that it had."""
        working = {threads.submit(self._work, worker): worker for worker in workers}
        idle: list[_RemoteWorker] = []
        causes = []
        while working:
            finished: set[Future[None]] = wait(working, _POLL_S).done
            for future in finished:
                worker = working.pop(future)
                try:
                    future.result()
                    idle.append(worker)
                except DeviceError as error:
                    causes.append(f"node {worker.host}: {error}")
            for worker in [s for s in idle if s.device and self.queues[s.device].returned]:
                idle.remove(worker)
                working[threads.submit(self._work, worker)] = worker
            report(self.total())
        return causes

    def total(self, device: Device | None = None) -> Progress:
        parts = [part for of, part in list(self._progress.values()) if device in (None, of)]
        queues = [queue for of, queue in list(self.queues.items()) if device in (None, of)]
        return Progress(
            elapsed_s=time.monotonic() - self._start,
            problems=sum(part.problems for part in parts),
            timings=sum(part.timings for part in parts),
            failures=[failure for part in parts for failure in part.failures],
            passed_over=[p for part in parts + queues for p in part.passed_over],
            out_of_time=any(part.out_of_time for part in parts),
            discarded=sum(part.discarded for part in parts),
            disturbed={problem for part in parts for problem in set(part.disturbed)},
        )

    def _work(self, worker: "_RemoteWorker") -> None:
        try:
            device, kernels = worker.start()
        except TimeoutError:  # The budget ended while it was starting again.
            worker.device = None
            return
        with self._lock:
            if device not in self.queues:
                self.queues[device] = _TaskQueue(self._tasks_for(device))
        queue, in_hand, attempt = self.queues[device], None, object()

        def tasks() -> Iterator[ProfilingTask]:
            nonlocal in_hand
            while not self.stopped.is_set() and (in_hand := queue.take()):
                yield in_hand

        def note(progress: Progress) -> None:
            self._progress[attempt] = device, progress

        try:
            left = self.deadline - time.monotonic()
            how: dict[str, Any] = {"worker": worker, "guide": self._guide_for(device)}
            note(profile(self._store, device, tasks(), left, note, kernels, **how))
        except DeviceError as error:
            if in_hand:
                queue.give_back(in_hand, str(error))
            raise


class _RemoteWorker(Worker):
    """The driver's handle on one device of one node."""

    def __init__(self, ray: Any, node: dict[str, Any], backend_name: str, run: _ClusterRun) -> None:
        self._ray, self._node, self._backend_name, self._run = ray, node, backend_name, run
        self._actor: Any = None
        self.host: str = node["NodeManagerHostname"]
        self.device: Device | None = None

    def __exit__(self, *_: object) -> None:
        if self._actor:
            self._ray.kill(self._actor)
            self._actor = None

    def start(self) -> tuple[Device, list[Kernel[Any]]]:
        """A CPU's actor reserves all of its node's cores, so Ray puts nothing else beside it."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        on_cpu = self._backend_name == "cpu"
        cpus = int(self._node["Resources"]["CPU"]) if on_cpu else 0
        options = {
            "num_cpus": cpus,
            "num_gpus": 0 if on_cpu else 1,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self._node["NodeID"], soft=False),
        }
        self._actor = self._ray.remote(**options)(MeasuringActor).remote(self._backend_name, cpus)
        began = time.monotonic()
        try:
            limit = min(self._run.deadline, began + _START_S)
            device, unit, versions = self._result(self._actor.describe.remote(), limit)
        except self._ray.exceptions.RayError as error:
            raise DeviceError(_last_line(error)) from error
        except TimeoutError:
            if self._run.stopped.is_set() or (self.device and limit == self._run.deadline):
                raise
            needed = f"all of its {cpus} CPUs" if on_cpu else "a GPU"
            waited = f"no actor started on it in {time.monotonic() - began:.0f} s"
            raise DeviceError(f"it is busy: {waited}, and one needs {needed}") from None
        if self.device not in (None, device):
            raise DeviceError(f"its actor came back on another device, {device.name}")
        self.device = device
        # Several nodes may run on one machine, and their cores are then the same.
        self._turn = self._run.turns.setdefault((self.host, unit), threading.Lock())
        ours = registry.backend(self._backend_name).kernels()
        return device, [kernel for kernel in ours if versions.get(kernel.name) == kernel.version]

    def measure(
        self,
        problem: Problem,
        kernels: Sequence[Kernel[Any]],
        patience_s: float,
        deadline: float,
        allowance_ms: float = math.inf,
    ) -> list[Timing]:
        """A problem that fails raises KernelFailure, and is passed over. Only a node on which no
        actor can be started raises DeviceError, and is left out from then on."""
        names = [kernel.name for kernel in kernels]
        for _ in range(_ATTEMPTS):
            if not self._actor:
                self.start()
            try:
                with self._turn:
                    left = deadline - time.monotonic()
                    call = self._actor.measure.remote(
                        problem, names, patience_s, left, allowance_ms
                    )
                    answer = self._result(call, deadline + patience_s)
            except self._ray.exceptions.RayTaskError as error:  # The actor itself is alive.
                raise KernelFailure(None, f"{type(error.cause).__name__}: {error.cause}") from error
            except self._ray.exceptions.RayError as error:
                cause = _last_line(error)
                self.__exit__()
                continue
            if isinstance(answer, list):
                return answer
            raise KernelFailure(*answer) if answer else TimeoutError
        raise KernelFailure(None, f"its actor died {_ATTEMPTS} times in a row: {cause}")

    def _result(self, call: Any, limit: float) -> Any:
        while not self._ray.wait([call], timeout=_POLL_S)[0]:
            if self._run.stopped.is_set() or time.monotonic() > limit:
                self.__exit__()
                raise TimeoutError
        return self._ray.get(call)


def _last_line(error: Exception) -> str:
    """Ray's messages hold a whole traceback, which ends with the cause."""
    return str(error).strip().rpartition("\n")[2]


class MeasuringActor:
    """The actor. It describes the device that it is on, under which its timings are filed."""

    def __init__(self, backend_name: str, reserved_cpus: int) -> None:
        # `ray up` starts every node with OMP_NUM_THREADS=1, under which this would be a device of
        # one thread. It gets the value that Ray gives an actor where the variable is not set.
        if reserved_cpus and os.environ.get("OMP_NUM_THREADS") == "1":
            os.environ["OMP_NUM_THREADS"] = str(reserved_cpus)
        self._backend = registry.backend(backend_name)
        self._worker = Worker(self._backend.device())

    def describe(self) -> tuple[Device, str, dict[str, int]]:
        """The device, which of the node's GPUs it is, and the versions of the kernels it has."""
        backend = self._backend
        unit = "" if backend.name == "cpu" else os.environ.get("CUDA_VISIBLE_DEVICES", "")
        return (
            backend.device(),
            unit,
            {k.name: k.version for k in backend.kernels() if not k.missing()},
        )

    def measure(
        self,
        problem: Problem,
        names: list[str],
        patience_s: float,
        left_s: float,
        allowance_ms: float,
    ) -> list[Timing] | tuple[int | None, str] | None:
        """The timings, a KernelFailure's arguments, or None if the time ran out."""
        kernels = [registry.kernel(name) for name in names]
        try:
            return self._worker.measure(
                problem, kernels, patience_s, time.monotonic() + left_s, allowance_ms
            )
        except KernelFailure as failure:
            return failure.index, str(failure)
        except TimeoutError:
            return None
