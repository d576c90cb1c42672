"""Workers, replicas, outages, crashes and shutdown."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
from servers import Server, eventually, output, read_if_alive, square, tensors, timings_csv

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="it looks into /proc")

TWO = np.full((1, 1), 2, np.float32)


def gone(pid):
    stat = read_if_alive(Path(f"/proc/{pid}/stat"))
    return not stat or stat.rpartition(") ")[2].startswith(("Z", "X"))


def refuses_connections(server):
    try:
        httpx.get(f"{server.url}/v2/health/live", trust_env=False)
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)
    return False


def test_metrics_and_the_log_tell_of_requests(server):
    def counts():
        return np.array(
            [
                server.metric("requests_total", route="/v1/select", status="200"),
                server.metric("requests_total", route="/v2/models/{model}", status="404"),
                server.metric("request_seconds_count", route="/v1/select"),
                server.metric("choices_total"),
                server.metric("runs_total"),
            ]
        )

    before = counts()
    server.select()
    server.select(device="a\nb")
    server.http.get("/v2/models/unheard-of")
    server.infer("matmul", a=TWO, b=TWO)
    assert (counts() - before).tolist() == [1, 1, 2, 2, 1]
    logged = server.events("request")[-2]
    assert (logged["path"], logged["status"]) == ("/v1/select", 422)
    assert "no device named 'a\\nb'" in logged["error"]


def test_a_stuck_run_holds_up_nothing_else_and_sigterm_drains_it(tmp_path):
    with Server(tmp_path) as server, ThreadPoolExecutor() as threads:
        with server.run_lock().held():
            run = threads.submit(server.infer, "matmul", a=TWO, b=TWO)
            (child,) = eventually(server.children)
            assert server.select().status_code == 200
            assert server.http.get("/v2/health/ready").status_code == 200
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: refuses_connections(server))
            assert not run.done()
        assert output(run.result()) == [[4]]
        assert server.process.wait() == 0
        assert gone(child)
        assert not list(tmp_path.glob("kernelpick-*/"))


def test_a_crash_in_a_run_costs_that_request_alone(server):
    server.infer("matmul", a=TWO, b=TWO)
    with ThreadPoolExecutor() as threads, server.run_lock().held():
        run = threads.submit(server.infer, "matmul", a=TWO, b=TWO)
        eventually(lambda: server.metric("queued_jobs", lane="runs"))
        while not run.done():
            for child in server.children():
                with contextlib.suppress(ProcessLookupError):  # The last round may have ended it.
                    os.kill(child, signal.SIGKILL)
            server.select()
    assert run.result().json()["error"] == "the job's process ended with status -9"
    assert output(server.infer("matmul", a=TWO, b=TWO)) == [[4]]


def test_every_worker_swaps_in_a_model_without_dropping_a_request(tmp_path, model_file):
    with Server(tmp_path, "--workers", "2") as server:
        server.http.post("/v1/timings", content=timings_csv("trained", [8]))
        eventually(lambda: len({event["pid"] for event in server.events("ready")}) == 2)

        def swapped():
            assert server.select().status_code == 200
            loads = [e for e in server.events("loaded") if e["device"] == e["model"] == "trained"]
            return len({event["pid"] for event in loads}) == 2

        with ThreadPoolExecutor() as threads:
            submitted = threads.submit(server.http.post, "/v1/models", content=model_file)
            eventually(swapped)
        assert submitted.result().json()["promoted"]
        before = server.metric("choices_total", source="model")
        for _ in range(30):
            body, fresh = {"problem": square(171), "device": "trained"}, {"connection": "close"}
            assert (
                server.http.post("/v1/select", json=body, headers=fresh).json()["kernel"] == "fast"
            )
        assert server.metric("choices_total", source="model") == before + 30
        family = [p for child in server.children() for p in (child, *server.children(child))]
        server.process.kill()
        eventually(lambda: all(map(gone, family)))


def test_replicas_share_through_postgresql_and_outlast_it(tmp_path, postgres, model_file):
    url = postgres.new_database()
    with Server(tmp_path / "one", db=url) as one:
        postgres.stop()
        with Server(tmp_path / "two", db=url) as two:
            assert two.select().status_code == 200
            postgres.start()
            one.http.post("/v1/models", content=model_file).raise_for_status()
            key = one.http.post("/v1/weights", json={"inputs": tensors(b=TWO)}).json()["id"]
            eventually(lambda: two.select(square(171), device="trained").is_success)
            assert output(two.infer("matmul", {"weights": key}, a=TWO)) == [[4]]

            postgres.stop()
            eventually(lambda: two.metric("database_up") == 0)
            assert two.select(square(173), device="trained").json()["kernel"] == "fast"
            assert output(two.infer("matmul", {"weights": key}, a=TWO)) == [[4]]
            assert two.http.get("/v2/health/ready").status_code == 200
            refusal = two.http.post("/v1/timings", content=timings_csv("late", [8]))
            assert (refusal.status_code, refusal.json()["error"]) == (
                503,
                "the database is not available",
            )

            postgres.start()
            assert two.http.post("/v1/timings", content=timings_csv("late", [8])).status_code == 200
            one.http.delete(f"/v1/weights/{key}").raise_for_status()
            eventually(lambda: two.infer("matmul", {"weights": key}, a=TWO).status_code == 404)
            eventually(lambda: '"m":173' in one.http.get("/v1/demand").text)
