"""The GPU check, with faults injected in the simulator. Its "times" are made up."""

import dataclasses
import os
import signal
import subprocess
import sys
import time
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import SimpleNamespace

import pytest
import zoo

from kernelpick import _native
from kernelpick.kernels.cuda import BACKEND, driver, elementwise, versions
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.kernels.problems import LAYOUTS
from kernelpick.selector.store.collector import Collector
from kernelpick.selector.store.timings_csv import read_timings

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PRODUCT, LAYER = Matmul(8, 8, 8, 2, trans_b=True), Conv2d((128, 8, 3, 3), (8, 8, 3, 3))
THREAD, CUBLAS, CUDNN = "cuda.batched.thread", "cuda.vendor.cublas", "cuda.vendor.cudnn"
IM2COL, IM2WIN = "cuda.im2col.cublas", "cuda.im2win.shared.simt.128x64"


@pytest.fixture
def scripts(monkeypatch):
    for folder in (BENCHMARKS, BENCHMARKS / "cuda"):
        monkeypatch.syspath_prepend(folder)


@pytest.fixture
def check(scripts, world, tmp_path, monkeypatch, capsys):
    """Runs the whole check on two products and a few kernels, or with `layer` on a layer too.

    The vendor's kernels are said to take twice as long. Children inherit whatever is patched.
    """
    import gpu_race
    import gpu_run
    import gpu_suite
    from check import parser

    def stopwatch(plan, operands):
        return lambda calls: 2.0 if "vendor" in plan.kernel else 1.0

    monkeypatch.setattr(BACKEND, "stopwatch", stopwatch)
    monkeypatch.setattr(versions, "torch_major", lambda: 12)
    monkeypatch.setattr(driver.cupy(), "__version__", "14", raising=False)
    monkeypatch.chdir(tmp_path)
    for name in set(gpu_race.KERNELS) - {THREAD, CUBLAS, CUDNN, IM2COL, IM2WIN}:
        monkeypatch.delitem(gpu_race.KERNELS, name)
    products = [gpu_suite.Job(gpu_suite.SMALL, (zoo.changed(PRODUCT, batch=n),)) for n in (2, 3)]
    layouts = tuple(dataclasses.replace(LAYER, layout=layout) for layout in LAYOUTS)
    threads = driver.torch().get_num_threads()
    driver.torch().set_num_threads(1)  # OpenMP's threads do not survive a fork.

    def run(*arguments, only="benchmarks", layer=False):
        jobs = products + [gpu_suite.Job(gpu_suite.IM2WIN, layouts, "im2win")] * layer
        monkeypatch.setattr(gpu_run, "jobs", lambda device: jobs)
        options = parser().parse_args([*arguments, "--only", only])
        status, folder = gpu_run.run(options, time.monotonic()), options.folder
        text = (folder / "summary.txt").read_text()
        assert capsys.readouterr().out.endswith(text)
        return SimpleNamespace(status=status, summary=text, timed=timed(folder / "timings.csv"))

    yield run
    driver.torch().set_num_threads(threads)


def timed(path):
    """The kernels that have a time, for each problem of a file that `import` takes."""
    read_timings(Path(path), collector := Collector())
    assert not collector.skipped
    rows = [rows for timings in collector.collected() for rows in timings.rows.values()]
    return [{row.kernel for row in each if row.time_ms} for each in rows]


def inject(monkeypatch, name, fault, when=lambda problem: True):
    """Has `fault` run before each call of the kernel."""
    prepare = zoo.KERNELS[name].prepare

    def faulty(problem, *given):
        run = prepare(problem, *given)
        return lambda *arrays: (when(problem) and fault(), run(*arrays))[1]

    monkeypatch.setitem(vars(zoo.KERNELS[name]), "prepare", faulty)


def test_it_keeps_timings_tables_and_a_summary_in_one_folder(check):
    done = check("--output", "copy.csv", layer=True)
    assert done.status == 0
    assert "small batches, times cuBLAS: 2.00 (2.00 to 2.00); target 1.5: met" in done.summary
    assert "im2win, times im2col + cuBLAS: 1.00 (1.00 to 1.00); target 2.0: MISSED" in done.summary
    assert "the worst untuned pick float32, times cuDNN: 1.00" in done.summary
    assert "Strassen, times cuBLAS: not measured" in done.summary
    assert "Timed 3 of 3 rows, with 10 timings" in done.summary
    assert done.timed == timed("copy.csv") == [{THREAD, CUBLAS}] * 2 + [{CUDNN, IM2COL, IM2WIN}] * 2
    assert "| 8x3x3 to 8, 3x3/1 | 128 | float32 |" in Path("gpu-check/tables.md").read_text()
    assert sorted(os.listdir()) == ["copy.csv", "gpu-check"]


@pytest.mark.parametrize("name", [CUDNN, IM2COL, IM2WIN])
def test_peak_memory_is_the_operands_and_the_workspace(name, scripts, world):
    from gpu_race import peak_bytes

    kernel, world.dry = zoo.KERNELS[name], True
    peak = peak_bytes(kernel, LAYER, zoo.HOPPER)
    assert LAYER.nbytes <= peak <= LAYER.nbytes + kernel.workspace(LAYER, zoo.HOPPER)


@pytest.mark.parametrize(
    ("name", "status", "severity"), [(THREAD, 1, "FAILED"), (CUBLAS, 0, "warning")]
)
def test_a_wrong_result_fails_it_unless_it_is_the_vendor_s(
    name, status, severity, check, monkeypatch
):
    monkeypatch.setitem(vars(zoo.KERNELS[name]), "prepare", lambda *_: lambda a, b, c: c)
    done = check()
    assert (done.status, done.timed) == (status, [{THREAD, CUBLAS} - {name}] * 2)
    assert f"{severity} x2: {name}: wrong result" in done.summary


def test_a_wrong_result_on_a_batch_of_images_fails_it(check, monkeypatch):
    monkeypatch.setattr(elementwise, "address_of", lambda array: 0)  # Loses every bias.
    done = check(layer=True)
    assert done.status == 1
    assert f"{IM2COL}: wrong result" in done.summary


FAULTS = {
    "illegal memory access": lambda world: setattr(world, "poisoned", True),
    "ZeroDivisionError": lambda world: 1 / 0,
    "crashed: Killed": lambda world: os.kill(os.getpid(), signal.SIGKILL),
    "hung: no answer in 2 s": lambda world: time.sleep(1e4),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_after_a_fault_it_goes_on_in_a_new_process_without_the_kernel(
    cause, check, world, monkeypatch
):
    def fault():
        with open("faults", "a") as file:
            file.write("x")
        FAULTS[cause](world)

    check("--folder", "compiles")  # No step of the next run then waits for the compiler.
    inject(monkeypatch, THREAD, fault)
    done = check("--patience", "2" if "hung" in cause else "90")
    assert (done.status, done.timed) == (1, [{CUBLAS}] * 2)
    (line,) = (line for line in done.summary.splitlines() if line.startswith("FAILED:"))
    assert THREAD in line and cause in line
    assert Path("faults").read_text() == "x"


def test_the_vendor_s_kernel_is_left_out_only_where_it_faulted(check, monkeypatch):
    inject(monkeypatch, CUBLAS, lambda: 1 / 0, lambda problem: problem.batch == 2)
    assert check().timed == [{THREAD}, {THREAD, CUBLAS}]


def test_a_lack_of_memory_is_a_warning(check, world):
    world.free_bytes = 1 << 20  # Less than cuBLAS's workspace.
    done = check()
    assert (done.status, done.timed) == (0, [{THREAD}] * 2)
    assert f"warning x2: {CUBLAS}" in done.summary


def test_a_fault_outside_any_kernel_costs_its_job(check, monkeypatch):
    monkeypatch.setattr(BACKEND, "precompile", lambda problem, *_: 1 / (problem.batch - 2))
    done = check()
    assert (done.status, done.timed) == (1, [{THREAD, CUBLAS}])
    assert "Traceback" in Path("gpu-check/failures.txt").read_text()


def test_evidence_is_on_disk_before_the_next_job_and_a_second_run_resumes(check, monkeypatch):
    def interrupt():
        """In the second job. It waits for the first's evidence, and then ends the run."""
        while "wrong result" not in Path("gpu-check/failures.txt").read_text() or (
            THREAD not in Path("gpu-check/timings.csv").read_text()
        ):
            time.sleep(0.01)
        os.kill(os.getppid(), signal.SIGUSR1)
        time.sleep(1e4)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setitem(vars(zoo.KERNELS[CUBLAS]), "prepare", lambda *_: lambda a, b, c: c)
        inject(patch, THREAD, interrupt, lambda problem: problem.batch == 3)
        done = check()
    signal.signal(signal.SIGUSR1, previous)
    assert (done.status, done.timed) == (1, [{THREAD}])
    assert "Run it again" in done.summary and "UNFINISHED" in done.summary

    with open("gpu-check/journal.jsonl", "a") as file:
        file.write('{"kind": "res')  # As a killed run may leave it.
    done = check()
    assert (done.status, done.timed) == (0, [{THREAD}, {THREAD, CUBLAS}])
    assert f"warning: {CUBLAS}: wrong result" in done.summary


def test_it_stops_at_its_deadline_and_blames_nothing(check, monkeypatch):
    inject(monkeypatch, THREAD, lambda: time.sleep(1e4))
    done = check("--seconds", "0.5")
    assert (done.status, done.timed) == (1, [])
    assert "UNFINISHED" in done.summary and "FAILED" not in done.summary


def test_the_evidence_of_other_sources_is_set_aside(check, monkeypatch):
    with monkeypatch.context() as patch:
        inject(patch, THREAD, lambda: 1 / 0)
        assert check().status == 1
    assert check().status == 1
    monkeypatch.setattr("gpu_run.sources_digest", lambda: "mended")
    assert check().status == 0
    assert timed("gpu-check.1/timings.csv") == [{CUBLAS}] * 2


SAMPLE_TESTS = f"""
import os, pytest
from simulator.fake_cupy import World

def ran(name):
    with open("ran", "a") as file:
        print(name, file=file)

@pytest.mark.parametrize("name", ["{THREAD}", "{IM2COL}"])
def test_faults(name):
    ran("faults")
    World.poisoned = name == "{THREAD}"

def test_crashes():
    ran("crashes")
    os._exit(3)

@pytest.mark.parametrize("name", ["{THREAD}", "{CUDNN}"])
def test_is_wrong(name):
    ran(name)
    assert not name

def test_skips():
    pytest.skip("it needs an installed package")

def test_is_beyond_the_gpu():
    pytest.skip("tesla-t4 cannot run it")

def test_passes():
    ran("passes")
"""


def test_the_tests_go_on_after_a_fault_and_a_skip_is_loud(check, monkeypatch):
    from gpu_tests import Tests

    Path("test_sample.py").write_text(SAMPLE_TESTS)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    arguments = ["test_sample.py", "-p", "no:unraisableexception"]  # It collects garbage for long.
    monkeypatch.setattr("gpu_run._shards", lambda evidence: [Tests(evidence, arguments)])
    for _ in range(2):  # The second run finds nothing left.
        done = check(only="tests")
        assert Path("ran").read_text().split() == ["faults", "faults", "crashes", CUDNN, "passes"]
    assert done.status == 1
    for line in (
        "Tests: 3 failed, 2 passed, 2 skipped, 1 left out",
        f"FAILED: {THREAD}: the GPU faulted: test_faults[{THREAD}]",
        "FAILED: crashed: exit status 3: test_crashes",
        "FAILED: skipped: it needs an installed package: test_skips",
        "warning: skipped: tesla-t4 cannot run it",
        f"warning: {CUDNN}: AssertionError",
    ):
        assert line in done.summary


def test_the_summary_has_at_most_60_lines(scripts, tmp_path):
    from gpu_evidence import Evidence, Trouble
    from gpu_report import summary

    evidence = Evidence(tmp_path, zoo.HOPPER, "")
    for index in range(100):
        evidence.add_trouble(Trouble("warning", "", "a job", f"mild {index}"))
    evidence.add_trouble(Trouble("FAILED", THREAD, "a job", "grave " * 100))
    lines = summary(evidence, [], "first", ["last"])
    assert (len(lines), lines[-2:]) == (60, ["... and 46 more in failures.txt", "last"])
    assert lines[3].startswith(f"FAILED: {THREAD}") and len(lines[3]) < 200


def test_the_first_jobs_reach_every_family_and_every_target(scripts):
    from gpu_race import entrants
    from gpu_suite import IM2WIN, jobs

    found, kernels = jobs(zoo.HOPPER), list(zoo.KERNELS.values())
    first = found[:12]
    raced = [
        k for job in first for p in job.problems for k in entrants(job, p, zoo.HOPPER, kernels)
    ]
    assert {kernel.family for kernel in raced} == {kernel.family for kernel in kernels}
    targets = [set().union(*(job.targets for job in some)) for some in (first, found)]
    assert targets[0] == targets[1] and len(targets[0]) == 8
    assert len({job.name for job in found}) == len(found)
    assert sum(job.section == IM2WIN for job in found) == 12 * 3 * 3
    for section in ("resnet50", "vgg16"):
        layers = [p for job in found if job.section == section for p in job.problems]
        assert len({(p.input[0], p.dtype, p.layout) for p in layers}) == 3 * 3 * 2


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


def run_bare(code):
    """With no GPU and none of the other dependencies. The script takes the native module that these
    tests use, which saves building one."""
    absent = "sqlalchemy alembic platformdirs sklearn xgboost pydantic typer rich hypothesis"
    absent += " msgspec pydantic_settings fastapi httpx"
    prelude = f"""
import pathlib, sys
sys.modules |= dict.fromkeys({absent.split()})
sys.path.insert(0, {str(BENCHMARKS / "cuda")!r})
import check
check.build_module = lambda: pathlib.Path({_native.__file__!r})
"""
    settings = {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", prelude + code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)


def test_it_says_when_there_is_no_gpu():
    done = run_bare("sys.exit(check.main())")
    assert done.returncode == 2
    assert done.stderr.startswith("cannot run on cuda: no NVIDIA GPU is usable")


def test_the_public_interface_is_tested_with_few_libraries():
    """The tests for hardware are collected. Then some of the interface run on the simulator."""
    done = run_bare(f"""
check.use_checkout()
import pytest
tests = [{str(Path(__file__).parent)!r}, "-q"]
tests += ["--confcutdir", tests[0]]
assert not pytest.main([*tests, "--hardware", "--collect-only"])
import kernelpick.torch
sys.exit(pytest.main([*tests, "-k", "test_api and (workspace or layout or described)"]))""")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("tests/cuda/test_kernels.py::test_shared_cases")
    assert "test_a_pytorch_model_runs_on_the_gpu" in done.stdout
    assert "test_on_turing" not in done.stdout
    assert done.stdout.splitlines()[-1].startswith("3 passed, ")
    assert "skipped" not in done.stdout.splitlines()[-1]
