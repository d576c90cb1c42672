import dataclasses
import subprocess
import sys

import pytest

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.devices import Device
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.store import schema
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.demand import add_demand, most_asked
from kernelpick.selector.store.records import Rule, Timing, Timings


def test_timings_come_back_as_they_went_in(database, here, layer):
    odd = kp.Conv2d((2, 4, 9, 9), (4, 2, 3, 1), (2, 1), ((0, 1), (2, 0)), 1, 2, max_pool=True)
    rows = {
        layer: [Timing("a'; DROP TABLE timings; --", 1, 0.25, 2**40, 0.01, 7, 1e-6, 0.5)],
        odd: [Timing("a", 1, failure="crashed"), Timing("a", 2, 1.5)],
        kp.Matmul(3, 4, 5, trans_b=True, constant_b=True): [Timing("b", 1, 2.0)],
    }
    timings = Timings(here, rows, {layer: "resnet"})
    assert Store(database).add([timings]) == 4
    assert Store(database).timings(here.name) == timings


def test_adding_again_changes_nothing_unless_it_replaces(database, layer):
    store = Store(database)
    first, second = (Timings(Device("d"), {layer: [Timing("k", 1, ms)]}) for ms in (1.0, 2.0))
    assert [store.add([first]), store.add([second])] == [1, 0]
    assert store.timings("d") == first
    assert store.add([second], replace=True) == 0
    assert store.timings("d") == second


def test_a_write_that_fails_part_way_leaves_nothing(database, made_up):
    def devices():
        yield made_up("first", 5)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store(database).add(devices())
    assert Store(database).devices() == {}


def test_a_bare_name_keeps_the_stored_description(database, here, layer):
    store = Store(database)
    for device in (here, Device(here.name)):
        store.add([Timings(device, {layer: [Timing("k", 1, 1.0)]})])
    assert store.devices() == {here.name: here}
    assert store.problem_counts() == {here.name: 1}


def test_a_changed_kernel_invalidates_only_its_own_rows(here, layer):
    changed, other = map(registry.kernel, kp.candidates(layer)[:2])
    kept = Timing(other.name, other.version, 2.0)
    timings = Timings(here, {layer: [Timing(changed.name, changed.version + 1, 1.0), kept]})
    assert timings.current().rows == {layer: [kept]}


def test_models_are_numbered_for_each_device_and_can_be_reactivated(database):
    store = Store(database)
    versions = [store.add_model(Device(name), name.encode()) for name in "abaa"]
    assert versions == [1, 1, 2, 3]
    store.activate_model("a", store.models("a")[1].id)
    assert [(m.version, m.active) for m in store.models("a")] == [(3, False), (2, True), (1, True)]
    assert store.model_data(store.models("b")[0].id) == b"b"


def test_a_problem_has_one_pin(database, here, layer):
    store, other = Store(database), dataclasses.replace(layer, layout="nchw")
    rules = [Rule("pin", "a", layer), Rule("pin", "a", other), Rule("deny", "c*")]
    store.change_rules(here, [*rules, Rule("pin", "b", layer), Rule("deny", "c*")])
    assert set(store.rules(here.name)) == {Rule("pin", "b", layer), *rules[1:]}
    assert store.change_rules(here, remove=[Rule("deny", "c*", layer)]) == 0
    assert store.change_rules(here, remove=[Rule("deny", "c*")]) == 1


def test_concurrent_writers_lose_nothing(store):
    script = """if True:
        import sys, kernelpick as kp
        from kernelpick.kernels.devices import Device
        from kernelpick.selector.choosing.dispatch import Selector
        from kernelpick.selector.store.records import Timing, Timings
        store = Selector().store()
        for m in range(1, 21):
            store.add([Timings(Device("d"), {kp.Matmul(m, 1, 1): [Timing(sys.argv[1], 1, 1.0)]})])
    """
    writers = [subprocess.Popen([sys.executable, "-c", script, name]) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(store.timings("d")) == 60


def fill(store, name, problem, model=b""):
    store.add([Timings(Device(name), {problem: [Timing("k", 1, 1.0)]})])
    store.add_model(Device(name), model)
    store.change_rules(Device(name), [Rule("pin", "k", problem), Rule("deny", "j")])
    add_demand(store.database, {(name, problem): 5})


def contents(store):
    with store.database.transaction() as connection:
        return [connection.execute(table.select()).all() for table in schema.metadata.sorted_tables]


def test_a_device_is_removed_with_all_that_is_only_its_own(database, layer):
    fill(store := Store(database), "kept", layer)
    before = contents(store)
    fill(store, "gone", layer)
    fill(store, "gone", kp.Matmul(1, 2, 3))
    assert store.remove_device("gone") == {"timings": 2, "models": 2, "rules": 3}
    assert contents(store) == before


def test_a_device_that_returns_has_a_new_count_of_changes(store, layer):
    def changes():
        fill(store, "d", layer)
        with store.database.transaction() as connection:
            return connection.execute(schema.devices.select()).one().changes

    first = changes()
    store.remove_device("d")
    assert changes() != first


@pytest.fixture
def store_as_cpu(monkeypatch, layer, model_scoring):
    """Stores a device named cpu, as version 0.1.0 would."""

    def stored(location):
        with monkeypatch.context() as patch:
            patch.setattr("kernelpick.selector.store.database.check_not_reserved", str)
            model = model_scoring(Device("cpu"), {"k": 0.5}).to_bytes()
            fill(store := Store(location), "cpu", layer, model)
        return store

    return stored


def test_a_stored_device_named_cpu_is_renamed_whole(database, store_as_cpu, layer):
    store_as_cpu(database).change_rules(Device("imported-cpu"))
    with pytest.warns(kp.KernelpickWarning, match="is now named imported-cpu-2"):
        store = Store(database)
    assert list(store.devices()) == ["imported-cpu", "imported-cpu-2"]
    state = Selector(database).state("imported-cpu-2")
    assert (list(state.timings), len(state.rules)) == ([layer], 2)
    assert state.model.device == state.device
    assert most_asked(store.database, None, 9) == [("imported-cpu-2", layer, 5)]


def test_a_read_only_device_named_cpu_is_passed_over(tmp_path, store_as_cpu, monkeypatch):
    store_as_cpu(path := tmp_path / "store.db").change_rules(Device("other"))
    monkeypatch.setattr("os.access", lambda *_: False)  # Root may write anywhere.
    with pytest.warns(kp.KernelpickWarning, match="passed over until it can be renamed"):
        store = Store(path)
    assert (list(store.devices()), store.problem_counts()) == (["other"], {})
