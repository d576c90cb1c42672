import math
import os
import subprocess
import sys
import time

import pytest
from servers import Server, eventually, square, timings_csv

from kernelpick.kernels import registry
from kernelpick.kernels.cpu.host import with_threads
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.selector.choice import Choice
from kernelpick.selector.profiling.measure import contenders
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.demand import add_demand
from kernelpick.selector.store.records import Timing, Timings
from kernelpick.service.contention import SchedulerTimes
from kernelpick.service.learner import Learner, UndisturbedWorker, doubt
from kernelpick.service.run_lock import RunLock
from kernelpick.service.settings import Settings

CPU = registry.backend("cpu").device()
HEEDLESS = Settings(learn_max_contention=1.0)
linux = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="only Linux tells")


def test_it_profiles_what_is_asked_for_and_retrains_on_enough_new_problems(tmp_path):
    # No shipped model is for this thread count, so every answer is in doubt.
    with Server(tmp_path, "--learn", learn_max_contention=1, threads=1) as server:
        assert server.select(square(23)).json()["source"] != "measured"
        eventually(lambda: server.select(square(24)).json()["source"] == "measured")
        server.http.post("/v1/timings", content=timings_csv("remote", range(2, 200, 2)))
        eventually(lambda: server.select(square(171), device="remote").is_success)
        assert server.select(square(171), device="remote").json()["kernel"] == "fast"
        assert server.select(square(23)).json()["source"] != "measured"
        assert server.metric("learned_problems_total", outcome="kept") == 1
        assert [event["device"] for event in eventually(lambda: server.events("trained"))] == [
            "remote"
        ]
        assert server.metric("trained_models_total", outcome="promoted") == 1


def test_doubt_follows_the_source_and_the_confidence():
    def of(source, **fields):
        return doubt(Choice("k", source, 1.0, (), "d", **fields))

    assert [of("measured"), of("pinned"), of("model", confidence=0.999)] == [0, 0, 0]
    assert of("model", confidence=0.75) == 0.25
    assert of("heuristic") == of("model", confidence=1.0, borrowed_from="other") == 1


def test_it_takes_up_the_frequent_and_affordable_that_are_not_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPICK_HOME", str(tmp_path))
    monkeypatch.setattr("kernelpick.selector.shipped.model_files", dict)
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
                busy.kill()
    finally:
        os.sched_setaffinity(0, cpus)
    assert rows == []


@linux
def test_a_sleeping_process_suffers_no_contention():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as sleeper:

        def settled():
            before = SchedulerTimes.of(sleeper.pid)
            time.sleep(0.1)
            return before.ran > 0 and SchedulerTimes.of(sleeper.pid).contention_since(before) == 0

        assert eventually(settled)
