import json
from pathlib import Path

import pytest

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.selector.choosing.dispatch import default_selector
from kernelpick.selector.store.records import Timing, Timings

SAMPLES = Path(__file__).with_name("samples")


def test_rules_hold_at_once_and_in_later_processes(cli, layer):
    first, spelled = kp.select(layer).kernel, json.dumps(layer.to_dict())
    pattern = f"*.{registry.kernel(first).family}.*"
    cli("deny", pattern)
    other = kp.select(layer).kernel
    assert registry.kernel(other).family != registry.kernel(first).family
    cli("pin", first, spelled)
    default_selector.cache_clear()
    assert kp.select(layer).kernel == other
    assert [rule["action"] for rule in json.loads(cli("rules", "--json"))] == ["deny", "pin"]
    cli("allow", pattern)
    assert (kp.select(layer).kernel, kp.select(layer).source) == (first, "pinned")
    cli("unpin", spelled)
    assert kp.select(layer).source == "heuristic"


def test_a_rule_for_one_problem_leaves_the_others(layer):
    kernel, other = kp.select(layer).kernel, kp.Conv2d((2, 16, 12, 12), layer.weight)
    kp.deny(kernel, layer)
    assert kp.select(layer).kernel != kernel
    assert kernel not in kp.select(other, explain=True).excluded


def test_a_rule_that_could_do_nothing_is_refused(layer):
    with pytest.raises(kp.NoKernelError, match="no kernel named"):
        kp.pin(layer, "misspelt")
    with pytest.raises(kp.NoKernelError, match="it computes matmul"):
        kp.pin(layer, kp.candidates(kp.Matmul(8, 8, 8))[0])
    with pytest.raises(kp.ProblemError, match="covers no kernel"):
        kp.deny("*misspelt*")
    with pytest.raises(kp.ProblemError, match="no rule denies"):
        kp.allow("*")


def test_a_plan_file_outlives_later_pins(cli, layer, tmp_path, monkeypatch):
    frozen = kp.select(layer)
    cli("freeze", json.dumps(layer.to_dict()), "-o", path := tmp_path / "plan.json")
    kp.pin(layer, frozen.alternatives[0].kernel)
    monkeypatch.setenv("KERNELPICK_PLAN", str(path))
    default_selector.cache_clear()
    assert (kp.select(layer).kernel, kp.select(layer).source) == (frozen.kernel, "pinned")
    kp.use_frozen(None)
    assert kp.select(layer).kernel == frozen.alternatives[0].kernel


def test_the_sample_plan_holds_on_its_own_device_alone(cli):
    cli("import", SAMPLES / "timings.csv")
    kp.use_frozen(SAMPLES / "plan.json")
    assert kp.select(kp.Matmul(8, 8, 8), "example").kernel == "gemm"
    with pytest.warns(kp.KernelpickWarning, match="it was frozen for example"):
        assert kp.select(kp.Matmul(8, 8, 8)).source == "heuristic"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "its format is 2"),
        ('"kernel": "cpu', '"kernel": "gpu', "no kernel named"),
        ('"groups": 1', '"groups": 3', "groups must divide"),
        ("\n]}", "", "Expecting"),
        ('"choices"', '"picks"', "it lacks 'choices'"),
    ],
)
def test_a_bad_plan_file_is_refused_whole(layer, tmp_path, old, new, message):
    kp.freeze([kp.Matmul(8, 8, 8), layer], path := tmp_path / "plan.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(kp.DataError, match=message):
        kp.use_frozen(path)
    assert kp.select(kp.Matmul(8, 8, 8)).source == "heuristic"


def test_a_plan_file_of_other_kernel_versions_warns(layer, tmp_path):
    kp.freeze([layer], path := tmp_path / "plan.json")
    path.write_text(path.read_text().replace('"version": ', '"version": 9'))
    with pytest.warns(kp.KernelpickWarning, match="other versions"):
        kp.use_frozen(path)
    assert kp.select(layer).source == "pinned"


def test_an_explanation_says_where_each_time_is_from(cli, store, here, layer):
    timed = registry.kernel(kp.candidates(layer)[-1])
    store.add([Timings(here, {layer: [Timing(timed.name, timed.version, 1.0)]})])
    said = cli("select", json.dumps(layer.to_dict()), "--explain").partition("time from")[2]
    shown = {row[0]: row[2] for row in map(str.split, said.splitlines()) if len(row) == 3}
    sources = kp.select(layer, explain=True).sources
    assert sources[timed.name] == "measured" and len(set(sources.values())) > 1
    assert {name: shown[name] for name in sources} == sources
