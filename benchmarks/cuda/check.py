"""Tests the CUDA kernels on this machine's GPU, and times them beside cuBLAS and cuDNN.

It runs from a checkout, with no network and nothing installed but NumPy, CuPy, pytest, torch and
the tools that build the native module.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_MODULE = "_native" + sysconfig.get_config_var("EXT_SUFFIX")
_MAX_SHARDS = 12
_BYTES_PER_SHARD = 2 << 30  # Of the GPU's memory. Each process has a context of its own.
_TESTS_SHARE = 0.5
_RESERVE_S = 40  # For the problem in hand when time runs out.


def current_module(root: Path, sources: list[Path]) -> Path | None:
    """A native module in the checkout that is for this Python, and newer than its sources."""
    changed = max(source.stat().st_mtime for source in sources)
    modules = (*root.glob(f"src/kernelpick/{_MODULE}"), *root.glob(f"build/*/{_MODULE}"))
    return next((module for module in modules if module.stat().st_mtime >= changed), None)


def build_module() -> Path:
    """No CPU kernel runs here, so the baseline instruction set is enough."""
    print("Building the native module.", file=sys.stderr, flush=True)
    folder = ROOT / "build" / f"gpu-check-{sys.implementation.cache_tag}"
    settings = {
        "SKBUILD_BUILD_DIR": str(folder),
        "SKBUILD_CMAKE_DEFINE": "KP_INSTRUCTION_SETS=baseline",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", *offline, "-w", folder, ROOT]
    if subprocess.run(command, env=os.environ | settings).returncode:
        raise SystemExit(
            "cannot build the native module: it needs a C++17 compiler with OpenMP, pip, CMake, "
            "nanobind and scikit-build-core"
        )
    module = folder / _MODULE
    module.touch()  # A source may be newer and yet have needed no linking.
    return module


def use_checkout() -> None:
    """Makes the folders importable without the package's `__init__`, which imports much more."""
    sys.path += [str(ROOT / "benchmarks"), str(ROOT / "scripts")]
    from native_sources import native_sources

    module = current_module(ROOT, native_sources()) or build_module()
    package = types.ModuleType("kernelpick")
    package.__path__ = [str(ROOT), str(module.parent)]
    sys.modules["kernelpick"] = package


def run_shard(shard: str) -> int:
    import pytest

    tests = str(ROOT / "tests" / "cuda")
    return pytest.main([tests, "--confcutdir", tests, "--hardware", "--shard", shard, "-q"])


def run_all(commands: list[list[str]], deadline: float) -> bool:
    """Runs the commands side by side, shows their output, and returns whether all succeeded."""
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, str(i)) for i in range(len(commands))], []
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                processes.append(subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT))
        for process, log in zip(processes, logs, strict=True):
            try:
                process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                print("These tests ran out of time. Compiled kernels are kept, so run again.")
            lines = log.read_text().splitlines()
            print(*(lines if process.returncode else lines[-1:]), sep="\n", flush=True)
    return not any(process.returncode for process in processes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-timings.csv"))
    parser.add_argument("--seconds", type=float, default=480, help="the time for all of it")
    parser.add_argument("--only", choices=("tests", "benchmarks"))
    parser.add_argument("--shard", help=argparse.SUPPRESS)
    options, start = parser.parse_args(), time.monotonic()
    use_checkout()
    if options.shard:
        return run_shard(options.shard)

    from gpu_race import benchmark
    from gpu_report import report
    from gpu_suite import jobs

    from kernelpick.kernels.cuda import BACKEND, driver
    from kernelpick.kernels.errors import DeviceError

    try:
        device = BACKEND.device()
        if lacking := [reason for kernel in BACKEND.kernels() if (reason := kernel.missing())]:
            raise DeviceError(f"cannot check {device.processor}: {lacking[0]}")
    except DeviceError as error:
        print(error, file=sys.stderr)
        return 2
    versions = f"CuPy {driver.cupy().__version__}, torch {driver.torch().__version__}"
    print(f"{device.processor} ({device.isa}), {versions}", flush=True)

    passed = True
    if options.only != "benchmarks":
        fitting = device.limits["memory_bytes"] // _BYTES_PER_SHARD
        count = max(1, min(len(os.sched_getaffinity(0)), fitting, _MAX_SHARDS))
        shards = [[sys.executable, __file__, "--shard", f"{i}/{count}"] for i in range(count)]
        passed = run_all(shards, start + options.seconds * (1 if options.only else _TESTS_SHARE))
    if options.only != "tests":
        driver.torch().backends.cudnn.benchmark = True
        with options.output.open("w", newline="") as file:
            results = benchmark(device, jobs(device), start + options.seconds - _RESERVE_S, file)
        passed &= report(results)
        print(f"\nTo store the timings: kernelpick import {options.output}")
    print(f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
