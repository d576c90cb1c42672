import dataclasses
import json

import numpy as np
import pytest

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.devices import Device
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.models.model import Model
from kernelpick.selector.store.records import Timing, Timings
from kernelpick.selector.training import card, student, trainer
from kernelpick.selector.training.active_learning import most_informative
from kernelpick.selector.training.dataset import datasets, describe, layer_of
from kernelpick.selector.training.gaussian import GaussianProcess
from kernelpick.selector.training.promotion import retrain, submit
from kernelpick.selector.training.replay import replay
from kernelpick.selector.training.scoring import Picks, picks_of, splits
from kernelpick.selector.training.teacher import teacher_for
from kernelpick.selector.training.transfer import OtherDeviceModel
from kernelpick.selector.training.versions import roll_back


@pytest.fixture
def untaught(monkeypatch):
    """Trains as on a large file, which is quicker."""
    monkeypatch.setattr(student, "TAUGHT_BELOW", 0)


@pytest.fixture(scope="module")
def learnt(made_up):
    return trainer.train(trainer.training_sets(made_up("far", 150)))


def conv(timings):
    return datasets(timings)["conv2d"]


def test_a_model_learns_the_winners_times_and_its_own_reliability(learnt, made_up):
    assert learnt.card["mean"] > 0.98 > 0.85 > learnt.card["best_single_score"]
    selector, hits, confidence, ratios = Selector.from_model(learnt), [], [], []
    for problem, rows in made_up("far", 300, seed=1).rows.items():
        choice, times = selector.select(problem, "far"), {row.kernel: row.time_ms for row in rows}
        hits.append(times[choice.kernel] <= 1.05 * min(times.values()))
        confidence.append(choice.confidence)
        ratios.append(choice.predicted_ms / times[choice.kernel])
    assert np.mean(hits) > 0.95
    assert np.mean(confidence) == pytest.approx(np.mean(hits), abs=0.05)
    assert np.median(np.abs(np.log(ratios))) < 0.1


def test_a_model_knows_its_limits(learnt):
    selector = Selector.from_model(learnt)
    usual = kp.Conv2d((32, 256, 32, 32), (64, 256, 1, 1))
    assert not selector.select(usual, "far").out_of_distribution
    for change in ({"dtype": "float16"}, {"stride": 2}, {"input": (4096, 256, 32, 32)}):
        assert selector.select(dataclasses.replace(usual, **change), "far").out_of_distribution


def test_a_mistake_weighs_what_it_loses(untaught):
    """`lucky` wins by a hair three times in four, and loses badly the fourth."""
    rng, rows = np.random.default_rng(0), {}
    for m in range(1, 401):
        lucky = 0.99 if rng.random() < 0.75 else 5.0
        rows[kp.Matmul(m, 8, 8)] = [Timing("lucky", 1, lucky), Timing("steady", 1, 1.0)]
    model = trainer.train(trainer.training_sets(Timings(Device("far"), rows)))
    assert model.card["top1_accuracy"] < 0.5
    assert model.card["mean"] > 0.92  # Always to pick the likely winner scores 0.8.


def test_splits_hold_out_whole_networks_or_else_layers(made_up):
    timings = made_up("far", 200)
    for key in (layer_of, lambda problem: f"network {problem.input[1]}"):
        data = conv(timings)
        folds = splits(data)
        assert sorted(np.concatenate([test for _, test in folds])) == list(range(200))
        for train, test in folds:
            assert not set(map(key, data.problems[train])) & set(map(key, data.problems[test]))
        timings.networks = {problem: f"network {problem.input[1]}" for problem in timings.rows}


def test_held_out_layers_are_kept_from_other_devices_too(made_up, monkeypatch):
    data, seen = conv(made_up("far", 60)), []
    monkeypatch.setattr(OtherDeviceModel, "from_timings", seen.append)
    held_out = data[splits(data)[0][1]]
    trainer.TrainingSet(data, [conv(made_up("other", 60))]).sources(held_out)
    assert len(seen[0]) == 60 - len(held_out)
    assert not set(seen[0].groups) & set(held_out.groups)


def test_the_figures_of_a_card():
    times = [(1.0, 2.0), (4.0, 1.0), (1.0, None), (1.0, 1.25)]
    rows = {
        kp.Matmul(m, 1, 1): [Timing(name, 1, ms) for name, ms in zip("ab", pair, strict=True) if ms]
        for m, pair in enumerate(times, 1)
    }
    data = datasets(Timings(Device("far"), rows))["matmul"]
    figures = card.figures([Picks.of(data, np.array([[1, 0], [0, 1], [0, 1], [0, 1]]))])
    assert figures == {
        "tested": 4,
        "mean": 0.7,
        "p10": 0.24,
        "worst": 0,
        "top1_accuracy": 0.5,
        "top2_timed": 1,
        "best_single_kernel": "a",
        "best_single_score": 0.8125,
        "vendor_speedup": None,
        "noise_ceiling": None,
    }


def test_of_our_kernels_an_untimed_one_is_unknown_and_a_failed_one_useless(here, layer):
    ranked = sorted(
        map(registry.kernel, kp.candidates(layer)), key=lambda k: k.estimate_ms(layer, here)
    )
    timed, failed, untimed = ranked[:3]
    rows = [
        Timing(timed.name, timed.version, 2.0),
        Timing(failed.name, failed.version, failure="no"),
    ]
    data = conv(Timings(here, {layer: rows}))
    scores = dict(zip(data.kernels, data.scores[0], strict=True))
    assert (scores[timed.name], scores[failed.name]) == (1, 0)
    assert np.isnan(scores[untimed.name])


def test_beyond_the_timed_sizes_the_estimates_decide(here):
    """The timings contradict the estimates, but only small products have any."""
    rows = {}
    for problem in (kp.Matmul(size, size, size) for size in range(256, 1025, 32)):
        kernels = map(registry.kernel, kp.candidates(problem))
        rows[problem] = [
            Timing(k.name, k.version, 1 / k.estimate_ms(problem, here)) for k in kernels
        ]
    data = datasets(Timings(here, rows))["matmul"]
    asked = describe(here, "matmul", data.kernels, [kp.Matmul(n, n, n) for n in (1000, 8192)], "ab")
    taught = teacher_for(data, []).scores(asked).argmax(1)
    estimated = np.nanargmax(asked.estimated_scores(), axis=1)
    assert (taught == estimated).tolist() == [False, True]


def test_other_processors_speak_where_a_devices_own_timings_do_not(here, monkeypatch):
    monkeypatch.setattr(trainer, "_POOL_SIZES", (300, 300))
    usual, odd = "cpu.batched.packed", "cpu.gemm.packed"

    def timed(device, winners):
        def rows(problem):
            kernels = map(registry.kernel, kp.candidates(problem))
            return [
                Timing(k.name, k.version, 1 if k.name == winners[problem] else 4) for k in kernels
            ]

        return Timings(device, {p: rows(p) for p in winners}, dict.fromkeys(winners, device.name))

    squares = [kp.Matmul(n, n, n) for n in range(200, 260, 2)]
    flat = [kp.Matmul(n, 2 * n, 8) for n in range(200, 260, 2)]
    own = timed(here, dict.fromkeys(squares, usual))
    winners = dict.fromkeys(squares, usual) | dict.fromkeys(flat, odd)
    peer = timed(dataclasses.replace(here, name="peer"), winners)

    def picks(peers):
        (training_set,) = trainer.training_sets(own, peers=peers)
        selector = Selector.from_model(Model(here, {"matmul": training_set.fit()}, {}))
        asked = kp.Matmul(231, 231, 231), kp.Matmul(231, 462, 8)
        return training_set.peers, [selector.select(problem).kernel for problem in asked]

    assert picks([own]) == ([], [usual, usual])
    assert picks([own, peer]) == (["peer"], [usual, odd])


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_handful_of_timings_still_trains(made_up, count):
    timings = made_up("far", count)
    timings.rows = {problem: rows[:count] for problem, rows in timings.rows.items()}
    model = trainer.train(trainer.training_sets(timings))
    assert model.card["tested"] == (count if count > 1 else 0)
    assert (
        Selector.from_model(model).select(kp.Conv2d((3, 3, 9, 9), (3, 3, 3, 3)), "far").source
        == "model"
    )


def test_a_gaussian_process_finds_the_feature_that_matters():
    points = np.random.default_rng(0).normal(size=(260, 20))
    values = np.sin(2 * points[:, :1])
    errors = [
        np.abs(
            GaussianProcess(points[:60], values[:60], steps).predict(points[60:]) - values[60:]
        ).mean()
        for steps in (0, 25)
    ]
    assert errors[1] < 0.3 * errors[0]


def test_another_devices_timings_help_a_new_one(made_up):
    source = OtherDeviceModel.from_timings(conv(made_up("known", 1500, seed=2)))
    test = conv(made_up("new", 400, seed=9))
    scores = np.zeros(2)
    for seed in range(4):
        few = conv(made_up("new", 10, seed))
        scores += [
            Picks.of(test, teacher_for(few, s).scores(test)).scores.mean() for s in ([], [source])
        ]
    assert scores[1] > scores[0]


def test_the_learner_asks_where_the_choice_is_close_and_follows_the_workload(made_up):
    known, pool = conv(made_up("far", 80)), conv(made_up("far", 600, seed=1))
    asked = most_informative(known, pool.untimed(), 30)
    pointwise = np.array([problem.weight[2] == 1 for problem in pool.problems])
    assert len(set(asked)) == 30
    assert pointwise[asked].mean() > 0.8  # On 3x3 filters one kernel always wins.
    single = np.array([problem.input[0] == 1 for problem in pool.problems])
    weighted = most_informative(known, pool.untimed(), 10, weights=np.where(single, 1000, 1))
    assert single[weighted].mean() > 0.8


def test_suggestions_start_from_nothing_and_then_go_where_the_choice_is_close(
    cli, store, made_up, tmp_path
):
    recorded, workload = made_up("new", 400), kp.Workload()
    workload.counts.update([*recorded.rows, *(kp.Matmul(m, 8, 8) for m in range(1, 21))])
    workload.save(path := tmp_path / "all.csv")

    def suggested(count):
        cli("suggest", path, "--device", "new", "--count", count, "-o", tmp_path / "next.csv")
        return list(kp.read_workload(tmp_path / "next.csv").counts)

    first = suggested(63)
    assert [problem.op for problem in first] == ["conv2d"] * 60 + ["matmul"] * 3
    store.add([Timings(recorded.device, {p: recorded.rows[p] for p in first[:60]})])
    second = [problem for problem in suggested(20) if problem.op == "conv2d"]
    assert len(set(second) - set(first)) == 19
    assert np.mean([problem.weight[2] == 1 for problem in second]) > 0.8
    assert len(suggested(1000)) == 360


def test_a_replay_keeps_to_its_budget(made_up):
    *_, timed = replay(conv(made_up("far", 200)), 30)
    assert len(set(timed)) == len(timed) == 30


def test_a_worse_model_is_stored_but_not_used_and_versions_roll_back(store, made_up, untaught):
    store.add([made_up("far", 300)])
    first = retrain(store, "far")
    assert (first.promoted, first.version) == (True, 1)
    assert retrain(store, "far").promoted  # The same timings give the same model.
    wrong = trainer.train(trainer.training_sets(made_up("far", 300, seed=3, turned=True)))
    outcome = submit(store, dataclasses.replace(wrong, card=dict(wrong.card) | {"mean": 1.0}))
    assert (outcome.promoted, outcome.version) == (False, 3)
    assert Selector().model("far") == first.model
    assert roll_back(store, "far", 3) == 3
    assert Selector().model("far").rankers == wrong.rankers
    assert roll_back(store, "far") == 2
    assert roll_back(store, "far") == 1
    with pytest.raises(kp.DataError, match="no earlier model"):
        roll_back(store, "far")


def test_timings_that_poison_a_model_do_not_replace_it(store, made_up, untaught):
    store.add([clean := made_up("far", 300)])
    first = retrain(store, "far").model
    rng, noise = np.random.default_rng(0), made_up("far", 900, seed=5)
    for rows in noise.rows.values():
        rows[:] = [row._replace(time_ms=rng.lognormal()) for row in rows]
    noise.rows = {
        problem: rows for problem, rows in noise.rows.items() if problem not in clean.rows
    }
    store.add([noise])
    assert not retrain(store, "far").promoted
    assert Selector().model("far") == first


def test_a_device_that_has_changed_gets_its_new_model(store, made_up, untaught):
    store.add([made_up("far", 300)])
    retrain(store, "far")
    store.add([changed := made_up("far", 300, turned=True)], replace=True)
    assert retrain(store, "far").promoted
    assert picks_of(Selector().model("far"), conv(changed)).scores.mean() > 0.98


def test_the_commands_on_an_imported_device(cli, store, made_up, untaught, tmp_path):
    with pytest.raises(SystemExit, match="it has no timings"):
        cli("train")
    store.add([made_up("<far>", 200)])
    assert "percent of the oracle, 10th percentile" in cli("train")
    assert json.loads(cli("train", "--json"))["version"] == 2
    assert "Version 1 is now in force" in cli("rollback", "--device", "<far>")
    assert [m["status"] for m in json.loads(cli("models", "--json"))] == ["set aside", "in force"]
    results = json.loads(cli("evaluate", "--json"))
    assert results.pop("analytic estimate") == {"tested": 0}
    single = results.pop("best single kernel")["mean"]
    assert list(results) == ["k-NN", "CART", "neural network", "XGBoost"]
    assert all(
        figures["tested"] == 200 and figures["mean"] > single for figures in results.values()
    )
    cli("report", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for title in (
        "Report card",
        "Distribution of loss",
        "Learning curve",
        "Winners",
        "Worst",
        "noise",
    ):
        assert title in page
    assert "&lt;far&gt;" in page
    assert not any(text in page for text in ("<far>", "<script", "src=", "href=", "nan"))
    with pytest.raises(SystemExit, match="only this machine's devices"):
        cli("tune", "--device", "<far>")
    store.add([made_up("second", 1)])
    with pytest.raises(SystemExit, match="choose --device from <far>, second"):
        cli("train")
