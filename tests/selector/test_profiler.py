import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.selector.profiling import race
from kernelpick.selector.profiling.measure import contenders, measure
from kernelpick.selector.profiling.profiler import profile
from kernelpick.selector.store.records import Timing
from kernelpick.selector.workloads.sampler import ProfilingTask, suite, tasks
from kernelpick.training_data.networks import NETWORKS

PRODUCT = kp.Matmul(24, 40, 16)


def kernel(name, run, **options):
    kp.register_kernel(name, "matmul", **options)(lambda problem: run)
    return registry.kernel(f"cpu.custom.{name}")


class Scripted:
    """Stands in for the worker, and gives the spreads that it is told to."""

    def __init__(self, *spreads):
        self.spreads, self.asked = itertools.chain(spreads, itertools.repeat(0.01)), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def measure(self, problem, kernels, *limits):
        self.asked.append((problem, [k.name for k in kernels]))
        spread = next(self.spreads)
        return [Timing(k.name, k.version, 1.0 + i, 0, spread, 5) for i, k in enumerate(kernels)]


@pytest.mark.parametrize(
    "problem",
    [
        kp.Conv2d((2, 8, 10, 10), (8, 4, 3, 3), padding=1, groups=2),
        kp.Conv2d((1, 8, 10, 10), (8, 8, 3, 3), dtype="bfloat16", layout="nhwc", max_pool=True),
        kp.Matmul(27, 1161, 1, dtype="float64"),
        kp.Matmul(5, 6, 7, 3, trans_a=True, trans_b=True, constant_b=True),
    ],
)
def test_right_kernels_get_a_time_and_an_error(here, problem):
    kernels = [k for k in registry.kernels_of("cpu") if k.family != "vendor"]
    rows = measure(problem, here, contenders(problem, here, kernels))
    assert [row.failure for row in rows] == [None] * len(rows)
    assert all(row.time_ms > 0 and row.error < 1e-2 and row.prepare_ms > 0 for row in rows)
    assert min(rows, key=lambda row: row.time_ms).repeats >= 2


def one_element_off(a, b):
    c = a @ b
    c[0, 3, 5] += 0.01
    return c


@pytest.mark.parametrize(
    ("run", "failure"),
    [
        (one_element_off, "wrong result"),
        (lambda a, b: a.astype("float16") @ b.astype("float16"), "wrong result: error"),
        (lambda a, b: a @ b * np.nan, "wrong result: it holds NaN"),
        (lambda a, b: a, "OperandError: cannot run cpu.custom.bad: it returned shape"),
        (lambda a, b: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_kernel_gets_no_time(here, run, failure):
    bad, good = measure(PRODUCT, here, [kernel("bad", run), kernel("good", np.matmul)])
    assert bad.time_ms is None
    assert bad.failure.startswith(failure)
    assert good.time_ms > 0


def test_a_hopeless_kernel_is_dropped_early(here):
    slow = kernel("slow", lambda a, b: time.sleep(0.25) or a @ b)
    quick, dropped = measure(PRODUCT, here, [kernel("quick", np.matmul), slow])
    assert dropped.time_ms >= 250
    assert dropped.repeats <= 2 < quick.repeats


@pytest.mark.parametrize(("ms", "repeats"), [(5.0, 3), (500.0, 1)])
def test_a_race_without_an_allowance_takes_the_fewest_repeats(here, monkeypatch, ms, repeats):
    monkeypatch.setattr(type(registry.backend("cpu")), "stopwatch", lambda *_: lambda calls: ms)
    kernels = [kernel(name, np.matmul) for name in "ab"]
    assert [row.repeats for row in measure(PRODUCT, here, kernels, allowance_ms=0)] == [repeats] * 2


def test_a_crash_or_a_hang_costs_one_kernel(store, here):
    kernels = [
        kernel("crashes", lambda a, b: os.kill(os.getpid(), signal.SIGSEGV)),
        kernel("hangs", lambda a, b: time.sleep(1000), declines=lambda p: p != PRODUCT),
        kernel("works", np.matmul),
    ]
    later = kp.Matmul(8, 8, 8)
    progress = profile(
        store, here, map(ProfilingTask, [PRODUCT, later]), 600, kernels=kernels, patience_s=3
    )
    rows = store.timings(here.name).rows
    failures = [(row.failure or "").partition(":")[0] for row in rows[PRODUCT] + rows[later]]
    assert failures == ["crashed", "hung", "", "crashed", ""]
    assert len(progress.failures) == 3
    assert kp.select(PRODUCT, explain=True).excluded[kernels[0].name].startswith("it failed here")


def test_the_budget_ends_an_endless_stream_and_a_long_problem(store, here):
    slow = [kernel(f"slow{i}", lambda a, b: time.sleep(1) or a @ b) for i in range(30)]
    endless = (ProfilingTask(kp.Matmul(m, 8, 8)) for m in itertools.count(1))
    progress = profile(store, here, endless, 1, kernels=slow)
    assert progress.out_of_time
    assert progress.problems == 0  # The first would take minutes.


def test_only_what_is_missing_is_timed_beside_the_two_old_best(store, here):
    kernels = [kernel(name, np.matmul) for name in "abcd"]
    worker, names = Scripted(), [k.name for k in kernels]
    for zoo in (kernels[:3], kernels[:3], kernels):
        profile(store, here, [ProfilingTask(PRODUCT)], 600, kernels=zoo, worker=worker)
    newer = [*kernels[:3], kernel("d", np.matmul, version=2)]
    profile(store, here, [ProfilingTask(PRODUCT)], 600, kernels=newer, worker=worker)
    assert [asked for _, asked in worker.asked] == [names[:3], *[[*names[:2], names[3]]] * 2]


def test_a_problem_of_a_noisy_spell_is_timed_again(store, here):
    problems, worker = [kp.Matmul(m, 8, 8) for m in (1, 2, 3)], Scripted(0.5, 0.01, 0.02)
    profile(
        store,
        here,
        map(ProfilingTask, problems),
        600,
        kernels=[kernel("a", np.matmul)],
        worker=worker,
    )
    assert [problem.m for problem, _ in worker.asked] == [1, 2, 1, 3]
    assert store.timings(here.name).rows[problems[0]][0].spread == 0.02


def test_a_problem_that_a_spell_slowed_evenly_is_timed_again(store, here):
    class Spell(Scripted):
        def measure(self, *arguments):
            rows = super().measure(*arguments)
            return [row._replace(time_ms=30.0) for row in rows] if len(self.asked) == 4 else rows

    problems, worker = [kp.Matmul(m, 8, 8) for m in range(8, 13)], Spell()
    profile(
        store,
        here,
        map(ProfilingTask, problems),
        600,
        kernels=[kernel("a", np.matmul)],
        worker=worker,
    )
    assert [problem.m for problem, _ in worker.asked] == [8, 9, 10, 11, 12, 11]
    assert store.timings(here.name).rows[problems[3]][0].time_ms == 1.0


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_with_nothing_lost(cli, store, here, tmp_path, how):
    workload = tmp_path / "products.csv"
    workload.write_text("op,m,n,k\n" + "".join(f"matmul,{m},8,8\n" for m in range(1, 200)))
    command = [sys.executable, "-m", "kernelpick", "profile", workload, "--budget", "600"]

    def default_signals():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=default_signals) as process:
        while not (seen := store.timings(here.name).rows):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(how)
        assert b"Traceback" not in process.stderr.read()  # This also waits for the worker's end.
    assert process.returncode != 0
    kept, worker = store.timings(here.name).rows, Scripted()
    assert seen.keys() <= kept.keys()
    problems = [kp.Matmul(m, 8, 8) for m in range(1, 200)]
    profile(store, here, map(ProfilingTask, problems), 600, worker=worker)
    assert {problem for problem, _ in worker.asked} == set(problems) - set(kept) != set()


def test_standings_see_through_drift_and_stalls():
    speeds = [1.0, 2.0, 2.0, 1.0, 2.0]
    repeats = {
        "best": {turn: 1.0 * speed for turn, speed in enumerate(speeds)} | {3: 50.0},
        "next": {turn: 1.1 * speed for turn, speed in enumerate(speeds)},
        "third": {turn: 1.2 * speed for turn, speed in enumerate(speeds)},
        "left early": {0: 1.6},
    }
    times = race.standings(repeats)
    assert [ms / times["best"] for ms in times.values()] == pytest.approx([1, 1.1, 1.2, 1.6])


def test_a_spell_of_stalls_does_not_drop_a_favourite(here, monkeypatch):
    readings = {
        "cpu.custom.unlucky": itertools.chain([8.0] * 3, itertools.repeat(1.0)),
        "cpu.custom.steady": itertools.repeat(2.0),
    }
    monkeypatch.setattr(
        type(registry.backend("cpu")),
        "stopwatch",
        lambda self, plan, operands: lambda calls: next(readings[plan.kernel]),
    )
    kernels = [kernel(name, lambda a, b: a @ b) for name in ("unlucky", "steady")]
    assert [timing.time_ms for timing in measure(PRODUCT, here, kernels)] == [1.0, 2.0]


@pytest.mark.parametrize(
    ("repeats", "favourite", "stays"),
    [
        ([5.0], False, False),
        ([5.0, 5.0], True, True),
        ([5.0] * 5, True, False),
        ([50.0, 50.0], True, False),
        ([5.0, 1.0, 5.0], False, True),
    ],
)
def test_who_gets_the_benefit_of_the_doubt(repeats, favourite, stays):
    assert race.stays(dict(enumerate(repeats)), repeats[0], 1.2, favourite) == stays


def test_the_sampler_is_seeded_and_covers_the_suites():
    def first(seed):
        return list(itertools.islice(tasks(registry.backend("cpu"), seed), 100))

    drawn = first(0)
    assert drawn == first(0) != first(1)
    assert len({task.problem for task in drawn}) == 100
    assert {task.problem.op for task in drawn} >= {"conv2d", "matmul", "attention"}
    assert len(NETWORKS) >= 20
    assert "im2win" in {task.network for task in suite()}


def test_the_sampler_reaches_the_problems_that_networks_seldom_have():
    drawn = [task.problem for task in itertools.islice(tasks(registry.backend("cpu")), 600)]
    layers, products = ([p for p in drawn if p.op == op] for op in ("conv2d", "matmul"))
    assert sum(p.dtype in ("float16", "bfloat16") for p in drawn) > 45
    assert sum(p.layout == "nchw" for p in layers) > 90
    assert sum(min(p.m, p.n) <= 16 and p.k >= 256 for p in products) > 15
    assert sum(p.flops > 1e9 for p in products) > 5
