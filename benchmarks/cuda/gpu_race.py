"""Checks and times the kernels on each job of the GPU check, and takes their peak memory."""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from typing import IO, Any

from gpu_suite import IM2WIN, STRASSEN, Job

from kernelpick.kernels.constraints import DEFAULT
from kernelpick.kernels.cuda import BACKEND, arrays, driver
from kernelpick.kernels.devices import Device
from kernelpick.kernels.errors import DeviceError
from kernelpick.kernels.kernel import Kernel
from kernelpick.kernels.operations import Conv2d, make_plan
from kernelpick.kernels.problems import Problem
from kernelpick.selector.profiling.measure import contenders, measure
from kernelpick.selector.profiling.trial import Trial
from kernelpick.selector.store.records import Timing, Timings
from kernelpick.selector.store.timings_csv import write_timings

KERNELS = {kernel.name: kernel for kernel in BACKEND.kernels()}

_REPEATS = 5
_FAR_BEHIND = 2.0  # A kernel that is this many times the leader is timed only once.


@dataclasses.dataclass
class Results:
    timings: Timings
    planned: int
    jobs: list[Job] = dataclasses.field(default_factory=list)
    """Those that were finished."""
    peaks: dict[tuple[Problem, str], int] = dataclasses.field(default_factory=dict)
    passed_over: list[str] = dataclasses.field(default_factory=list)
    fatal: str | None = None

    def fastest(self, job: Job, *families: str) -> tuple[float, str, Problem] | None:
        """In the default budget and in the better layout. With no families, any of our own."""
        device = self.timings.device
        return min(
            (
                (timing.time_ms, timing.kernel, problem)
                for problem in job.problems
                for timing in self.timings.rows[problem]
                if timing.time_ms and not DEFAULT.exclusion(KERNELS[timing.kernel], problem, device)
                if (family := KERNELS[timing.kernel].family) in families
                or (not families and family != "vendor")
            ),
            key=lambda found: found[0],
            default=None,
        )


def _entrants(job: Job, problem: Problem, device: Device) -> list[Kernel[Any]]:
    allowed = [k for k in KERNELS.values() if not DEFAULT.exclusion(k, problem, device)]
    if job.section == STRASSEN:
        return [kernel for kernel in allowed if kernel.family in ("strassen", "vendor")]
    shown = ("vendor", "im2win", "im2col") if job.section == IM2WIN else ("vendor",)
    chosen = contenders(problem, device, KERNELS.values())
    return chosen + [k for k in allowed if k.family in shown and k not in chosen]


def measure_repeated(problem: Conv2d, device: Device, kernels: list[Kernel[Any]]) -> list[Timing]:
    """As `measure`, for a batch that is one image repeated. Only the last result is checked, since
    checking all of them on the host would take a hundred times as long as the timing.
    """
    trial = Trial(dataclasses.replace(problem, input=(1, *problem.input[1:])))
    x, y = (arrays.empty(s, problem.dtype, problem.layout) for s in (problem.input, problem.output))
    image, weight, bias, nan = map(
        BACKEND.upload, (trial.operands[0], trial.weight, trial.bias, trial.nan())
    )
    BACKEND.copy(x, image)
    timings, lead = [], float("inf")
    for kernel in kernels:
        timing = Timing(kernel.name, kernel.version, None, kernel.workspace(problem, device))
        try:
            plan = make_plan(kernel, problem, device, weight, bias)
            BACKEND.copy(y[-1:], nan)
            error, failure = trial.verdict(BACKEND.download(plan(x, y)[-1:]), kernel.error(problem))
            timing = timing._replace(error=error, failure=failure)
            if not failure:
                stopwatch = BACKEND.stopwatch(plan, [x])
                samples = [stopwatch(1)]
                if samples[0] < _FAR_BEHIND * lead:
                    samples += [stopwatch(1) for _ in range(_REPEATS - 1)]
                timing = timing._replace(time_ms=statistics.median(samples), repeats=len(samples))
                if not DEFAULT.exclusion(kernel, problem, device):
                    lead = min(lead, *samples)
        except DeviceError as error:
            if not BACKEND.healthy():
                raise DeviceError(f"{kernel.name}: {error}") from error
            timing = timing._replace(failure=str(error).splitlines()[0])
        timings.append(timing)
    return timings


def peak_bytes(kernel: Kernel[Conv2d], problem: Conv2d, device: Device) -> int:
    """Of input, weights, result and scratch, by torch's allocator, from which cuDNN draws too."""
    memory = driver.torch().cuda
    with driver.OnGpu(driver.ordinal(), torch_stream=True):
        before = memory.memory_allocated()
        plan = make_plan(kernel, problem, device, arrays.zeros(problem.weight, problem.dtype))
        x = arrays.zeros(problem.input, problem.dtype, problem.layout)
        memory.reset_peak_memory_stats()
        plan(x)
        return int(memory.max_memory_allocated() - before)


def _run(job: Job, results: Results) -> None:
    device, rows = results.timings.device, results.timings.rows
    for problem in job.problems:
        kernels = _entrants(job, problem, device)
        BACKEND.precompile(problem, device, kernels)
        if isinstance(problem, Conv2d) and problem.input[0] > 1:
            rows[problem] = measure_repeated(problem, device, kernels)
        else:
            rows[problem] = measure(problem, device, kernels)
        if job.network:
            results.timings.networks[problem] = job.network
    if job.network:
        for families in ((), ("vendor",), ("im2win",), ("im2col",))[
            : 4 if job.section == IM2WIN else 2
        ]:
            if found := results.fastest(job, *families):
                _, name, problem = found
                results.peaks[problem, name] = peak_bytes(KERNELS[name], problem, device)
    results.jobs.append(job)


def benchmark(device: Device, jobs: Sequence[Job], deadline: float, csv: IO[str]) -> Results:
    """Starts no job after `deadline`. Whatever happens, what was measured goes to `csv`."""
    results = Results(Timings(device), len(jobs))
    try:
        for job in jobs:
            if time.monotonic() > deadline:
                break
            try:
                _run(job, results)
            except DeviceError as error:
                results.passed_over.append(f"{job.problems[0]}: {error}")
            if not BACKEND.healthy():  # This also empties CuPy's pool.
                results.fatal = f"the GPU faulted on {job.problems[0]}"
                break
            driver.torch().cuda.empty_cache()
    finally:
        write_timings(csv, [results.timings])
    return results
