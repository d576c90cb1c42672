"""Devices, kernels, models, timings and demand over HTTP."""

import gzip
import json

import numpy as np
import pytest
from servers import eventually, square, timings_csv

from kernelpick.kernels import registry
from kernelpick.kernels.dtypes import BFLOAT16
from kernelpick.kernels.operations import Matmul
from kernelpick.selector.models.model import Model
from kernelpick.selector.store import demand, weights
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.engine import Database
from kernelpick.service.selecting.demand import CAPACITY, Answer, Tally


def test_it_lists_its_own_device_and_every_kernel(server):
    (own,) = (
        device for device in server.http.get("/v1/devices").json()["devices"] if device["default"]
    )
    assert own["name"] == registry.backend("cpu").device().name
    kernels = server.http.get("/v1/kernels").json()["kernels"]
    assert [kernel["name"] for kernel in kernels] == list(registry.all_kernels())


def test_it_answers_for_a_gpu_that_it_does_not_have(server):
    devices = server.http.get("/v1/devices").json()["devices"]
    name = next(device["name"] for device in devices if device["isa"] == "sm_90")
    choice = server.select(device=name).json()
    assert (choice["device"], registry.kernel(choice["kernel"]).backend) == (name, "cuda")


def test_submitted_timings_answer_at_once_for_a_device_that_is_not_here(server):
    def submit(winner, **query):
        table = "\ufeff" + timings_csv("Remote GPU/1", [50, 150], winner).replace("\n", "\r\n")
        return server.http.post("/v1/timings", content=table, params=query).json()

    def chosen():
        choice = server.select(square(150), device="Remote GPU/1").json()
        return choice["kernel"], choice["source"], choice["predicted_ms"]

    assert submit("fast") == {"read": 4, "added": 4, "skipped": {}}
    assert chosen() == ("fast", "measured", 150)
    assert submit("slow")["added"] == 0
    assert chosen() == ("fast", "measured", 150)
    submit("slow", replace=True)
    assert chosen() == ("slow", "measured", 150)
    exported = server.http.get("/v1/timings", params={"device": "Remote GPU/1"})
    assert server.http.post("/v1/timings", content=exported.content).json()["read"] == 4


def test_a_removed_device_is_dropped_and_may_come_back(server):
    def listed():
        return "gone" in [row["name"] for row in server.http.get("/v1/devices").json()["devices"]]

    for winner in ("fast", "slow"):
        server.http.post("/v1/timings", content=timings_csv("gone", [150], winner))
        assert server.select(square(150), device="gone").json()["kernel"] == winner
        Store(server.home / "kernelpick.db").remove_device("gone")
        eventually(lambda: server.select(square(150), device="gone").status_code == 422)
        assert not listed()


@pytest.mark.parametrize(
    ("row", "rule"),
    [
        ("bad,matmul,1,1,1,fast,nan", "line 4: time_ms=nan is not a number"),
        ("bad,matmul,1,1,-1,fast,1", "line 4: k=-1"),
        ("bad,matmul,1,1,1,fa\x00st,1", "line 4"),
        ("bad,matmul,1,1,1,\udcff,1", "not UTF-8"),
    ],
)
def test_one_bad_row_refuses_the_whole_file(server, row, rule):
    table = f"{timings_csv('bad', [8])}\n{row}".encode(errors="surrogateescape")
    refusal = server.http.post("/v1/timings", content=table)
    assert refusal.status_code == 422
    assert refusal.json()["error"].startswith("cannot read the timings")
    assert rule in refusal.json()["error"]
    assert server.http.get("/v1/timings", params={"device": "bad"}).status_code == 404


def test_an_upload_cannot_redefine_a_device(server):
    def submit(threads):
        description = json.dumps({"backend": "cpu", "isa": "avx2", "threads": threads})
        cell = description.replace('"', '""')
        table = (
            f'device,op,m,n,k,kernel,time_ms,device_description\nfixed,matmul,1,1,1,k,1,"{cell}"'
        )
        return server.http.post("/v1/timings", content=table).status_code

    assert [submit(4), submit(4), submit(8)] == [200, 200, 422]


def test_a_submitted_model_answers_and_can_be_downloaded(server, model_file):
    assert server.http.post("/v1/models", content=model_file).json()["device"] == "trained"
    choices = [server.select(square(size), device="trained").json() for size in (31, 171)]
    assert [(c["kernel"], c["source"]) for c in choices] == [("slow", "model"), ("fast", "model")]
    card = {"device": "trained", "card": Model.from_bytes(model_file).card}
    assert card in server.http.get("/v1/models").json()["models"]
    assert server.http.get("/v1/models/download?device=trained").content == model_file


def test_a_damaged_model_is_refused(server, model_file):
    document = json.loads(gzip.decompress(model_file))
    document["rankers"]["matmul"]["slowdown"]["splits"] = "/38="  # A feature that does not exist.
    for data in (b"", model_file[:-20], gzip.compress(json.dumps(document).encode())):
        refusal = server.http.post("/v1/models", content=data)
        assert refusal.status_code == 422
        assert refusal.json()["error"].startswith("cannot read a model")


def test_selects_and_runs_are_counted_as_demand(server):
    problem = Matmul(7, 11, 13).to_dict()
    server.select(problem)
    server.select(problem, exact=True)
    server.select(problem, explain=True)
    server.http.post("/v1/select/batch", json={"problems": [problem] * 3})
    server.infer("matmul", a=np.ones((7, 13), np.float32), b=np.ones((13, 11), np.float32))

    def requests():
        rows = server.http.get("/v1/demand?device=cpu&limit=2000").json()["problems"]
        return sum(row["requests"] for row in rows if row["problem"] == problem)

    eventually(lambda: requests() >= 6)
    assert requests() == 6


def test_a_frequent_problem_stands_out_of_a_flood_in_bounded_memory(database, monkeypatch):
    monkeypatch.setattr(demand, "KEPT", 100)
    opened, tally, frequent = Database(database), Tally(), Matmul(1, 1, 1)
    for start in range(2, 50_000, 10_000):
        for m in range(start, start + 10_000):
            tally.add([Answer("d", frequent if m % 1000 < 2 else Matmul(m, 1, 1), "model")])
        assert len(tally) <= 2 * CAPACITY
        tally.save(tally.take(), lambda: opened)
    rows = demand.most_asked(opened, "d", 10**6)
    assert len(rows) <= 300
    assert rows[0].problem == frequent
    assert 50 <= rows[0].requests <= 100


def test_weights_come_back_as_they_were_stored(database):
    opened = Database(database)
    arrays = {"b": np.arange(6, dtype=np.uint16).view(BFLOAT16).reshape(2, 3), "bias": np.ones(3)}
    key = weights.add_weights(opened, arrays, lambda total: None)
    loaded = weights.load_weights(opened, key)
    assert {n: (a.dtype, a.tolist()) for n, a in loaded.items()} == {
        n: (a.dtype, a.tolist()) for n, a in arrays.items()
    }
    assert weights.add_weights(opened, arrays | {"b": arrays["b"].T}, lambda total: None) != key
    assert weights.remove_weights(opened, key)
    assert weights.load_weights(opened, key) is None
