"""The logic of the GPU check, on the simulator. Its "times" are made up, and stay in memory."""

import dataclasses
import io
import math
import os
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
import zoo

from kernelpick import _native
from kernelpick.kernels.cuda import BACKEND, elementwise
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.kernels.problems import LAYOUTS
from kernelpick.selector.store.collector import Collector
from kernelpick.selector.store.timings_csv import read_timings

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
LAYER = Conv2d((128, 8, 3, 3), (8, 8, 3, 3))
RACERS = (
    "batched.thread",
    "vendor.cublas",
    "vendor.cudnn",
    "im2col.cublas",
    "im2win.shared.simt.128x64",
)


@pytest.fixture
def scripts(monkeypatch):
    for folder in (BENCHMARKS, BENCHMARKS / "cuda"):
        monkeypatch.syspath_prepend(folder)


@pytest.fixture
def race(scripts, world, monkeypatch):
    """Runs two small jobs on a few kernels. The vendor's are said to take twice as long."""
    import gpu_race
    from gpu_suite import IM2WIN, SMALL, Job

    def stopwatch(plan, operands):
        return lambda calls: 2.0 if "vendor" in plan.kernel else 1.0

    monkeypatch.setattr(BACKEND, "stopwatch", stopwatch)
    for name in set(gpu_race.KERNELS) - {f"cuda.{name}" for name in RACERS}:
        monkeypatch.delitem(gpu_race.KERNELS, name)
    layers = tuple(dataclasses.replace(LAYER, layout=layout) for layout in LAYOUTS)
    jobs = [Job(SMALL, (Matmul(8, 8, 8, 2, trans_b=True),)), Job(IM2WIN, layers, IM2WIN)]

    def run(deadline=math.inf):
        csv = io.StringIO()
        return gpu_race.benchmark(BACKEND.device(), jobs, deadline, csv), csv.getvalue()

    return run


def test_it_reports_ratios_and_writes_timings_that_import_takes(race, capsys):
    from gpu_report import report

    results, csv = race()
    assert report(results)
    printed = capsys.readouterr().out
    assert "small batches, times cuBLAS: 2.00 (2.00 to 2.00); target 1.5: met" in printed
    assert "im2win, times im2col + cuBLAS: 1.00 (1.00 to 1.00); target 2.0: MISSED" in printed
    assert "Timed 2 of 2 rows" in printed
    for (problem, name), peak in results.peaks.items():
        assert (
            problem.nbytes
            <= peak
            <= problem.nbytes + zoo.KERNELS[name].workspace(problem, zoo.HOPPER)
        )

    collector = Collector()
    with open(os.memfd_create("timings"), "w") as file:
        print(csv, end="", file=file, flush=True)
        read_timings(Path(f"/proc/self/fd/{file.fileno()}"), collector)
    assert collector.collected() == [results.timings]
    assert len(results.timings) == 8


def test_a_wrong_result_fails_it(race, monkeypatch, capsys):
    from gpu_report import report

    monkeypatch.setattr(elementwise, "address_of", lambda array: 0)  # Loses every bias.
    results, _ = race()
    assert not report(results)
    assert "cuda.im2col.cublas: wrong result" in capsys.readouterr().out


def test_a_fault_ends_it_and_keeps_what_was_measured(race, world, monkeypatch):
    import gpu_race
    from gpu_report import report

    def fault(*arguments):
        world.poisoned = True
        return measure_repeated(*arguments)

    measure_repeated = gpu_race.measure_repeated
    monkeypatch.setattr(gpu_race, "measure_repeated", fault)
    results, csv = race()
    assert not report(results)
    assert "cuda.batched.thread" in csv
    assert "the GPU faulted" in results.fatal


def test_it_starts_nothing_after_its_deadline(race):
    results, csv = race(deadline=0)
    assert (results.jobs, results.planned, len(csv.splitlines())) == ([], 2, 1)


def test_the_suite_has_the_layers_at_each_batch_size_and_dtype(scripts):
    from gpu_suite import IM2WIN, jobs

    found = jobs(zoo.HOPPER)
    assert sum(job.section == IM2WIN for job in found) == 12 * 3 * 3
    for section in ("resnet50", "vgg16"):
        layers = [p for job in found if job.section == section for p in job.problems]
        assert len({(p.input[0], p.dtype, p.layout) for p in layers}) == 3 * 3 * 2


def test_shards_that_fail_or_overrun_fail_it(scripts, capsys):
    from check import run_all

    def python(code):
        return [sys.executable, "-c", code]

    assert run_all([python("print('detail'); print('summary')")] * 2, 1e9)
    assert capsys.readouterr().out == "summary\nsummary\n"
    assert not run_all([python("pass"), python("print('detail'); exit('summary')")], 1e9)
    assert "detail" in capsys.readouterr().out
    assert not run_all([python("import time; time.sleep(1e4)")], 0)
    assert "ran out of time" in capsys.readouterr().out


def test_only_a_module_for_this_python_that_is_newer_than_its_sources_is_used(scripts, tmp_path):
    from check import current_module

    def written(name, when):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (when, when))
        return path

    name, sources = f"_native{EXTENSION_SUFFIXES[0]}", [written("a.cpp", 10), written("a.h", 30)]
    written(f"build/stale/{name}", 20)
    written("build/other/_native.cpython-27-x86_64-linux-gnu.so", 40)
    assert current_module(tmp_path, sources) is None
    fresh = written(f"build/fresh/{name}", 40)
    assert current_module(tmp_path, sources) == fresh


def run_bare(*arguments):
    """Runs the script with no GPU and none of the other dependencies. It takes the native module
    that these tests use, which saves building one."""
    absent = "sqlalchemy alembic platformdirs sklearn xgboost pydantic typer rich hypothesis"
    absent += " msgspec pydantic_settings fastapi httpx"
    code = f"""
import pathlib, sys
sys.modules |= dict.fromkeys({absent.split()})
sys.path.insert(0, {str(BENCHMARKS / "cuda")!r})
import check
check.build_module = lambda: pathlib.Path({_native.__file__!r})
sys.exit(check.main())"""
    settings = {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    settings["PYTEST_ADDOPTS"] = "--collect-only"
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)


def test_it_needs_few_libraries_and_says_when_there_is_no_gpu(machine):
    done = run_bare()
    assert done.returncode == 2
    assert done.stderr.startswith("cannot run on cuda: no NVIDIA GPU is usable")
    done = run_bare("--shard", "0/2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_shared_cases" in done.stdout
