"""The bundle: its command, answering from it, importing it, and refusing a bad one."""

import dataclasses
import gzip
import json
import os
import random
import struct
import warnings
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pack_models
import pytest

import kernelpick as kp
from kernelpick import _native
from kernelpick.kernels.cpu.host import with_threads
from kernelpick.kernels.devices import Device
from kernelpick.kernels.errors import DataError, KernelpickWarning
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.selector.bundle.file import Bundle, read_bundle
from kernelpick.selector.bundle.gathering import bundle_for_this_processor, gather
from kernelpick.selector.choosing.dispatch import Selector, default_selector
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.records import Rule, Timing, Timings, current_version

SAMPLE = Path(__file__).with_name("samples") / "format-1.bundle"
NOTHING_SHIPPED = pack_models.contents([])
LAYERS = [kp.Conv2d((1, 16, side, side), (16, 16, 3, 3), padding=1) for side in (8, 9, 10)]


@pytest.fixture
def kernels():
    """Three of ours that run the layers."""
    names = [k.kernel for k in Selector().select(LAYERS[0], vendor=False).alternatives]
    return [name for name in names if "winograd" not in name][:3]


@pytest.fixture
def tuned(store, here, kernels, model_scoring, made_up, cli, tmp_path):
    """A bundle of this CPU, whose layers are pinned, measured and modelled, and of a GPU."""
    pinned, measured, modelled = kernels
    row = Timing(measured, current_version(measured), 0.25, 64, 0.01, 7, 1e-7, 0.5)
    failed = Timing(modelled, current_version(modelled), failure="it hung, «twice»")
    store.add([Timings(here, {LAYERS[1]: [row, failed]}, {LAYERS[1]: "net"}), made_up("gpu", 5)])
    store.add_model(here, model_scoring(here, {modelled: 0.9, pinned: 0.2}).to_bytes())
    store.change_rules(here, add=[Rule("pin", pinned, LAYERS[0]), Rule("deny", "*.winograd.*")])
    default_selector.cache_clear()
    said = cli("bundle", "-o", path := tmp_path / "tuned.bundle")
    assert f"{here.name}: a model, timings of 1 problems, 2 rules" in said
    return path


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """Moves to a host whose home does not exist, and returns that."""

    def move(bundle=None):
        monkeypatch.setenv("KERNELPICK_HOME", str(home := tmp_path / "elsewhere"))
        monkeypatch.setenv("KERNELPICK_BUNDLE", str(bundle or ""))
        default_selector.cache_clear()
        return home

    return move


def everything(store):
    return {
        name: (
            device,
            store.timings(name),
            store.rules(name),
            [store.model_data(model.id) for model in store.models(name)],
        )
        for name, device in store.devices().items()
    }


def sealed(contents):
    header = _native.BUNDLE_MAGIC + struct.pack(">IIQ", 1, zlib.crc32(contents), len(contents))
    return header + contents


def test_it_answers_as_the_database_did_and_creates_none(tuned, kernels, elsewhere, made_up, cli):
    asked = [(layer, None) for layer in LAYERS] + [(p, "gpu") for p in made_up("gpu", 5).rows]
    before = [kp.select(*question, explain=True) for question in asked]
    exported = cli("export", "--device", "gpu")
    home = elsewhere(tuned)
    assert [kp.select(*question, explain=True) for question in asked] == before
    assert [choice.source for choice in before[:3]] == ["pinned", "measured", "model"]
    weight = np.ones(LAYERS[0].weight, np.float32)
    assert [kp.plan(layer, weight=weight).kernel for layer in LAYERS] == kernels
    assert cli("export", "--device", "gpu") == exported
    assert "gpu" in cli("devices") and "deny" in cli("rules")
    with pytest.raises(DataError, match="KERNELPICK_BUNDLE is set"):
        kp.deny("*.im2col*")
    assert kp.select(kp.Matmul(8, 8, 8), measure=True).source == "measured"
    assert not home.exists()


def test_reload_takes_up_a_new_file_and_keeps_the_old_over_a_bad_one(tuned, kernels, elsewhere):
    old = tuned.read_bytes()
    kp.pin(LAYERS[0], kernels[1])
    new = gather(Selector())
    elsewhere(tuned)
    assert kp.select(LAYERS[0]).kernel == kernels[0]
    tuned.write_bytes(old[:-1])
    with pytest.raises(DataError, match="truncated"):
        kp.reload()
    assert kp.select(LAYERS[0], exact=True).kernel == kernels[0]
    tuned.write_bytes(new)
    kp.reload()
    assert kp.select(LAYERS[0]).kernel == kernels[1]


def test_another_device_borrows_its_model_after_a_warning(tuned, here, kernels, elsewhere):
    elsewhere(tuned)
    with pytest.warns(KernelpickWarning, match=f"so the model of {here.name} answers"):
        choice = kp.select(LAYERS[0], with_threads(here, here.threads + 1))
    assert (choice.source, choice.borrowed_from) == ("model", here.name)


def test_a_device_brings_the_model_that_it_borrows_and_its_plan_file(
    tuned, store, here, kernels, cli, tmp_path, monkeypatch
):
    other = with_threads(here, here.threads + 1)
    store.change_rules(other, add=[Rule("pin", kernels[0], LAYERS[1])])
    kp.freeze([LAYERS[1]], tmp_path / "plan.json")
    monkeypatch.setenv("KERNELPICK_PLAN", str(tmp_path / "plan.json"))
    default_selector.cache_clear()
    cli("bundle", "-o", tuned, "--device", other.name, "--device", "gpu")
    bundle = read_bundle(tuned)
    assert list(bundle.devices()) == [other.name, "gpu"]
    assert [model.device for model in bundle.models()] == [here]
    assert Selector.without_database(bundle).select(LAYERS[1], other).kernel == kernels[1]
    native = _native.Selector(other, bundle.data, NOTHING_SHIPPED)
    assert native.choose(LAYERS[1], None)[:2] == (kernels[1], "pinned")


def test_import_restores_it_all_and_twice_changes_nothing(tuned, store, elsewhere, cli):
    original = everything(store)
    elsewhere()
    assert "is now in force" in cli("import", tuned)
    assert everything(Selector().store()) == original
    again = cli("import", tuned)
    assert "was already in force" in again and "0 new rules" in again and "0 new timings" in again
    assert everything(Selector().store()) == original


def test_import_keeps_a_stored_pin_unless_told_to_replace_it(tuned, kernels, cli):
    kp.pin(LAYERS[0], kernels[1])
    assert "1 stored pins differ, and stay" in cli("import", tuned)
    assert Selector().select(LAYERS[0]).kernel == kernels[1]
    cli("import", tuned, "--replace")
    assert Selector().select(LAYERS[0]).kernel == kernels[0]


def test_import_tells_kinds_by_their_contents_even_in_a_pipe(
    tuned, store, here, elsewhere, cli, tmp_path
):
    _, _, rules, (model,) = everything(store)[here.name]
    listed = {"device": here.name, "rules": [rule.to_dict() for rule in rules]}
    only_here = gather(Selector(), [here])
    elsewhere()
    for number, data in enumerate((model, gzip.decompress(model), only_here)):
        reading, writing = os.pipe()
        os.write(writing, data)
        os.close(writing)
        cli("import", f"/dev/fd/{reading}", "--device", f"copy-{number}")
        os.close(reading)
        assert Selector().model(f"copy-{number}").device == dataclasses.replace(
            here, name=f"copy-{number}"
        )
    (tmp_path / "rules").write_text("\ufeff" + json.dumps(listed, indent=2))
    assert "2 new rules" in cli("import", tmp_path / "rules")
    assert Selector().store().rules(here.name) == rules
    with pytest.raises(SystemExit, match="it holds 2 devices"):
        cli("import", tuned, "--device", "both")


def test_import_stores_nothing_if_a_file_or_a_write_fails(
    tuned, elsewhere, cli, tmp_path, monkeypatch
):
    def fail(*_, **__):
        raise DataError("the disk is full")

    elsewhere()
    (tmp_path / "other.json").write_text('{"some": "thing"}')
    with pytest.raises(SystemExit, match=r"other\.json as the service's list of rules"):
        cli("import", tuned, tmp_path / "other.json")
    monkeypatch.setattr(Store, "change_rules", fail)
    with pytest.raises(SystemExit, match="the disk is full"):
        cli("import", tuned)
    assert Selector().store().devices() == {}


def test_the_command_writes_over_no_input_and_nothing_from_a_bad_database(
    tuned, home, elsewhere, cli, monkeypatch, tmp_path
):
    with pytest.raises(SystemExit, match="it is a database"):
        cli("bundle", "-o", home / "kernelpick.db")
    with pytest.raises(SystemExit, match="no device named 'abacus'"):
        cli("bundle", "-o", tuned, "--device", "abacus")
    with pytest.raises(SystemExit, match=r"cannot write .*No such file"):
        cli("bundle", "-o", tmp_path / "no" / "folder")
    data = tuned.read_bytes()
    (home / "kernelpick.db").write_bytes(b"rubbish" * 999)
    with pytest.raises(SystemExit, match="cannot use the database"):
        cli("bundle", "-o", tuned)
    elsewhere(tuned)
    with pytest.raises(SystemExit, match="it is being read"):
        cli("bundle", "-o", tuned, "--device", "gpu")
    assert tuned.read_bytes() == data


def test_a_library_gets_what_this_process_knows(tuned, here, kernels, elsewhere, cli, tmp_path):
    data = bundle_for_this_processor()
    assert list(Bundle(data, "it").devices()) == [here.name]
    native = _native.Selector(here, data, NOTHING_SHIPPED)
    assert [native.choose(layer, None)[0] for layer in LAYERS] == kernels
    elsewhere(tuned)
    assert bundle_for_this_processor() == data
    home = elsewhere()
    assert bundle_for_this_processor() == b""
    with pytest.raises(KernelpickWarning, match="nothing is stored"):  # Warnings are errors here.
        cli("bundle", "-o", tmp_path / "untuned")
    assert list(read_bundle(tmp_path / "untuned").devices()) == [here.name]
    assert not home.exists()


DAMAGE = {
    "is empty": lambda data: b"",
    "truncated inside its header": lambda data: data[:10],
    "truncated: it has": lambda data: data[:-1],
    "longer than its header says": lambda data: data + b"\0",
    "checksum does not match": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "format is 2.*later version": lambda data: data[:11] + b"\2" + data[12:],
    "above the limit": lambda data: data[:16] + b"\1" + data[17:],
    "not a bundle": lambda data: b"?" + data[1:],
    "lacks the field devices": lambda data: sealed(b"\x80"),
    "runs past its end": lambda data: sealed(b"\x91" * 100_000),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_gets_the_same_clear_error_everywhere(cause, here, elsewhere, cli, tmp_path):
    (path := tmp_path / "bad").write_bytes(data := DAMAGE[cause](SAMPLE.read_bytes()))
    if data:
        with pytest.raises(ValueError, match=cause):
            _native.Selector(here, data, NOTHING_SHIPPED)
        with pytest.raises(SystemExit, match=f"cannot read the bundle .*bad: .*{cause}"):
            cli("import", path)
    elsewhere(path)
    for _ in range(2):
        with pytest.raises(DataError, match=f"cannot read the bundle .*bad: .*{cause}"):
            kp.matmul(np.ones((2, 2)), np.ones((2, 2)))


@pytest.mark.parametrize(
    ("path", "cause"), [("/no/such", "No such file"), ("/", "directory"), ("/dev/zero", "not a")]
)
def test_a_wrong_path_is_an_error(path, cause, elsewhere, layer):
    elsewhere(path)
    with pytest.raises(DataError, match=f"cannot read the bundle {path}: .*{cause}"):
        kp.select(layer)


def test_changed_contents_under_a_right_checksum_are_read_or_refused():
    contents, rng, refused = SAMPLE.read_bytes()[24:], random.Random(0), 0
    device = read_bundle(SAMPLE).devices()["acme-one-avx2-2t"]
    for _ in range(400):
        changed = bytearray(contents)
        changed[rng.randrange(len(changed))] = rng.randrange(256)
        data = sealed(bytes(changed))
        try:
            _native.Selector(device, data, NOTHING_SHIPPED).choose(LAYERS[0], None)
            with warnings.catch_warnings(action="ignore"):
                Bundle(data, "it").check()
        except (DataError, ValueError):
            refused += 1
    assert 100 < refused < 400


def test_what_a_later_version_adds_is_passed_over():
    contents = msgspec.msgpack.decode(SAMPLE.read_bytes()[24:])
    entry = contents["devices"][0]
    contents["later"] = entry["later"] = [1, 2]
    pin = next(rule for rule in entry["rules"] if rule["problem"]["op"] == "matmul")
    problem = OPERATIONS["matmul"].problem_class(**dict(list(pin["problem"].items())[1:]))
    pin["problem"]["sparsity"] = 2
    data, device = sealed(msgspec.msgpack.encode(contents)), Device.from_dict(entry["device"])
    assert _native.Selector(device, data, NOTHING_SHIPPED).choose(problem, None)[1] != "pinned"
    with pytest.warns(KernelpickWarning, match="the field 'sparsity' of matmul"):
        assert len(Bundle(data, "a later bundle").rules(device.name)) == len(entry["rules"]) - 1


def test_format_1_opens_for_ever(cli):
    """The sample never changes. Its timings and its model are made up."""
    bundle = read_bundle(SAMPLE)
    device = bundle.devices()["acme-one-avx2-2t"]
    native = _native.Selector(device, bundle.data, NOTHING_SHIPPED)
    python = Selector.without_database(bundle)
    *pins, denial = bundle.rules(device.name)
    assert denial == Rule("deny", "*.strassen*", kp.Matmul(512, 512, 512))
    assert len({pin.problem.op for pin in pins}) == 6
    for _, kernel, problem in pins:
        assert native.choose(problem, None)[:2] == (kernel, "pinned")
        assert python.select(problem, device).kernel == kernel
    assert native.model_device("conv2d") == python.model(device).device.name == device.name
    assert python.model(device).rankers["conv2d"].predict(bytes(1024)) == pytest.approx(
        [0.75], 1e-3
    )
    cli("import", SAMPLE)
    timings = Selector().store().timings("made-up-gpu")
    assert timings.networks == {kp.Matmul(1, 2, 3): "net"}
    assert timings.rows[kp.Matmul(1, 2, 3)] == [
        Timing("broken", 1, failure="it hung"),
        Timing("tiled", 2, 0.25, 4096, 0.01, 7, 1e-7, 0.5),
    ]
