"""Keys and limits."""

import gzip
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from servers import LAYER, Server, eventually, tensors, timings_csv

from kernelpick import Matmul
from kernelpick.kernels.devices import Device
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.records import Timing, Timings
from kernelpick.service.capacity import limited_store
from kernelpick.service.http.middleware import OPEN
from kernelpick.service.settings import Settings

ONE = np.ones((1, 1), np.float32)
LIMITS = {
    "max_body_bytes": 200_000,
    "max_batch": 3,
    "max_tensor_bytes": 100_000,
    "max_output_bytes": 50_000,
    "max_flops": 1_000_000,
    "max_weights_bytes": 10_000,
    "max_queue": 2,
    "max_devices": 2,
    "max_models_bytes": 100,
}


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    home = tmp_path_factory.mktemp("strict")
    with Server(home, api_key="old, new", select_key="reader", **LIMITS) as server:
        server.http.headers["authorization"] = "Bearer new"
        yield server


def zeros(*shape):
    return np.zeros(shape, np.float32)


def begin_request(server, path, length):
    """A connection on which a request's head is sent, but not its body."""
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nX-API-Key: new\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode())
    return connection


def test_a_port_in_use_is_one_line(server):
    command = [
        sys.executable,
        "-m",
        "kernelpick",
        "serve",
        "--port",
        str(server.http.base_url.port),
    ]
    environment = os.environ | {"KERNELPICK_HOME": str(server.home)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith(": Address already in use\n")
    assert result.stderr.count("\n") == 1


def test_every_route_checks_its_key(strict):
    paths = strict.http.get("/openapi.json").json()["paths"]
    assert len(paths) > 15
    for path, methods in paths.items():
        for method in methods:
            url = path.format(model="matmul", id="0")
            statuses = [
                strict.http.request(method, url, headers={"authorization": key}).status_code
                for key in ("", "Bearer wrong", "Bearer reader", "bearer old")
            ]
            refused = [status if status in (401, 403) else None for status in statuses]
            reads = method == "get" or path.startswith("/v1/select")
            expected = [None] * 4 if path in OPEN else [401, 401, None if reads else 403, None]
            assert refused == expected, f"{method} {path}"
    assert not any("wrong" in json.dumps(event) for event in strict.events("request"))


def test_without_keys_a_foreign_web_page_is_refused(server):
    def status(origin):
        return server.http.post("/v1/select", json={"problem": LAYER}, headers={"origin": origin})

    assert [status(o).status_code for o in ("http://site.example", "null", server.url)] == [
        403,
        403,
        200,
    ]


@pytest.mark.parametrize("path", ["/v1/select", "/v1/select/batch", "/v2/models/matmul/infer"])
def test_a_large_body_is_refused_before_it_is_sent(strict, path):
    with begin_request(strict, path, 10**12) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert strict.http.post(path, content=iter([b" " * 50_000] * 5)).status_code == 413


def test_a_body_is_limited_once_unpacked(strict):
    body, headers = gzip.compress(b" " * 10**7), {"content-encoding": "gzip"}
    assert strict.http.post("/v1/timings", content=body, headers=headers).status_code == 413


def test_the_batch_is_limited(strict):
    statuses = [
        strict.http.post("/v1/select/batch", json={"problems": [LAYER] * n}) for n in (3, 4)
    ]
    assert [response.status_code for response in statuses] == [200, 413]


@pytest.mark.parametrize(
    ("op", "parameters", "arrays", "status", "limit"),
    [
        (
            "conv2d",
            {"padding": 10**5},
            {"x": zeros(1, 1, 1, 1), "weight": zeros(1, 1, 1, 1)},
            413,
            "OUTPUT",
        ),
        ("matmul", {}, {"a": zeros(1000, 0), "b": zeros(0, 1000)}, 413, "OUTPUT"),
        ("matmul", {}, {"a": zeros(50, 1), "b": zeros(1, 50)}, 413, "OUTPUT"),
        ("matmul", {}, {"a": zeros(0, 10**9), "b": ONE}, 413, "TENSOR"),
        ("matmul", {}, {"a": zeros(20, 1, 1, 100), "b": zeros(20, 100, 1)}, 413, "TENSOR"),
        ("conv2d", {}, {"x": zeros(1, 1, 80, 80), "weight": zeros(1, 1, 40, 40)}, 422, "FLOPS"),
    ],
)
def test_a_run_past_a_limit_is_refused(strict, op, parameters, arrays, status, limit):
    response = strict.infer(op, parameters, **arrays)
    assert response.status_code == status
    assert f"KERNELPICK_MAX_{limit}" in response.json()["error"]


def test_binary_output_is_charged_less_than_json(strict):
    response = strict.infer("matmul", {"binary_data_output": True}, a=zeros(50, 1), b=zeros(1, 50))
    assert response.content[int(response.headers["inference-header-content-length"]) :] == bytes(
        10_000
    )


def test_stored_weights_are_limited(strict):
    def store(value):
        return strict.http.post("/v1/weights", json={"inputs": tensors(b=value * ONE)})

    assert [store(value).status_code for value in (1, 2, 3, 1)] == [200, 200, 413, 200]
    strict.http.delete(f"/v1/weights/{store(1).json()['id']}")
    assert store(3).status_code == 200


def test_an_uploaded_model_is_held_to_the_limit(strict, model_file):
    refusal = strict.http.post("/v1/models", content=model_file)
    assert refusal.status_code == 413
    assert "KERNELPICK_MAX_MODELS_BYTES" in refusal.json()["error"]


def test_stored_devices_are_limited(strict):
    posted = [strict.http.post("/v1/timings", content=timings_csv(name, [8])) for name in "abca"]
    assert [response.status_code for response in posted] == [200, 200, 413, 200]


def test_stored_timings_are_limited_in_total(tmp_path):
    with Server(tmp_path, max_timings=10) as server:

        def post(table, **query):
            return server.http.post("/v1/timings", content=table, params=query)

        assert post(timings_csv("a", [1, 2, 3])).json()["added"] == 6
        refusal = post(timings_csv("b", [1, 2, 3]))
        assert (refusal.status_code, refusal.json()["error"]) == (
            413,
            "cannot bring the database to 12 timings: the limit, KERNELPICK_MAX_TIMINGS, is 10",
        )
        for column in ("failure", "network"):
            long = f"device,op,m,n,k,kernel,time_ms,{column}\nb,matmul,9,9,9,k,1,{'x' * 5000}"
            assert post(long).status_code in (413, 422)
        assert Store(next(tmp_path.glob("*.db"))).problem_counts() == {"a": 3}
        assert post(timings_csv("a", [1, 2, 3, 4, 5])).json()["added"] == 4
        assert post(timings_csv("a", [5], "slow"), replace=True).status_code == 200


@pytest.mark.parametrize("limit", ["max_timings", "max_models_bytes"])
def test_of_writers_that_race_for_the_last_room_one_gets_it(database, monkeypatch, limit):
    monkeypatch.setenv(
        "KERNELPICK_DB", database if "://" in str(database) else f"sqlite:///{database}"
    )
    stores = [limited_store(Settings(**{limit: 5}), limit) for _ in range(3)]

    def write(store):
        device = Device(f"d{stores.index(store)}")
        if limit == "max_models_bytes":
            return store.add_model(device, b"123")
        return store.add([Timings(device, {Matmul(1, 1, 1): [Timing(k, 1, 1.0) for k in "abc"]})])

    with ThreadPoolExecutor(3) as threads:
        errors = [future.exception() for future in [threads.submit(write, s) for s in stores]]
    assert sorted(error.status if error else 200 for error in errors) == [200, 413, 413]
    assert len(stores[0].devices()) == 1


def test_a_full_queue_refuses_runs_but_not_selects(strict):
    path = "/v2/models/matmul/infer"
    with begin_request(strict, path, 100), begin_request(strict, path, 100):
        eventually(lambda: strict.metric("queued_jobs", lane="runs") == 2)
        refusal = strict.infer("matmul", a=ONE, b=ONE)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert strict.select().status_code == 200
    eventually(lambda: strict.metric("queued_jobs", lane="runs") == 0)
    assert strict.infer("matmul", a=ONE, b=ONE).status_code == 200
