"""Profiling, training and selecting when 16-bit kernels answer a wider error budget."""

import dataclasses
import gzip
import itertools
import json
import random

import numpy as np
import pytest

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR, DEFAULT
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.models import shipped
from kernelpick.selector.models.model import Model
from kernelpick.selector.profiling.budgets import WIDE
from kernelpick.selector.profiling.measure import measure
from kernelpick.selector.profiling.profiler import profile
from kernelpick.selector.report.page import render
from kernelpick.selector.store.records import Timing, Timings, times_of
from kernelpick.selector.training import curriculum, trainer
from kernelpick.selector.training.curriculum import Curriculum
from kernelpick.selector.training.dataset import datasets
from kernelpick.selector.training.promotion import submit
from kernelpick.selector.training.scoring import picks_of
from kernelpick.selector.training.versions import kernel_versions
from kernelpick.selector.workloads.sampler import ProfilingTask

HOST = registry.backend("cpu").device()
VNNI = dataclasses.replace(HOST, name="vnni", isa="avx512", capabilities=("avx512_vnni",))
PLAIN = dataclasses.replace(VNNI, name="plain", capabilities=())
LAYER = kp.Conv2d((1, 256, 28, 28), (256, 256, 3, 3), padding=1, layout="nhwc")
POINTWISE = kp.Conv2d((1, 256, 28, 28), (256, 256, 1, 1), layout="nhwc")
SHIPPED = shipped.model_files()
PRODUCT = kp.Matmul(24, 40, 16)
FULL, NARROW = "cpu.gemm.packed", "cpu.gemm.packed.int16"


def usable(problem, device=VNNI):
    """Our kernels for it, the best estimate first."""
    kernels = registry.kernels("cpu", problem.op).values()
    ours = [
        k for k in kernels if k.family != "vendor" and not ANY_ERROR.exclusion(k, problem, device)
    ]
    return sorted(ours, key=lambda kernel: kernel.estimate_ms(problem, device))


def float32(problem, device=VNNI):
    return [k for k in usable(problem, device) if not DEFAULT.exclusion(k, problem, device)]


def timing(name, ms):
    return Timing(name, registry.kernel(name).version, ms, 0, 0.01, 5)


def arithmetics(selector, problem, device):
    """Of the picks under the default budget, and under the wide one."""
    picks = (selector.select(problem, device, limits).kernel for limits in (DEFAULT, WIDE))
    return [registry.kernel(name).arithmetic(problem) for name in picks]


@pytest.fixture
def race(monkeypatch):
    """Races kernels on PRODUCT, with the times that it is given in place of a clock's."""

    def run(times, **options):
        def stopwatch(self, plan, operands):
            return lambda calls: times[plan.kernel]

        monkeypatch.setattr(type(registry.backend("cpu")), "stopwatch", stopwatch)
        rows = measure(PRODUCT, HOST, list(map(registry.kernel, times)), **options)
        return {row.kernel: row for row in rows}

    return run


def custom(name, run=np.matmul, **options):
    kp.register_kernel(name, "matmul", **options)(lambda problem: run)
    return f"cpu.custom.{name}"


def coarse(name, run=np.matmul):
    return custom(name, run, error=lambda problem: 1.5e-3)


class Clock:
    """Stands in for the worker. A kernel takes its estimate times `slowdown`."""

    def __init__(self, slowdown=1.0):
        self.slowdown, self.asked = slowdown, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def measure(self, problem, kernels, *limits):
        self.asked.append(kernels)
        return [timing(k.name, self.slowdown * k.estimate_ms(problem, VNNI)) for k in kernels]


def test_the_finalists_of_each_budget_race_to_the_end(race):
    times = {NARROW: 10.0, coarse("close"): 10.2, FULL: 50.0, custom("next"): 51.0}
    rows = race(times | {coarse("loser"): 30.0})
    assert {name: rows[name].time_ms for name in times} == pytest.approx(times)
    assert min(rows[name].repeats for name in times) >= 8
    assert rows["cpu.custom.loser"].repeats < 8


def test_each_kernel_is_held_to_its_own_bound(race):
    def in_float16(a, b):
        return a.astype("float16").astype("float32") @ b

    honest, boastful = coarse("honest", in_float16), custom("boastful", in_float16)
    rows = race({NARROW: 1.0, honest: 1.0, boastful: 1.0})
    assert rows[boastful].failure.startswith("wrong result: error")
    for name in (NARROW, honest):
        assert rows[name].failure is None
        assert rows[name].error > DEFAULT.error_budget(PRODUCT)


@pytest.mark.parametrize(("counterpart_ms", "timed"), [(1.1, True), (1.5, False)])
def test_a_narrow_kernel_is_skipped_only_if_its_counterpart_lost_badly(race, counterpart_ms, timed):
    full, rival, narrow = custom("full"), custom("rival"), coarse("narrow")
    registry.kernel(narrow).counterpart = full
    times = {rival: 1.0, full: counterpart_ms, narrow: 0.5}
    assert (narrow in race(times, skip_outrun=True)) == timed
    assert narrow in race(times)


def test_a_slower_day_lets_no_old_time_win_and_stores_only_what_it_measured(store):
    tasks, old = [ProfilingTask(LAYER)], [k for k in usable(LAYER) if not k.counterpart]
    profile(store, VNNI, tasks, 600, kernels=old, worker=Clock())
    slow_day = Clock(slowdown=1.5)
    for _ in range(2):
        profile(store, VNNI, tasks, 600, kernels=usable(LAYER), worker=slow_day)
    first, second = map(set, slow_day.asked)
    assert {usable(LAYER)[0], float32(LAYER)[0]} < first < second
    assert float32(LAYER)[-1] not in second
    after = times_of(store.timings(VNNI.name).rows[LAYER])
    measured = {
        k.name: k.estimate_ms(LAYER, VNNI) * (1.5 if k in second else 1)
        for k in usable(LAYER)
        if k.name in after
    }
    assert after == pytest.approx(measured, 1e-4)
    assert Selector().select(LAYER, VNNI).kernel == float32(LAYER)[0].name
    assert Selector().select(LAYER, VNNI, WIDE).source == "measured"


def test_a_tune_first_catches_up_on_stored_problems_and_new_operations(store, monkeypatch):
    monkeypatch.setattr(curriculum, "_FIRST_ROUND", 4)
    monkeypatch.setattr(curriculum, "_CHOOSE_UNTIL", 10)
    monkeypatch.setattr(
        curriculum, "OPERATIONS", {op: curriculum.OPERATIONS[op] for op in ("conv2d", "matmul")}
    )
    rows = {kp.Matmul(m, 8, 8): [timing(FULL, 1.0)] for m in range(1, 11)}
    store.add([Timings(HOST, rows)])
    first = itertools.islice(Curriculum(Selector(), HOST, {}).everything(), 14)
    problems = {task.problem for task in first}
    assert [problem.op for problem in problems - set(rows)] == ["conv2d"] * 4
    assert problems > set(rows)


def test_a_fast_int16_kernel_keeps_no_float32_one_off_the_shortlist(model_scoring):
    kernels = usable(LAYER)
    scores = {k.name: 0.95 if k.counterpart else 0.2 for k in kernels}
    model = scaled(model_scoring(VNNI, scores), 4)
    assert Curriculum(Selector.from_model(model), VNNI, {}).shortlist(LAYER, kernels) == kernels


def scaled(model, ceiling):
    """With every score multiplied by `ceiling`."""
    ranker = model.rankers["conv2d"]
    heads = [dataclasses.replace(head, ceiling=ceiling) for head in ranker.heads]
    return dataclasses.replace(model, rankers={"conv2d": dataclasses.replace(ranker, heads=heads)})


@pytest.fixture
def estimating(model_scoring):
    """A model that has learnt the estimates of some kernels for one problem."""

    def model(device, problem, kernels):
        best = float32(problem, device)[0].estimate_ms(problem, device)
        scores = {k.name: best / k.estimate_ms(problem, device) / 8 for k in kernels}
        return scaled(model_scoring(device, scores), 8)

    return model


def test_estimates_alone_find_the_narrow_kernels():
    assert Selector().select(LAYER, VNNI, WIDE).source == "heuristic"
    assert arithmetics(Selector(), LAYER, VNNI) == ["float32", "int16"]


@pytest.mark.parametrize("lender", [VNNI, PLAIN, dataclasses.replace(PLAIN, threads=64)])
def test_an_older_model_does_not_hide_them_whether_own_or_borrowed(store, estimating, lender):
    store.add_model(lender, estimating(lender, LAYER, float32(LAYER, lender)).to_bytes())
    assert arithmetics(Selector(), LAYER, VNNI) == ["float32", "int16"]
    choice = Selector().select(LAYER, VNNI, WIDE)
    assert (choice.source, choice.out_of_distribution) == ("model", True)
    assert choice.borrowed_from == (None if lender is VNNI else lender.name)


@pytest.mark.parametrize(
    ("lender", "device", "arithmetic"), [(PLAIN, VNNI, "int16"), (VNNI, PLAIN, "float32")]
)
def test_a_lenders_instructions_do_not_decide(store, model_scoring, lender, device, arithmetic):
    """The lender has five or more favourites, all of the arithmetic that suits it."""
    suits_lender = {k.name: bool(k.counterpart) == (lender is VNNI) for k in usable(LAYER, lender)}
    scores = {name: 0.8 if suits else 0.7 for name, suits in suits_lender.items()}
    store.add_model(lender, model_scoring(lender, scores).to_bytes())
    assert arithmetics(Selector(), LAYER, device) == ["float32", arithmetic]


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("with_counterparts", [False, True])
def test_older_measurements_do_not_hide_them(store, estimating, with_model, with_counterparts):
    counterparts = {k.counterpart for k in usable(LAYER)}
    timed = [k for k in float32(LAYER) if with_counterparts or k.name not in counterparts]
    rows = [timing(k.name, 7 * k.estimate_ms(LAYER, VNNI)) for k in timed]
    store.add([Timings(VNNI, {LAYER: rows})])
    if with_model:
        store.add_model(VNNI, estimating(VNNI, LAYER, float32(LAYER)).to_bytes())
    assert arithmetics(Selector(), LAYER, VNNI) == ["float32", "int16"]
    default, wide = (Selector().select(LAYER, VNNI, limits) for limits in (DEFAULT, WIDE))
    assert (default.source, wide.source) == ("measured", "heuristic")
    assert 0.3 < wide.predicted_ms / default.predicted_ms < 1


def test_a_narrow_kernel_that_lost_its_race_stays_behind(store):
    best, other = usable(POINTWISE)[0], float32(POINTWISE)[-1]
    assert best.counterpart
    store.add([Timings(VNNI, {POINTWISE: [timing(best.name, 2.0), timing(other.name, 1.0)]})])
    assert Selector().select(POINTWISE, VNNI, WIDE).kernel == other.name


def test_narrow_kernels_leave_the_default_budgets_answer_as_it_was(estimating):
    answers = []
    for known in (float32(LAYER), usable(LAYER)):
        model = estimating(VNNI, LAYER, known)
        answers.append(Selector.from_model(scaled(model, 7)).select(LAYER, VNNI))
    assert answers[0] == answers[1]


def test_the_shipped_model_answers_under_each_budget_and_for_a_new_operation(monkeypatch, toy):
    monkeypatch.setattr(shipped, "model_files", lambda: SHIPPED)
    assert arithmetics(Selector(), LAYER, VNNI) == ["float32", "int16"]
    assert Selector().select(LAYER, VNNI, WIDE).source == "model"
    assert Selector().select(toy.Gated(24, 40)).source == "heuristic"


def made_up_layers(count, seed, narrow=True):
    """Against the estimates, one float32 kernel wins on small images and another on large ones.
    Their int16 forms are two or three times as fast, and it is the other way around with them."""
    first, second = (f"cpu.implicit_gemm.{tile}.pixels" for tile in ("b24", "b96"))
    rng, rows = random.Random(seed), {}
    while len(rows) < count:
        c, k, side = 32 * rng.randint(2, 8), 32 * rng.randint(2, 8), rng.choice((7, 14, 56, 112))
        problem = kp.Conv2d((1, c, side, side), (k, c, 1, 1), layout="nhwc")
        winner, loser = (first, second) if side < 28 else (second, first)
        ms = {k.name: 4 for k in usable(problem) if narrow or not k.counterpart}
        ms |= {winner: 1, loser: 1.5}
        if narrow:
            ms |= {f"{loser}.int16": 1 / 3, f"{winner}.int16": 1 / 2}
        rows[problem] = [timing(name, t * problem.flops / 1e8) for name, t in ms.items()]
    return Timings(VNNI, rows)


@pytest.fixture(scope="module")
def trained():
    """On timings without the int16 kernels, and on timings with them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "_POOL_SIZES", (100, 100))
        timings = (made_up_layers(60, 0, narrow) for narrow in (False, True))
        return [trainer.train(trainer.training_sets(each)) for each in timings]


def test_one_model_learns_the_winners_of_both_budgets(trained):
    (older, model), unseen = trained, made_up_layers(30, 1)
    selector = Selector.from_model(Model.from_bytes(model.to_bytes()))
    for limits, best in ((DEFAULT, 1), (WIDE, 1 / 3)):
        picked = [
            times_of(rows)[selector.select(p, VNNI, limits).kernel] * 1e8 / p.flops
            for p, rows in unseen.rows.items()
        ]
        assert np.mean(best / np.array(picked)) > 0.97
    assert model.card["mean"] >= older.card["mean"] - 0.01
    assert model.card["wide"]["mean"] > 0.97
    assert model.card["wide"]["budget_speedup"] == pytest.approx(3, rel=0.05)
    assert "wide" not in older.card
    assert not any(name.endswith("int16") for name in older.rankers["conv2d"].names)


def test_timings_from_before_the_narrow_kernels_are_no_test_of_the_wide_budget():
    timings = made_up_layers(10, 0, narrow=False)
    timings.rows |= (recent := made_up_layers(5, 1).rows)
    assert set(datasets(timings)["conv2d"].wide().problems) == set(recent)


def test_the_gate_weighs_each_budget(store, trained):
    older, model = trained
    store.add([unseen := made_up_layers(40, 2)])
    data = datasets(unseen)["conv2d"]
    assert picks_of(older, data).scores.mean() > 0.97
    submit(store, older)
    assert submit(store, model).promoted
    outcome = submit(store, older)
    assert not outcome.promoted
    assert "; with max_error=0.002, on " in outcome.reason


def test_no_gain_under_the_wide_budget_buys_a_loss_under_the_default(store, trained):
    """With no timings to test them on, their cards speak for them."""

    def claiming(default, wide):
        card = trained[1].card
        card = card | {"mean": default, "wide": card["wide"] | {"mean": wide}}
        return dataclasses.replace(trained[1], card=card)

    submit(store, claiming(0.97, 0.7))
    assert not submit(store, claiming(0.96, 0.99)).promoted
    assert submit(store, claiming(0.969, 0.99)).promoted


def test_the_card_shows_each_budget(cli, store, trained):
    older, model = trained
    store.add([timings := made_up_layers(20, 0)])
    for shown, each in ((False, older), (True, model)):
        store.add_model(VNNI, each.to_bytes())
        page = render(each, list(datasets(timings).values()), [], VNNI)
        for text in (cli("models", "--device", VNNI.name), page):
            assert ("max_error=0.002" in text) == shown
            assert ("speed-up over the default budget" in text) == shown


@pytest.mark.parametrize("wide", [{"tested": 0, "problems": 1}, {"max_error": "x"}, 3])
def test_a_damaged_wide_card_is_refused(trained, wide):
    document = json.loads(gzip.decompress(trained[1].to_bytes()))
    document["card"]["wide"] = wide
    with pytest.raises(kp.DataError, match="cannot read a model"):
        Model.from_bytes(gzip.compress(json.dumps(document).encode(), 1))


def test_a_profile_reports_what_its_error_budget_gains(cli):
    problem = json.dumps(kp.Matmul(32, 64, 64).to_dict())
    said = cli("profile", problem, "--budget", 600, "--max-error", 2e-3)
    assert "max_error=0.002" in said
    with pytest.raises(SystemExit, match="max_error must be a number"):
        cli("profile", problem, "--max-error", -1)


def test_a_model_of_this_device_is_its_own_whatever_capabilities_it_lists(
    cli, store, model_scoring
):
    described_then = dataclasses.replace(HOST, capabilities=() if HOST.capabilities else ("x",))
    model = model_scoring(described_then, {FULL: 0.5})
    model.card["kernels"] = kernel_versions(HOST)
    store.add_model(HOST, model.to_bytes())
    assert cli("tune", "--if-needed", "--budget", 0.01) == f"{HOST.name} has a model.\n"
