"""The latency of a select on an idle machine, and while kernel runs saturate it."""

import argparse
import json
import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from harness import Connection, eventually, new_shapes, print_header, print_row, tuned_service

from kernelpick.selector.profiling.contention import free_cpus

_PAUSE_S = 0.001
_CLIENTS = 3
# Name: the shapes of x and of the weight, and whether they travel in binary.
RUNS = {
    "large runs, binary": ((8, 256, 28, 28), (512, 256, 7, 7), True),
    "ResNet layers, binary": ((1, 64, 56, 56), (64, 64, 3, 3), True),
    "ResNet layers, JSON": ((1, 64, 56, 56), (64, 64, 3, 3), False),
}


def inference(
    x: tuple[int, ...], weight: tuple[int, ...], binary: bool
) -> tuple[bytes, dict[str, str]]:
    rng, inputs, data = np.random.default_rng(0), [], b""
    for name, shape in (("x", x), ("weight", weight)):
        values = rng.standard_normal(shape, np.float32)
        data += values.tobytes() if binary else b""
        sized = {"parameters": {"binary_data_size": values.nbytes}}
        content = sized if binary else {"data": values.ravel().tolist()}
        inputs.append({"name": name, "shape": shape, "datatype": "FP32", **content})
    parameters = {"padding": "same", "binary_data_output": binary}
    head = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    return head + data, {"Inference-Header-Content-Length": str(len(head))}


def keep_running(url: str, run: str) -> None:
    connection, request = Connection(url), inference(*RUNS[run])
    while True:
        status, body = connection.post("/v2/models/conv2d/infer", *request)
        assert status == 200, body


def latencies_ms(url: str, shapes: Iterator[Any], seconds: float) -> list[float]:
    connection, times, end = Connection(url), [], time.monotonic() + seconds
    while time.monotonic() < end:
        body = json.dumps({"problem": next(shapes)}).encode()
        start = time.perf_counter()
        status, _ = connection.post("/v1/select", body)
        times.append((time.perf_counter() - start) * 1e3)
        assert status == 200
        time.sleep(_PAUSE_S)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    seconds, shapes = parser.parse_args().seconds, new_shapes()
    print_header("beside", "runs a second", "CPUs idle", "p50, ms", "p99, ms", "of the idle p99")
    with tuned_service() as server:
        latencies_ms(server.url, shapes, 0.5)
        idle = None
        for run in (None, *RUNS):
            clients = [
                multiprocessing.Process(target=keep_running, args=(server.url, run), daemon=True)
                for _ in range(_CLIENTS if run else 0)
            ]
            enough = server.metric("runs_total") + len(clients)
            for client in clients:
                client.start()
            eventually(lambda enough=enough: server.metric("runs_total") >= enough)
            free, before = free_cpus(), server.metric("runs_total")
            p50, p99 = np.percentile(latencies_ms(server.url, shapes, seconds), (50, 99))
            rate, idle = (server.metric("runs_total") - before) / seconds, idle or p99
            for client in clients:
                client.kill()
            print_row([run or "nothing", rate, free, p50, p99, f"{p99 / idle:.1f}x"])


if __name__ == "__main__":
    main()
