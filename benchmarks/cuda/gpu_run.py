"""The course of the GPU check: find the GPU, test, time, and sum up."""

import argparse
import contextlib
import hashlib
import math
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from gpu_evidence import LOG, SUMMARY, TIMINGS, Evidence
from gpu_race import Race
from gpu_report import summary
from gpu_suite import jobs
from gpu_tests import NOT_REACHED, Tests
from gpu_watchdog import Stop, Tell, watch

from kernelpick.kernels.cuda import BACKEND, driver
from kernelpick.kernels.devices import Device
from kernelpick.kernels.errors import DeviceError

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests" / "cuda"

_SOURCES = ("kernels/cuda", "tests/cuda", "benchmarks/cuda")
_MAX_SHARDS = 12
_BYTES_PER_SHARD = 2 << 30  # Of the GPU's memory. Each process has a context of its own.
_TESTS_SHARE = 0.5


class Probe:
    """Describes the GPU from a child process, since CUDA cannot be used in a fork of its user."""

    device: Device | None = None
    text = "cannot find a GPU"
    """Its name and the libraries' versions, or else why it cannot be checked."""

    def run(self, tell: Tell) -> None:
        try:
            device = BACKEND.device()
            if lacking := [reason for kernel in BACKEND.kernels() if (reason := kernel.missing())]:
                raise DeviceError(f"cannot check {device.processor}: {lacking[0]}")
        except DeviceError as error:
            tell((None, str(error)))
            return
        versions = f"CuPy {driver.cupy().__version__}, torch {driver.torch().__version__}"
        tell((device, f"{device.processor} ({device.isa}), {versions}"))

    def hear(self, message: Any) -> None:
        self.device, self.text = message

    def stopped(self, stop: Stop) -> bool:
        self.device, self.text = None, f"cannot find a GPU: {stop.cause}\n{stop.detail}"
        return False


def sources_digest() -> str:
    """Evidence of other sources says nothing of these."""
    files = (path for folder in _SOURCES for path in sorted((ROOT / folder).rglob("*")))
    texts = (path.read_bytes() for path in files if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(texts)).hexdigest()[:16]


def _shards(evidence: Evidence) -> list[Tests]:
    fitting = evidence.device.limits["memory_bytes"] // _BYTES_PER_SHARD
    count = max(1, min(len(os.sched_getaffinity(0)), fitting, _MAX_SHARDS))
    common = [str(TESTS), "--confcutdir", str(TESTS), "--hardware", "--shard"]
    return [Tests(evidence, [*common, f"{index}/{count}"]) for index in range(count)]


def run(options: argparse.Namespace, start: float) -> int:
    """Returns 0 if it passed, 1 if it failed or some tests did not run, and 2 with no GPU."""
    watch([probe := Probe()], math.inf, options.patience)
    if probe.device is None:
        print(probe.text, file=sys.stderr)
        return 2
    try:
        evidence = Evidence(options.folder, probe.device, f"{probe.text}; {sources_digest()}")
    except OSError as error:
        print(f"cannot write to {options.folder}: {error.strerror}", file=sys.stderr)
        return 2
    print(f"{'Resuming' if evidence.resumed else 'Writing to'} {options.folder}", flush=True)
    if evidence.set_aside:
        print(f"It held a run of another GPU or other code, which is now in {evidence.set_aside}")
    race, end = Race(evidence, every_job := jobs(probe.device)), start + options.seconds
    log, interrupted = options.folder / LOG, True
    with contextlib.suppress(KeyboardInterrupt):
        if options.only != "benchmarks":
            now, share = time.monotonic(), 1 if options.only else _TESTS_SHARE
            watch(_shards(evidence), now + share * (end - now), options.patience, log)
        if options.only != "tests" and race.pending():
            watch([race], end, options.patience, log)
        interrupted = False

    untested = not evidence.tests or NOT_REACHED in evidence.tests.values()
    untested &= options.only != "benchmarks"
    untimed = options.only != "tests" and bool(race.pending())
    verdict = "Passed"
    if any(trouble.severity == "FAILED" for trouble in evidence.troubles):
        verdict = "FAILED"
    elif untested or interrupted or (untimed and not evidence.results):
        verdict = "UNFINISHED"
    last = ["Run it again to go on from here."] * (untested or untimed)
    if evidence.results:
        last.append(f"To store the timings: kernelpick import {options.folder / TIMINGS}")
        try:
            shutil.copyfile(options.folder / TIMINGS, options.output)
        except shutil.SameFileError:
            pass
        except OSError as error:
            last.append(f"warning: cannot copy them to {options.output}: {error.strerror}")
    last.append(f"{verdict} in {time.monotonic() - start:.0f} s. All is in {options.folder}.")
    text = "\n".join(summary(evidence, every_job, probe.text, last)) + "\n"
    (options.folder / SUMMARY).write_text(text)
    print(text, end="")
    return 0 if verdict == "Passed" else 1
