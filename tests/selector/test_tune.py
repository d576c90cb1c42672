import itertools
import json

import pytest

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.choosing.state import DeviceState
from kernelpick.selector.models import shipped
from kernelpick.selector.store.records import Timing, Timings
from kernelpick.selector.training import curriculum, trainer
from kernelpick.selector.training.curriculum import Curriculum
from kernelpick.selector.training.gain import gain_over_vendor


def test_from_a_workload_to_a_shipped_model(cli, here, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_POOL_SIZES", (500, 500))
    workload = tmp_path / "layers.csv"
    rows = "".join(f"conv2d,1,{c},12,12,16,3,3,{c}\n" for c in (4, 8, 16, 24))
    workload.write_text("op,n,c,h,w,k,r,s,count\n" + rows)
    assert "Measured on 4 of 4 problems" in cli("profile", workload, "--budget", 600)
    said = cli("tune", workload, "--budget", 0.01, "--if-needed")
    assert "too few for any figure" in said and "%" not in said
    assert "Version 1 is now in force" in said
    assert cli("tune", "--if-needed") == f"{here.name} has a model.\n"
    answers = json.loads(cli("select", workload, "--json"))
    assert [(a["count"], a["source"]) for a in answers] == [(c, "measured") for c in (4, 8, 16, 24)]
    unseen = kp.Conv2d((2, 32, 20, 20), (32, 32, 5, 5))
    assert kp.select(unseen).source == "model"
    assert "ruled out because" in cli("select", json.dumps(unseen.to_dict()), "--explain")

    for folder in ("models", "training_data"):
        (tmp_path / folder).mkdir()
    cli("ship", tmp_path)
    monkeypatch.setattr(shipped, "model_files", lambda: list(tmp_path.glob("models/*.gz")))
    assert Selector(tmp_path / "none.db").select(unseen) == kp.select(unseen)
    assert "Imported 0 new" in cli("import", *tmp_path.glob("training_data/*"))


@pytest.mark.parametrize("budget", ["0", "-1", "nan", "inf"])
def test_a_budget_must_be_a_time(cli, budget):
    with pytest.raises(SystemExit, match="budget must be a number of seconds"):
        cli("tune", "--budget", budget)


def test_a_workload_is_taken_by_the_time_at_stake(here):
    small, large, frequent = kp.Matmul(8, 8, 8), kp.Matmul(512, 512, 512), kp.Matmul(9, 9, 9)
    order = Curriculum(Selector(), here, {small: 1, large: 1, frequent: 10**7}).workload()
    assert [task.problem for task in order] == [frequent, large, small]


def test_later_rounds_are_chosen_from_what_was_stored(store, here, monkeypatch):
    monkeypatch.setattr(curriculum, "_FIRST_ROUND", 12)
    stream = Curriculum(Selector(), here, {}).everything()
    first = [task.problem for task in itertools.islice(stream, 12)]
    kernels = {p: map(registry.kernel, kp.candidates(p)) for p in first}
    store.add(
        [
            Timings(
                here,
                {
                    p: [Timing(k.name, k.version, 1.0 + i) for i, k in enumerate(kernels[p])]
                    for p in first
                },
            )
        ]
    )
    chosen = [task.problem for task in itertools.islice(stream, 8)]
    fair = [
        task.problem for task in itertools.islice(curriculum.tasks(registry.backend("cpu")), 60)
    ]
    assert fair[:12] == first
    assert set(chosen) < set(fair[12:])
    assert chosen != fair[12:20]


def test_kernels_without_a_chance_do_not_race(here, layer, model_scoring):
    kernels = [*map(registry.kernel, kp.candidates(layer))]
    *_, likely, new = inexact = [k for k in kernels if not k.exact]
    scores = {k.name: 0.9 if k is likely else 0.1 for k in kernels if k is not new}
    racing = Curriculum(Selector.from_model(model_scoring(here, scores)), here, {}).shortlist(
        layer, kernels
    )
    assert {likely, new, *(k for k in kernels if k.family == "vendor")} < set(racing)
    assert inexact[-3] not in racing


def test_the_gain_is_weighted_by_calls_and_counts_only_measurements(here):
    problems = [kp.Matmul(m, 8, 8) for m in (8, 9, 10)]
    choices = {p: Selector().select(p, vendor=False) for p in problems}
    vendor = next(n for n in kp.candidates(problems[0]) if registry.kernel(n).family == "vendor")
    rows = {
        p: [Timing(choices[p].kernel, 1, ours), Timing(vendor, 1, theirs)]
        for p, ours, theirs in zip(problems, (1.0, 4.0), (3.0, 2.0), strict=False)
    }
    gain = gain_over_vendor(
        DeviceState(here, rows), choices, dict(zip(problems, (10, 1, 5), strict=True))
    )
    assert gain == (14, 32, 2, 3)
    assert "a speed-up of 2.29x" in str(gain)
