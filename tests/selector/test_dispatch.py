import dataclasses
import json
import pickle
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import Constraints
from kernelpick.selector.choosing import dispatch
from kernelpick.selector.choosing.choice import doubt
from kernelpick.selector.choosing.dispatch import Selector, default_selector
from kernelpick.selector.choosing.frozen import Frozen, write_frozen
from kernelpick.selector.models import shipped
from kernelpick.selector.store.records import Rule, Timing, Timings


@pytest.fixture
def names(layer):
    """Three of our kernels that can run the layer. Only the last is exact."""
    ours = [k for k in map(registry.kernel, kp.candidates(layer)) if k.family != "vendor"]
    return [k.name for k in ours if not k.exact][:2] + [k.name for k in ours if k.exact][:1]


@pytest.fixture
def model(model_scoring, here, names):
    return model_scoring(here, dict(zip(names, (0.8, 0.5, 0.25), strict=True)))


def timed(device, problem, times):
    rows = [Timing(name, registry.kernel(name).version, ms) for name, ms in times.items()]
    return [Timings(device, {problem: rows})]


def answer(problem, *arguments, **options):
    kp.reload()
    choice = kp.select(problem, *arguments, **options)
    return choice.source, choice.kernel


def test_each_source_outranks_the_next(store, here, layer, names, model):
    assert answer(layer)[0] == "heuristic"
    store.add_model(here, model.to_bytes())
    assert answer(layer) == ("model", names[0])
    store.add(timed(here, layer, {names[0]: 3.0, names[1]: 2.0}))
    assert answer(layer) == ("measured", names[1])
    kp.pin(layer, names[0])
    assert answer(layer) == ("pinned", names[0])
    assert kp.select(layer).predicted_ms == 3.0
    assert answer(layer, exact=True) == ("model", names[2])
    kp.deny(names[2])
    assert answer(layer, exact=True)[0] == "heuristic"
    kp.pin(layer, None)
    assert answer(layer) == ("measured", names[1])


def test_a_models_answer(here, layer, names, model):
    choice = Selector.from_model(model).select(layer)
    assert choice.predicted_ms == pytest.approx(1.25, 1e-3)
    assert [a.kernel for a in choice.alternatives] == names[1:]
    assert [a.predicted_ms for a in choice.alternatives] == pytest.approx([2, 4], 1e-3)
    assert choice.confidence == pytest.approx(0.9526, 1e-3)
    assert (choice.device, choice.borrowed_from, choice.out_of_distribution) == (
        here.name,
        None,
        False,
    )
    huge = dataclasses.replace(layer, input=(4096, 16, 512, 512))
    assert Selector.from_model(model).select(huge).out_of_distribution
    assert kp.Choice.from_dict(json.loads(json.dumps(choice.to_dict()))) == choice
    assert pickle.loads(pickle.dumps(Selector.from_model(model).select(layer))) == choice


@pytest.mark.parametrize(
    "limits", [{}, {"exact": True}, {"max_error": 1e-6}, {"max_workspace": 30_000}]
)
def test_every_kernel_is_accounted_for(store, here, layer, model, limits):
    store.add_model(here, model.to_bytes())
    choice = kp.select(layer, explain=True, **limits)
    offered = [choice.kernel, *(other.kernel for other in choice.alternatives)]
    assert sorted(offered) == sorted(kp.candidates(layer, **limits))
    assert sorted([*offered, *choice.excluded]) == sorted(registry.kernels("cpu", "conv2d"))
    assert kp.select(layer, **limits).kernel == choice.kernel


def test_a_kernel_that_the_model_never_saw_needs_a_wide_lead(here, model_scoring):
    known = {name: 0.1 for name in registry.kernels("cpu", "conv2d") if ".segments." not in name}
    scores = known | {"cpu.implicit_gemm.b96.pixels": 0.9}
    selector = Selector.from_model(model_scoring(here, scores))
    signal = kp.Conv2d((1, 128, 1, 4096), (128, 128, 1, 11), padding="same", layout="nhwc")
    choice = selector.select(signal)
    assert ".segments." in choice.kernel and choice.out_of_distribution
    pointwise = dataclasses.replace(signal, weight=(128, 128, 1, 1))
    assert selector.select(pointwise).kernel == "cpu.implicit_gemm.b96.pixels"


def test_a_kernel_that_has_changed_gets_a_newcomers_chance(here, model_scoring):
    scores = dict.fromkeys(registry.kernels("cpu", "conv2d"), 0.1)
    model = model_scoring(here, scores | {"cpu.implicit_gemm.b96.pixels": 0.9})
    signal = kp.Conv2d((1, 128, 1, 4096), (128, 128, 1, 11), padding="same", layout="nhwc")
    assert Selector.from_model(model).select(signal).kernel == "cpu.implicit_gemm.b96.pixels"
    ranker = model.rankers["conv2d"]
    older = {name: version - (".segments." in name) for name, version in ranker.kernels.items()}
    rankers = {"conv2d": dataclasses.replace(ranker, kernels=older)}
    choice = Selector.from_model(dataclasses.replace(model, rankers=rankers)).select(signal)
    assert ".segments." in choice.kernel and choice.out_of_distribution
    assert choice.kernel not in [other.kernel for other in choice.alternatives]


def test_when_nothing_may_run_the_error_says_why(layer):
    with pytest.raises(kp.NoKernelError, match=r"are ruled out .*exceeds max_error=0"):
        kp.select(layer, max_error=0)


def test_one_shot_counts_preparing_and_vendors_can_be_left_out(store, here, layer, names):
    vendor = next(k for k in map(registry.kernel, kp.candidates(layer)) if k.family == "vendor")
    costs = {
        vendor: (1.0, 9.0),
        registry.kernel(names[0]): (2.0, 9.0),
        registry.kernel(names[1]): (3.0, 1.0),
    }
    costs = dict.fromkeys(map(registry.kernel, kp.candidates(layer)), (4.0, 9.0)) | costs
    rows = [Timing(k.name, k.version, ms, prepare_ms=extra) for k, (ms, extra) in costs.items()]
    store.add([Timings(here, {layer: rows})])
    options = ({}, {"vendor": False}, {"one_shot": True})
    assert [Selector().select(layer, **o).kernel for o in options] == [vendor.name, *names[:2]]


def test_a_model_whose_kernel_is_gone_or_missing_still_answers(
    here, layer, names, model_scoring, monkeypatch
):
    monkeypatch.setattr(registry.kernel(names[0]), "missing", lambda: "it needs a library")
    model = model_scoring(here, {"gone": 0.9, names[0]: 0.8, names[1]: 0.5})
    choice = Selector.from_model(model).select(layer)
    assert (choice.source, choice.kernel) == ("model", names[1])


def test_another_devices_model_says_so(here, layer, names, model, tmp_path, monkeypatch):
    (path := tmp_path / "model").write_bytes(model.to_bytes())
    monkeypatch.setattr(shipped, "model_files", lambda: [path])
    assert kp.select(layer).borrowed_from is None
    twin = kp.select(layer, dataclasses.replace(here, name="twin"))
    assert (twin.source, twin.kernel, twin.borrowed_from) == ("model", names[0], here.name)
    large = dataclasses.replace(layer, input=(64, 16, 96, 96))
    wider = kp.select(large, dataclasses.replace(here, name="wider", threads=4 * here.threads))
    assert wider.borrowed_from == here.name
    assert wider.predicted_ms < 0.7 * twin.predicted_ms


def test_an_imported_device_keeps_to_what_its_timings_vouch_for(store, made_up):
    timings = made_up("far", 40)
    store.add([timings])
    problem = max((p for p in timings.rows if p.weight[2] == 1), key=lambda p: p.flops)
    assert answer(problem, "far") == ("measured", "large")
    assert answer(problem, "far", max_workspace=0) == ("measured", "small")
    with pytest.raises(kp.NoKernelError, match="do not say whether it is exact"):
        kp.select(problem, "far", exact=True)
    with pytest.raises(kp.NoKernelError, match="`kernelpick train` makes one"):
        kp.select(kp.Matmul(4, 4, 4), "far")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"problem": {"op": "matmul"}}, kp.ProblemError),
        ({"device": "nowhere"}, kp.DeviceError),
        ({"device": ["cpu"]}, kp.ProblemError),
        ({"max_workspace": -1}, kp.ProblemError),
        ({"exact": "yes"}, kp.ProblemError),
    ],
)
def test_bad_arguments(layer, arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        kp.select(**{"problem": layer} | arguments)


def test_extreme_problems_get_an_answer(here, model):
    selector = Selector.from_model(model)
    for problem in (
        kp.Conv2d((0, 1, 3, 3), (1, 1, 3, 3)),
        kp.Conv2d((1, 1, 1, 1), (1, 1, 1, 1), 2**31 - 1, 2**31 - 1, 2**31 - 1),
        kp.Matmul(0, 0, 0, 0),
        kp.Matmul(2**24, 2**24, 1),
    ):
        assert selector.select(problem, constraints=Constraints(max_error=1)).predicted_ms >= 0


def one_warning(problem, match):
    default_selector.cache_clear()
    with pytest.warns(kp.KernelpickWarning, match=match) as caught:
        choices = [kp.select(problem), kp.select(problem, max_workspace=2**40)]
    assert len(caught) == 1
    return choices[0].source, choices[0].kernel


def test_a_truncated_model_gives_way_to_the_one_before(store, here, layer, names, model):
    store.add_model(here, model.to_bytes())
    store.add_model(here, model.to_bytes()[:-30])
    assert one_warning(layer, "passing over version 2") == ("model", names[0])
    assert len(store.models(here.name)) == 2


def test_another_devices_record_is_passed_over(store, here, layer, model):
    foreign = dataclasses.replace(model, device=dataclasses.replace(here, name="other"))
    store.add_model(here, foreign.to_bytes())
    assert one_warning(layer, "a model of other")[0] == "heuristic"


def test_a_renamed_kernel_is_passed_over(store, here, layer, names):
    store.change_rules(here, [Rule("pin", "old name", layer)])
    store.add(
        [Timings(here, {layer: [Timing("old name", 1, 1.0)]}), *timed(here, layer, {names[1]: 2.0})]
    )
    assert one_warning(layer, "old name") == ("measured", names[1])


@pytest.mark.parametrize("obstacle", ["missing", "denied", "declined", "too rough", "for a GPU"])
def test_a_frozen_kernel_that_cannot_run_is_passed_over_with_a_warning(
    obstacle, tmp_path, monkeypatch, here, layer, names
):
    kernel, device = names[0], here
    if obstacle == "missing":
        monkeypatch.setattr(registry.kernel(kernel), "missing", lambda: "it needs a library")
    elif obstacle == "denied":
        kp.deny(kernel)
    elif obstacle == "declined":
        kernel = "cpu.depthwise.runs"
    elif obstacle == "too rough":
        kernel, layer = "cpu.im2col.planar", kp.Conv2d((1, 1, 99, 99), (1, 1, 64, 64))
    else:
        device = registry.backend("cuda").described()[0]
        kernel = kp.select(layer, device).kernel
    write_frozen(path := tmp_path / "plan.json", Frozen(device, {layer: kernel}))
    monkeypatch.setenv("KERNELPICK_PLAN", str(path))
    source, picked = one_warning(layer, f"passing over the plan file's {kernel}")
    assert source == "heuristic" and picked != kernel


def test_a_callers_own_limits_pass_over_a_frozen_kernel_quietly(tmp_path, here, layer, names):
    write_frozen(path := tmp_path / "plan.json", Frozen(here, {layer: names[0]}))
    kp.use_frozen(path)
    assert kp.select(layer).source == "pinned"
    assert kp.select(layer, exact=True).source == "heuristic"


def test_a_damaged_database_is_passed_over_and_left_alone(home, layer):
    (path := home / "kernelpick.db").write_bytes(b"not a database" * 100)
    assert one_warning(layer, "answering without the database")[0] == "heuristic"
    with pytest.raises(kp.DataError):
        kp.reload()
    assert path.read_bytes() == b"not a database" * 100


def test_no_select_waits_for_a_writer_or_returns_to_the_database(
    store, home, here, layer, names, monkeypatch
):
    store.add(timed(here, layer, {names[1]: 1.0}))
    writer = sqlite3.connect(home / "kernelpick.db", isolation_level=None)
    writer.execute("BEGIN EXCLUSIVE")
    assert kp.select(layer).source == "measured"
    writer.close()
    monkeypatch.setattr(dispatch, "existing_store", None)
    assert kp.select(kp.Matmul(9, 9, 9), here.name).source == "heuristic"


def test_caches_stay_bounded_under_threads_and_reloads(store, here, names, model, monkeypatch):
    monkeypatch.setattr(dispatch, "CACHED_CHOICES", 50)
    store.add_model(here, model.to_bytes())

    def work(height):
        problems = [kp.Conv2d((1, 16, height, w), (16, 16, 3, 3)) for w in range(400, 600)]
        if height % 4 == 0:
            kp.reload()
        return {kp.select(problem).kernel for problem in problems}

    with ThreadPoolExecutor(10) as pool:
        assert set().union(*pool.map(work, range(400, 420))) == {names[0]}
    assert len(default_selector()._chooser(None).cache) <= 50 + 10


def test_selecting_imports_no_large_library_and_writes_nothing(home):
    script = """if True:
        import sys, kernelpick as kp
        kp.select(kp.Conv2d((1, 8, 8, 8), (8, 8, 3, 3))).alternatives
        print({"xgboost", "sklearn", "fastapi", "torch", "sqlalchemy"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    assert list(home.iterdir()) == []


def test_measuring_races_the_best_few_once_and_remembers(store, here, layer):
    expected = kp.select(layer)
    assert store.timings(here.name).rows == {}
    assert kp.select(layer, measure=True).source == "measured"
    rows = store.timings(here.name).rows[layer]
    assert {row.kernel for row in rows} == {
        expected.kernel,
        *(a.kernel for a in expected.alternatives[:2]),
    }
    assert Selector().select(layer).kernel == kp.select(layer, measure=True).kernel
    assert store.timings(here.name).rows[layer] == rows


def test_a_constrained_race_includes_the_unconstrained_favourite(store, here, layer, names, model):
    store.add_model(
        dataclasses.replace(here, name="lender"),
        dataclasses.replace(model, device=dataclasses.replace(here, name="lender")).to_bytes(),
    )
    assert registry.kernel(kp.select(layer, exact=True, measure=True).kernel).exact
    assert names[0] in {row.kernel for row in store.timings(here.name).rows[layer]}


def test_the_measuring_mode_leaves_a_sure_answer_alone(store, here, layer, model, monkeypatch):
    monkeypatch.setenv("KERNELPICK_MEASURE", "1")
    default_selector.cache_clear()
    store.add_model(here, model.to_bytes())
    assert kp.select(layer).source == "model"
    kp.plan(product := kp.Matmul(8, 8, 8))
    assert list(store.timings(here.name).rows) == [product]


def test_a_processor_borrows_from_its_own_maker(here, layer, model, tmp_path, monkeypatch):
    def device(processor):
        return dataclasses.replace(here, name=processor.lower(), processor=processor)

    for lender in map(device, ("Acme One", "Zenith One")):
        (tmp_path / lender.name).write_bytes(dataclasses.replace(model, device=lender).to_bytes())
    monkeypatch.setattr(shipped, "model_files", lambda: sorted(tmp_path.iterdir()))
    for maker in ("Acme", "Zenith"):
        assert kp.select(layer, device(f"{maker} Two")).borrowed_from == f"{maker.lower()} one"


def test_doubt_follows_the_source_and_the_confidence():
    def of(source, **fields):
        return doubt(kp.Choice("k", source, 1.0, (), "d", **fields))

    assert [of("measured"), of("pinned")] == [0, 0]
    assert of("model", confidence=0.75) == 0.25
    assert of("heuristic") == of("model", confidence=1.0, borrowed_from="other") == 1


def test_alternatives_that_are_read_late_are_those_of_their_own_question():
    first, second = (kp.Conv2d((1, 32, size, size), (32, 32, 3, 3)) for size in (19, 91))
    at_once = Selector().select(first, constraints=Constraints(exact=True)).to_dict()
    late = kp.select(first, exact=True)
    kp.select(second)
    kp.deny(at_once["alternatives"][0]["kernel"])
    assert late.to_dict() == at_once
