"""A tune on top of a model that was there before: its races, its gate and its verdict."""

import dataclasses
import gzip
import itertools
import json
import math
import random
import time

import numpy as np
import pytest

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import DEFAULT
from kernelpick.kernels.errors import KernelpickWarning
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.choosing.state import DeviceState
from kernelpick.selector.models import shipped
from kernelpick.selector.models.features import feature_row
from kernelpick.selector.models.model import Model
from kernelpick.selector.profiling import pacing
from kernelpick.selector.profiling.shortlist import Shortlister
from kernelpick.selector.profiling.worker import Worker
from kernelpick.selector.store.records import Timing, Timings, is_disturbed
from kernelpick.selector.text.figures import shown
from kernelpick.selector.text.verdict import verdict_lines
from kernelpick.selector.training import amending, promotion, refinement
from kernelpick.selector.training.curriculum import Curriculum
from kernelpick.selector.training.dataset import describe
from kernelpick.selector.training.promotion import retrain, submit
from kernelpick.selector.workloads.sampler import tasks

HOST = registry.backend("cpu").device()
FAVOURITE, RIVAL = (f"cpu.implicit_gemm.{tile}.pixels" for tile in ("b24", "b96"))
SHIPPED = shipped.model_files()


@pytest.fixture(autouse=True)
def small_fits(monkeypatch):
    monkeypatch.setattr(refinement, "_POOL_SIZE", 300)
    monkeypatch.setattr(promotion, "_UNLIKE", 0)


@pytest.fixture
def lend(store, model_scoring):
    """Stores a model of another processor. By it, FAVOURITE takes 1.05 ms and RIVAL 1.18."""

    def lend(**differences):
        lender = dataclasses.replace(HOST, name="lender", **differences)
        scores = dict.fromkeys(registry.kernels("cpu", "conv2d"), 0.1)
        model = model_scoring(lender, scores | {FAVOURITE: 0.95, RIVAL: 0.85})
        store.add_model(lender, model.to_bytes())
        return model

    return lend


def layers(count, seed=0):
    sizes = list(itertools.product(range(32, 257, 16), range(32, 257, 16), (7, 14, 28)))
    drawn = random.Random(seed).sample(sizes, count)
    return [kp.Conv2d((1, c, side, side), (k, c, 1, 1), layout="nhwc") for c, k, side in drawn]


def raced(ms, repeats=5):
    return [
        Timing(name, registry.kernel(name).version, time_ms, 0, 0.01, repeats, 1e-7, 0.1)
        for name, time_ms in ms.items()
    ]


def timings(count, favourite, rival, seed=0):
    ms = {FAVOURITE: favourite, RIVAL: rival}
    return Timings(HOST, {problem: raced(ms) for problem in layers(count, seed)})


UNSEEN = kp.Conv2d((1, 72, 14, 14), (88, 72, 1, 1), layout="nhwc")


@pytest.fixture
def worker(monkeypatch):
    """Stands in for the timing process. A kernel takes its estimate times `slowdown`."""

    class Clock:
        slowdown, repeats = 1.0, 5

        def __init__(self):
            self.asked = []

    def measure(self, problem, kernels, *limits):
        clock.asked.append(problem)
        ms = {k.name: clock.slowdown * k.estimate_ms(problem, HOST) for k in kernels}
        return raced(ms, clock.repeats)

    clock = Clock()
    monkeypatch.setattr(Worker, "measure", measure)
    return clock


def limit_suites(monkeypatch, count):
    endless = Curriculum.everything
    monkeypatch.setattr(Curriculum, "everything", lambda it: itertools.islice(endless(it), count))


@pytest.mark.parametrize("differences", [{}, {"threads": HOST.threads + 1}])
def test_timings_correct_a_borrowed_models_picks_and_times(store, lend, differences):
    lend(**differences)
    store.add([timings(45, favourite=4.0, rival=3.0)])
    assert Selector().select(UNSEEN).borrowed_from == "lender"
    outcome = retrain(store, HOST.name)
    verdict, choice = outcome.model.card["verdict"], Selector().select(UNSEEN)
    assert outcome.promoted
    assert (verdict["against"], verdict["problems"], verdict["after"]) == ("lender", 45, 1)
    assert verdict["before"] < 0.9 and verdict["time_after"] < 0.15 < verdict["time_before"]
    assert (choice.kernel, choice.source, choice.borrowed_from) == (RIVAL, "model", None)
    assert choice.predicted_ms == pytest.approx(3, rel=0.2)


def test_a_second_refinement_starts_from_the_lender_again_and_both_roll_back(cli, store, lend):
    lend()
    sizes = []
    for seed in (0, 1):
        store.add([timings(30, 4.0, 3.0, seed)])
        outcome = retrain(store, HOST.name)
        sizes.append(len(outcome.model.rankers["conv2d"].slowdown.splits))
    assert outcome.model.card["verdict"]["against"] == HOST.name
    assert outcome.model.card["started_from"] == ["lender"]
    assert sizes[1] < 1.5 * sizes[0]
    assert "Compared with its earlier model" in cli("models")
    assert "Version 1 is now in force" in cli("rollback")
    assert "The model of lender is now in force" in cli("rollback")
    assert Selector().select(UNSEEN).borrowed_from == "lender"
    cli("rollback", 2)
    assert Selector().select(UNSEEN).borrowed_from is None
    cli("rollback", 0)
    assert Selector().select(UNSEEN).borrowed_from == "lender"


def test_a_few_timings_put_no_model_in_force(cli, store, lend):
    lend()
    store.add([timings(8, 4.0, 3.0)])
    said = cli("train")
    assert "the old model stays" in said and "a longer tune would pay" in said
    assert "%" not in said
    assert Selector().select(UNSEEN).borrowed_from == "lender"


@pytest.mark.parametrize("differences", [{}, {"capabilities": ()}])
def test_picks_that_fail_the_gate_stay_out_while_the_times_are_corrected(
    store, lend, monkeypatch, differences
):
    lender = lend(**differences)
    store.add([timings(45, favourite=3.0, rival=3.3)])
    wrong = refinement.Correction.contrasts

    def favouring_the_rival(self, op, predictions):
        names = refinement._kernels(HOST, op, DeviceState(HOST, model=lender))
        return wrong(self, op, predictions) - 0.25 * (np.array(names) == RIVAL)

    monkeypatch.setattr(refinement.Correction, "contrasts", favouring_the_rival)
    outcome = retrain(store, HOST.name)
    assert outcome.promoted and "keeps the old picks" in outcome.reason
    assert outcome.model.rankers["conv2d"].heads == lender.rankers["conv2d"].heads
    assert "They stay" in " ".join(verdict_lines(HOST.name, outcome.model.card))
    choice = Selector().select(UNSEEN)
    assert (choice.kernel, choice.predicted_ms) == (FAVOURITE, pytest.approx(3, rel=0.25))


def test_an_uploaded_model_must_beat_the_borrowed_one(store, lend, model_scoring):
    lend()
    store.add([timings(25, favourite=3.0, rival=4.0)])
    assert not submit(store, model_scoring(HOST, {FAVOURITE: 0.5, RIVAL: 0.9})).promoted
    assert submit(store, model_scoring(HOST, {FAVOURITE: 0.9, RIVAL: 0.5})).promoted


def test_a_ranker_that_already_agrees_is_left_as_it_is():
    model = shipped.read_model(SHIPPED[0])
    ranker = model.rankers["matmul"]
    stream = tasks(registry.backend("cpu"), 3, "matmul")
    problems = [task.problem for task in itertools.islice(stream, 100)]
    table = describe(model.device, "matmul", ranker.names, problems, map(str, problems))
    rows = [feature_row(problem, model.device.threads) for problem in problems]

    def times(ranker):
        best = np.array(list(map(ranker.best_ms, problems, rows)))
        return best[:, None] / np.maximum([ranker.predict(row) for row in rows], 1e-9)

    before = times(ranker)
    amended = amending.Amendable(ranker, table).fit(np.log(2 * before), np.ones(100, bool))
    contends = table.allowed & (
        before < 1.3 * np.where(table.allowed, before, np.inf).min(1)[:, None]
    )
    assert np.quantile(np.abs(times(amended) / before - 2)[contends], 0.9) < 0.02


def test_a_new_kernel_that_wins_its_races_is_learnt(store, lend):
    lend()
    kp.register_kernel("mine", "conv2d")(lambda problem, weight: None)
    ms = {FAVOURITE: 3.0, RIVAL: 3.4, "cpu.custom.mine": 1.5}
    store.add([Timings(HOST, {problem: raced(ms) for problem in layers(30)})])
    assert retrain(store, HOST.name).promoted
    assert Selector().select(UNSEEN).kernel == "cpu.custom.mine"


def test_a_race_holds_the_favourites_and_whatever_could_prove_them_wrong(lend, layer):
    model = lend()
    kp.register_kernel("mine", "conv2d")(lambda problem, weight: None)
    kernels = [*map(registry.kernel, kp.candidates(layer))]
    racing = Shortlister(DeviceState(HOST, model=model))(layer, kernels, 3)
    allowed = [k for k in kernels if not DEFAULT.exclusion(k, layer, HOST)]
    by_estimate = min(allowed, key=lambda kernel: kernel.estimate_ms(layer, HOST)).name
    assert {FAVOURITE, RIVAL, by_estimate, "cpu.custom.mine"} < {k.name for k in racing}
    assert len(racing) <= 6 < len(kernels)


def test_a_tune_says_what_it_gained_and_notices_new_kernels(
    cli, lend, worker, monkeypatch, tmp_path
):
    lend()
    limit_suites(monkeypatch, 40)
    worker.slowdown = 30  # On any processor, the old predicted times are then worth correcting.
    said = cli("tune", "--budget", 1000, "--if-needed")
    assert "Version 1 is now in force" in said
    assert said.index("Picks: ") < said.index("Report card")
    assert "A longer tune would pay" in said and "10th percentile" not in said
    assert cli("tune", "--if-needed") == f"{HOST.name} has a model.\n"
    cli("report", "-o", tmp_path / "report.html")
    assert all(title in (tmp_path / "report.html").read_text() for title in ("Verdict", "curve"))
    monkeypatch.setattr(registry.kernel(RIVAL), "version", 99)
    kp.register_kernel("mine", "matmul")(lambda problem: np.matmul)
    limit_suites(monkeypatch, 0)
    assert "2 kernels are new to its model or have changed" in cli("tune", "--if-needed")


def test_a_busy_tune_says_so_and_changes_nothing(store, lend, worker, monkeypatch):
    lender = lend()
    limit_suites(monkeypatch, 30)
    worker.repeats = 0
    with pytest.warns(KernelpickWarning, match="busy.*30 problems were thrown"):
        assert kp.tune(budget=1000) == lender.card
    assert (store.timings(HOST.name).rows, store.models(HOST.name)) == ({}, [])


def test_disturbed_timings_of_a_workload_serve_until_the_next_run(cli, store, lend, worker, layer):
    def profiled(slowdown, repeats, *options):
        worker.slowdown, worker.repeats = slowdown, repeats
        cli("profile", json.dumps(layer.to_dict()), "--budget", 1000, *options)
        row = store.timings(HOST.name).rows[layer][0]
        ratio = row.time_ms / registry.kernel(row.kernel).estimate_ms(layer, HOST)
        return round(ratio, 3), is_disturbed([row])

    lend()
    assert profiled(2.7, 0) == (2.7, True)
    assert profiled(1.5, 5) == (1.5, False)
    assert profiled(1.0, 5) == (1.5, False)
    assert profiled(2.7, 0, "--retime") == (1.5, False)
    assert profiled(1.0, 5, "--retime") == (1.0, False)


def test_a_reset_keeps_only_the_rules(cli, store, lend, model_scoring, layer):
    lend()
    store.add([timings(3, 1.0, 2.0)])
    store.add_model(HOST, model_scoring(HOST, {RIVAL: 0.9}).to_bytes())
    kp.pin(layer, RIVAL)
    said = cli("reset", "--yes")
    assert "Removed 6 timings and 1 models" in said and "model of lender is now in force" in said
    assert [Selector().select(p).source for p in (layers(1)[0], layer)] == ["model", "pinned"]


def test_an_old_race_does_not_hide_a_new_or_changed_kernel(cli, store, worker, monkeypatch):
    problem = kp.Conv2d((1, 128, 28, 28), (128, 128, 3, 3), padding=1, layout="nhwc")
    ours = [k for k in map(registry.kernel, kp.candidates(problem)) if k.family != "vendor"]
    allowed = [k for k in ours if not DEFAULT.exclusion(k, problem, HOST)]
    best, second, *_, slow = sorted(allowed, key=lambda k: k.estimate_ms(problem, HOST))

    def source_after(rows):
        store.add([Timings(HOST, {problem: rows})], replace=True, alone=True)
        return Selector().select(problem).source

    assert source_after([Timing(slow.name, slow.version, 1.0)]) == "measured"  # A user's own.
    assert source_after(raced({slow.name: 1.0})) == "heuristic"
    assert source_after(rows := raced({best.name: 2.0, second.name: 1.0})) == "measured"
    monkeypatch.setattr(second, "version", 99)
    assert source_after(rows) == "heuristic"
    cli("profile", json.dumps(problem.to_dict()), "--budget", 1000)
    assert Selector().select(problem).source == "measured"
    assert (second.name, 99) in [row[:2] for row in store.timings(HOST.name).rows[problem]]


def test_races_shorten_as_time_does_and_what_cannot_end_is_passed_over():
    problem = kp.Matmul(512, 512, 512)

    def effort(seconds):
        return pacing.WorkloadPace(lambda p: 1e3, time.monotonic() + seconds).effort([problem] * 2)

    efforts = [effort(seconds) for seconds in (math.inf, 200, 30, 1)]
    assert efforts == [pacing.THOROUGH, pacing.BRISK, pacing.SPARING, None]


def test_a_tune_that_falls_behind_takes_smaller_problems(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pacing.time, "monotonic", lambda: now[0])
    pace = pacing.SamplePace(50)
    usual, now[0] = pace.size(), 10
    behind, pace.done = pace.size(), 200
    assert behind < usual < pace.size()

    def median_flops(size):
        stream = tasks(registry.backend("cpu"), size=lambda: size)
        return np.median([task.problem.flops for task in itertools.islice(stream, 100)])

    assert 3 * median_flops(behind) < median_flops(pace.size())


@pytest.mark.parametrize(
    ("after", "words"), [(0.97, "(better"), (0.953, "too close to tell"), (0.93, "(worse")]
)
def test_a_verdict_claims_only_what_its_interval_supports(after, words):
    verdict = {"against": "x", "problems": 200, "before": 0.95, "after": after, "margin": 0.005}
    assert words in " ".join(verdict_lines("here", {"verdict": verdict}))


def test_a_figure_needs_enough_problems():
    figures = {"mean": 0.9, "p10": 0.8, "worst": 0.1}
    rows = [[shown(figures | {"tested": n}, name) for name in figures] for n in (19, 20, 100)]
    assert rows == [["", "", ""], ["90.0%", "", ""], ["90.0%", "80.0%", "10.0%"]]


@pytest.mark.parametrize("verdict", [3, {"against": "x"}, {"against": "x", "problems": "many"}])
def test_a_damaged_verdict_is_refused(model_scoring, verdict):
    document = json.loads(gzip.decompress(model_scoring(HOST, {RIVAL: 0.5}).to_bytes()))
    document["card"]["verdict"] = verdict
    with pytest.raises(kp.DataError, match="cannot read a model"):
        Model.from_bytes(gzip.compress(json.dumps(document).encode(), 1))
