"""What a release stored comes back whole."""

import csv
import io
import json

import numpy as np
import pytest
from public_interface import command, command_json, problem_of
from servers import Server, eventually, output, tensors

import kernelpick as kp

MADE_UP = "made-up-gpu"


def like(now, then):
    """`now`, without the keys that have been added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: like(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(like, now, then))
    return now


def assert_exports_the_same(release):
    then = csv.DictReader(io.StringIO((release.folder / "timings.csv").read_text("utf-8")))
    now = csv.DictReader(io.StringIO(command("export")))

    def rows(table):
        def cell(row, name):
            text = row[name]
            if name == "device_description" and text:
                return [json.loads(text)[key] for key in ("backend", "processor", "isa", "threads")]
            return text

        return sorted(([cell(row, name) for name in then.fieldnames] for row in table), key=str)

    assert rows(now) == rows(then)


def assert_same_choice(now, then, compared=lambda kernel: True):
    """The two rank the `compared` kernels alike, and give them the same times."""
    ours, theirs = (
        {c["kernel"]: c["predicted_ms"] for c in (a, *a["alternatives"]) if compared(c["kernel"])}
        for a in (now, then)
    )
    assert theirs
    assert list(ours) == list(theirs)
    assert ours == pytest.approx(theirs, rel=1e-5)
    same = ["device", "borrowed_from"]
    if compared(then["kernel"]):
        same += ["kernel", "source", "out_of_distribution"]
    assert {key: now[key] for key in same} == {key: then[key] for key in same}


def test_the_database_has_every_timing(release, old_database):
    assert_exports_the_same(release)


def test_the_database_has_every_device_rule_and_model(release, old_database):
    described = {device["name"]: device for device in command_json("devices")}
    for name, then in release.contents["devices"].items():
        assert like(described[name], then["description"]) == then["description"]
        for listing in ("rules", "models"):
            assert like(command_json(listing, "--device", name), then[listing]) == then[listing]


def test_the_database_gives_the_same_answers(release, old_database):
    then = release.interface["kernels"]
    # What is stored of a kernel lapses when its version is raised, as documented.
    unchanged = {
        kernel["name"]
        for kernel in command_json("kernels")
        if kernel["version"] == then.get(kernel["name"], {}).get("version")
        and not kernel["missing"]
    }
    for name, device in release.contents["devices"].items():
        assert {c["source"] for c in device["choices"]} == {"pinned", "measured", "model"}
        for choice in device["choices"]:
            now = kp.select(problem_of(choice["problem"]), name).to_dict()
            if name == MADE_UP:
                assert_same_choice(now, choice)
                assert (now["confidence"] or 0) == pytest.approx(choice["confidence"] or 0, 1e-5)
            else:
                assert_same_choice(now, choice, unchanged.__contains__)


def test_new_writes_find_the_stored_problems(release, old_database):
    """They would not if a problem's key had changed without a migration."""
    command("import", release.folder / "timings.csv")
    assert_exports_the_same(release)
    for name, device in release.contents["devices"].items():
        for rule in device["rules"]:
            problem = rule["problem"] and problem_of(rule["problem"])
            if rule["action"] == "pin":
                kp.pin(problem, None, name)
            else:
                kp.allow(rule["kernel"], problem, name)
        assert command_json("rules", "--device", name) == []


def test_a_model_that_was_set_aside_can_be_put_in_force(release, old_database):
    command("rollback", 2, "--device", MADE_UP)
    models = command_json("models", "--device", MADE_UP)
    assert [model["version"] for model in models if model["status"] == "in force"] == [2]


def test_the_service_has_the_weights_and_the_demand(release, old_service):
    def demand():
        rows = old_service.http.get("/v1/demand").json()["problems"]
        return {(r["device"], problem_of(r["problem"])): r["requests"] for r in rows}

    then = release.contents["demand"]
    counts = {(r["device"], problem_of(r["problem"])): r["requests"] for r in then}
    assert demand() == counts
    for row in then:
        old_service.select(row["problem"], device=row["device"])
    eventually(lambda: sum(demand().values()) >= sum(counts.values()) + len(then))
    assert demand() == {key: count + 1 for key, count in counts.items()}

    weights = release.contents["weights"]
    b, bias = (np.array(weights[name], np.float32) for name in ("b", "bias"))
    a = np.eye(len(b), dtype=np.float32)
    assert output(old_service.infer("matmul", {"weights": weights["id"]}, a=a)) == pytest.approx(
        b + bias
    )
    again = old_service.http.post("/v1/weights", json={"inputs": tensors(b=b, bias=bias)})
    assert again.json()["id"] == weights["id"]


def test_the_export_is_imported_whole(release):
    command("import", release.folder / "timings.csv")
    assert_exports_the_same(release)


def test_the_model_file_gives_the_same_answers(release, tmp_path):
    device = release.contents["devices"][MADE_UP]
    ruled = [rule["problem"] for rule in device["rules"]]
    choices = [c for c in device["choices"] if c["source"] == "model" and c["problem"] not in ruled]
    assert choices
    with Server(tmp_path / "service") as server:
        file = (release.folder / "made-up.model.json.gz").read_bytes()
        server.http.post("/v1/models", content=file).raise_for_status()
        eventually(lambda: server.select(device=MADE_UP).is_success)
        for choice in choices:
            now = server.select(choice["problem"], device=MADE_UP).json()
            assert_same_choice(now, choice, lambda kernel: kernel != "broken")


@pytest.mark.filterwarnings("ignore:.*froze other versions")
@pytest.mark.parametrize("name", ["cpu.plan.json", "made-up.plan.json"])
def test_a_plan_file_holds(release, old_database, name):
    plan = json.loads((release.folder / name).read_text())
    kp.use_frozen(release.folder / name)
    choices = [kp.select(problem_of(c["problem"]), plan["device"]["name"]) for c in plan["choices"]]
    assert [c.kernel for c in choices] == [c["kernel"] for c in plan["choices"]]
    assert {c.source for c in choices} == {"pinned"}


@pytest.mark.parametrize("name", ["workload.json", "workload.csv"])
def test_a_workload_file_has_every_call(release, name):
    then, workload = release.contents["workload"], kp.read_workload(release.folder / name)
    assert list(workload.counts.items()) == [(problem_of(r["problem"]), r["count"]) for r in then]
    assert not workload.skipped
    assert like(command_json("workload", release.folder / name), then) == then
