"""Checks and times the kernels on each job of the GPU check, and takes their peak memory."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from gpu_evidence import Evidence, Result, Trouble, is_vendors
from gpu_suite import DEPTHWISE, IM2WIN, STRASSEN, Job
from gpu_watchdog import Stop, Tell

from kernelpick.kernels.constraints import ANY_ERROR, DEFAULT
from kernelpick.kernels.cuda import BACKEND, arrays, driver
from kernelpick.kernels.devices import Device
from kernelpick.kernels.errors import DeviceError
from kernelpick.kernels.kernel import Kernel
from kernelpick.kernels.operations import Conv2d, make_plan
from kernelpick.kernels.problems import Problem
from kernelpick.selector.choosing.chooser import Chooser
from kernelpick.selector.choosing.state import DeviceState
from kernelpick.selector.profiling.measure import contenders, measure
from kernelpick.selector.profiling.trial import Trial
from kernelpick.selector.store.records import Timing

KERNELS = {kernel.name: kernel for kernel in BACKEND.kernels()}

_REPEATS = 5
_FAR_BEHIND = 2.0  # A kernel that is this many times the leader is timed only once.
# The families that a section times whatever their estimates, besides the vendor's.
_SHOWN = {IM2WIN: ("im2win", "im2col"), DEPTHWISE: ("depthwise", "direct"), STRASSEN: ("strassen",)}


def _is_strict(kernel: Kernel[Any], problem: Problem, device: Device) -> bool:
    """Whether it is in the default budget. A vendor's is the baseline whatever it may choose."""
    if kernel.family == "vendor" and not ANY_ERROR.exclusion(kernel, problem, device):
        return kernel.arithmetic(problem) != "tf32"
    return not DEFAULT.exclusion(kernel, problem, device)


def fastest(result: Result, device: Device, *families: str) -> tuple[float, str, Problem] | None:
    """Of the strict kernels, in the better layout. With no families, any of our own."""
    return min(
        (
            (timing.time_ms, timing.kernel, problem)
            for problem, timings in result.rows.items()
            for timing in timings
            if (family := KERNELS[timing.kernel].family) in families
            or (not families and family != "vendor")
            if timing.time_ms and _is_strict(KERNELS[timing.kernel], problem, device)
        ),
        key=lambda found: found[0],
        default=None,
    )


def entrants(
    job: Job, problem: Problem, device: Device, kernels: Sequence[Kernel[Any]]
) -> list[Kernel[Any]]:
    chosen = [] if job.section == STRASSEN else contenders(problem, device, kernels)
    shown = [k for k in kernels if k.family in ("vendor", *_SHOWN.get(job.section, ()))]
    return chosen + [k for k in shown if k not in chosen and _is_strict(k, problem, device)]


def measure_repeated(
    problem: Conv2d, device: Device, kernels: list[Kernel[Any]], announce: Callable[[int], None]
) -> list[Timing]:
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
    for index, kernel in enumerate(kernels):
        announce(index)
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
            if not (_is_out_of_memory(str(error)) and BACKEND.healthy()):
                raise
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


def _is_out_of_memory(cause: str) -> bool:
    return "out of memory" in cause.lower()


class Race:
    """The jobs that the evidence has no result for. After a kernel raises, faults or hangs, its job
    starts again in a new process, without it."""

    def __init__(self, evidence: Evidence, jobs: Sequence[Job]) -> None:
        self._evidence, self._jobs, self._device = evidence, jobs, evidence.device
        self._step: tuple[str, str] | None = None
        """The job in hand, and the kernel that is running, if one is."""

    def pending(self) -> list[Job]:
        evidence = self._evidence
        passed_over = {t.place for t in evidence.troubles if t.stopped and not t.kernel}
        done = evidence.results.keys() | passed_over
        return [job for job in self._jobs if job.name not in done]

    def run(self, tell: Tell) -> None:
        driver.torch().backends.cudnn.benchmark = True
        chooser = Chooser(DeviceState(self._device), None)
        for job in self.pending():
            tell(("step", (job.name, "")))
            left_out = self._evidence.left_out("benchmarks", job.name)
            kernels = [kernel for name, kernel in KERNELS.items() if name not in left_out]
            result = Result({}, {}, {})
            for problem in job.problems:
                racing = entrants(job, problem, self._device, kernels)
                choice = chooser.choose(problem, None)
                ranked = [choice.kernel, *(other.kernel for other in choice.alternatives)]
                for pick in [name for name in ranked if KERNELS.get(name) in kernels][:1]:
                    result.picks[problem] = pick
                    racing += [] if KERNELS[pick] in racing else [KERNELS[pick]]
                result.rows[problem] = self._time(job, problem, racing, tell)
            if job.network:
                self._weigh(job, result, tell)
            if not BACKEND.healthy():  # This also empties CuPy's pool.
                raise DeviceError("the GPU faulted")
            tell(("result", (job.name, job.network, result)))
            driver.torch().cuda.empty_cache()

    def _time(
        self, job: Job, problem: Problem, kernels: list[Kernel[Any]], tell: Tell
    ) -> list[Timing]:
        BACKEND.precompile(problem, self._device, kernels)
        tell(("step", (job.name, "")))
        repeated = isinstance(problem, Conv2d) and problem.input[0] > 1
        timings = (measure_repeated if repeated else measure)(
            problem, self._device, kernels, lambda i: tell(("step", (job.name, kernels[i].name)))
        )
        for timing in timings:
            if cause := timing.failure:
                tell(("step", (job.name, timing.kernel)))
                wrong = cause.startswith("wrong result")
                if not (wrong or _is_out_of_memory(cause)):
                    raise DeviceError(cause)
                severity = "FAILED" if wrong and not is_vendors(timing.kernel) else "warning"
                tell(("trouble", Trouble(severity, timing.kernel, job.name, cause, str(problem))))
        tell(("step", (job.name, "")))
        return timings

    def _weigh(self, job: Job, result: Result, tell: Tell) -> None:
        """Takes the peak memory of the kernels that the job's row shows."""
        others = [(family,) for family in _SHOWN[IM2WIN] if job.section == IM2WIN]
        for families in ((), ("vendor",), *others):
            if found := fastest(result, self._device, *families):
                _, name, problem = found
                tell(("step", (job.name, name)))
                result.peaks[name] = peak_bytes(KERNELS[name], problem, self._device)

    def hear(self, message: tuple[str, Any]) -> None:
        kind, content = message
        if kind == "step":
            self._step = content
        elif kind == "trouble":
            self._evidence.add_trouble(content)
        else:
            self._evidence.add_result(*content)
            self._step = None

    def stopped(self, stop: Stop) -> bool:
        """With no kernel to blame the job is passed over, and with no job the race ends."""
        step, self._step = self._step, None
        job, kernel = step or ("the benchmarks", "")
        if _is_out_of_memory(stop.cause):
            trouble = Trouble("warning", "", job, *stop, "benchmarks")
        else:
            trouble = Trouble("FAILED", kernel, job, *stop, "benchmarks")
        self._evidence.add_trouble(trouble)
        return bool(step)
