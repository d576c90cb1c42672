import math
import os
import subprocess
import sys

import pytest
from servers import Server, eventually, square, timings_csv

from kernelpick.kernels import registry
from kernelpick.kernels.cpu.host import with_threads
from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.selector.profiling.contention import SchedulerTimes
from kernelpick.selector.profiling.measure import contenders
from kernelpick.selector.profiling.worker import Worker
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.demand import add_demand
from kernelpick.selector.store.records import Timing, Timings, is_disturbed
from kernelpick.service.learning.learner import Learner, UndisturbedWorker
from kernelpick.service.learning.run_lock import RunLock
from kernelpick.service.settings import Settings

CPU = registry.backend("cpu").device()
HEEDLESS = Settings(learn_max_contention=1.0)
linux = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="only Linux tells")


def test_it_profiles_what_is_asked_for_and_retrains_on_enough_new_problems(tmp_path):
    # No shipped model is for this thread count, so every answer is in doubt.
    with Server(tmp_path, "--learn", learn_max_contention=1, threads=1) as server:

        def upload():
            """The worker reloads before it answers an upload, even one that adds nothing."""
            table = timings_csv("remote", range(2, 200, 2))
            server.http.post("/v1/timings", content=table).raise_for_status()

        sources = [server.select(square(size)).json()["source"] for size in (23, 24, 24)]
        assert "measured" not in sources
        profiled = eventually(lambda: server.events("profiled"))[0]
        assert (profiled["problems"], profiled["discarded"]) == (1, 0)
        upload()
        (trained,) = eventually(lambda: server.events("trained"))
        assert (trained["device"], trained["promoted"]) == ("remote", True)
        upload()
        assert server.metric("learned_problems_total", outcome="kept") == 1
        assert server.metric("trained_models_total", outcome="promoted") == 1
        assert server.select(square(24)).json()["source"] == "measured"
        assert server.select(square(23)).json()["source"] != "measured"
        remote = server.select(square(171), device="remote").json()
        assert (remote["kernel"], remote["source"]) == ("fast", "model")


def test_it_takes_up_the_frequent_and_affordable_that_are_not_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPICK_HOME", str(tmp_path))
    monkeypatch.setattr("kernelpick.selector.models.shipped.model_files", dict)
    often, seldom, once, measured = (Matmul(m, 64, 64) for m in (61, 62, 63, 64))
    padded = Conv2d((1, 1, 1, 1), (1, 1, 1, 1), stride=10**6, padding=10**6)
    counts = {
        seldom: 2,
        often: 50,
        once: 1,
        measured: 99,
        Matmul(10**5, 10**5, 10**5): 99,
        padded: 99,
    }
    store = Store()
    kernel = contenders(measured, CPU, registry.kernels("cpu", "matmul").values())[0]
    store.add([Timings(CPU, {measured: [Timing(kernel.name, kernel.version, 1.0)]})])
    add_demand(store.database, {(CPU.name, problem): n for problem, n in counts.items()})
    learner = Learner(HEEDLESS, RunLock(tmp_path))
    with RunLock(tmp_path).held():
        learner.step()
    assert learner.due() == [often, seldom]
    assert list(store.timings(CPU.name).rows) == [measured]


def test_it_stops_profiling_and_training_at_the_limits(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KERNELPICK_HOME", str(tmp_path))
    monkeypatch.setattr("kernelpick.selector.models.shipped.model_files", dict)
    store, problem = Store(), Matmul(61, 64, 64)
    rows = [Timing("fast", 1, 1.0), Timing("slow", 1, 2.0)]
    store.add([Timings(Device("remote"), {Matmul(m, m, m): rows for m in range(1, 31)})])
    add_demand(store.database, {(CPU.name, problem): 9})
    limits = {"max_timings": 60, "max_models_bytes": 1}
    learner = Learner(HEEDLESS.model_copy(update=limits), RunLock(tmp_path))
    learner.step()
    learner.step()
    assert learner.due() == [problem]
    assert (store.problem_counts(), store.models("remote")) == ({"remote": 30}, [])
    causes = {r.getMessage(): r.fields["cause"] for r in caplog.records}
    assert len(caplog.records) == 2
    assert "KERNELPICK_MAX_TIMINGS" in causes["profiling stopped"]
    assert "KERNELPICK_MAX_MODELS_BYTES" in causes["not trained"]


def measured_by(worker):
    problem = Matmul(256, 256, 256)
    ours = [k for k in registry.kernels("cpu", "matmul").values() if k.family != "vendor"]
    return worker.measure(problem, contenders(problem, CPU, ours), 300, math.inf)


def test_timings_taken_during_a_run_are_discarded(tmp_path):
    with UndisturbedWorker(CPU, HEEDLESS, RunLock(tmp_path)) as worker:
        with RunLock(tmp_path).held():
            assert measured_by(worker) == []
        assert measured_by(worker)


@linux
def test_timings_taken_beside_busy_processes_are_discarded(tmp_path):
    spin = "import os, sys, time; os.sched_setaffinity(0, [int(sys.argv[1])]); print(flush=True)\n"
    spin += "while time.process_time() < 60: pass"
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        command = [sys.executable, "-c", spin, str(min(cpus))]
        with UndisturbedWorker(with_threads(CPU, 1), Settings(), RunLock(tmp_path)) as worker:
            busy = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            with busy:
                busy.stdout.readline()
                rows = measured_by(worker)
                marked = measured_by(super(UndisturbedWorker, worker))  # As a tune gets them.
                busy.kill()
    finally:
        os.sched_setaffinity(0, cpus)
    assert rows == []
    assert is_disturbed(marked)


@pytest.mark.parametrize(("waited", "kept"), [(0, True), (100, True), (101, False)])
def test_timings_are_kept_up_to_a_tenth_of_waiting(tmp_path, monkeypatch, waited, kept):
    """The process had already waited long before this measurement, which must not count."""
    times = iter([SchedulerTimes(50, 7000), SchedulerTimes(50 + 1000 - waited, 7000 + waited)])
    rows = [Timing("k", 1, 1.0)]
    monkeypatch.setattr(Worker, "measure", lambda *_: rows)
    monkeypatch.setattr(UndisturbedWorker, "_scheduler_times", lambda _: next(times))
    worker = UndisturbedWorker(CPU, Settings(), RunLock(tmp_path))
    assert measured_by(worker) == (rows if kept else [])
    assert bool(worker.discarded) != kept


def test_scheduler_times_add_up_a_processs_threads(tmp_path):
    for thread, line in {7: "600 100 3", 8: "150 150 9"}.items():
        (folder := tmp_path / f"7/task/{thread}").mkdir(parents=True)
        (folder / "schedstat").write_text(f"{line}\n")
    times = SchedulerTimes.of(7, tmp_path)
    assert times == (750, 250)
    assert times.contention_since(SchedulerTimes()) == 0.25
    assert times.contention_since(times) == 0
