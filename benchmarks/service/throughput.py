"""Decisions a second, beside an empty FastAPI route under the same uvicorn. Needs `wrk`."""

import argparse
import contextlib
import itertools
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from harness import Connection, new_shapes, print_header, print_row, tuned_service

from kernelpick.selector.workloads.sampler import suite

BATCH = 256
_NEW = 30_000  # Shapes for a second of load: more than are answered in it.
_SCRIPT = """
local requests, next = {}, 0
function init(args)
  for body in io.lines(args[1]) do requests[#requests + 1] = wrk.format("POST", nil, nil, body) end
end
function request()
  next = next % #requests + 1
  return requests[next]
end
"""

empty = FastAPI()


@empty.post("/")
async def nothing() -> Response:
    return Response()


@contextlib.contextmanager
def empty_server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "throughput:empty",
            "--fd",
            str(listener.fileno()),
        ]
        command += [
            "--no-access-log",
            "--no-proxy-headers",
            "--no-server-header",
            "--log-level=error",
        ]
        process = subprocess.Popen(command, cwd=Path(__file__).parent, pass_fds=[listener.fileno()])
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            Connection(url).post("/", b"")
            yield url
        finally:
            process.terminate()
            process.wait()


def requests_a_second(url: str, bodies: list[Any], folder: Path, seconds: int) -> float:
    (folder / "script.lua").write_text(_SCRIPT)
    (folder / "bodies").write_text("\n".join(map(json.dumps, bodies)))
    command = ["wrk", "-t1", "-c16", f"-d{seconds}", "-s", "script.lua", url, "bodies"]
    text = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in text or "Socket errors" in text:
        raise RuntimeError(text)
    return float(re.findall(r"Requests/sec: +([\d.]+)", text)[0])


def bodies_of(problems: list[Any], batched: bool) -> list[Any]:
    if not batched:
        return [{"problem": problem} for problem in problems]
    starts = range(0, len(problems) - BATCH + 1, BATCH)
    return [{"problems": problems[start : start + BATCH]} for start in starts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    layers, new = [task.problem.to_dict() for task in suite()], new_shapes()
    streams = {
        f"{len(layers):,} network layers": lambda: layers,
        "never the same shape": lambda: list(itertools.islice(new, _NEW * options.seconds)),
    }
    with tempfile.TemporaryDirectory() as name, empty_server() as baseline, tuned_service() as ours:
        loads = [
            (baseline, False),
            (f"{ours.url}/v1/select", False),
            (f"{ours.url}/v1/select/batch", True),
        ]
        connection = Connection(ours.url)
        for url, batched in loads[1:]:
            for body in bodies_of(layers, batched):
                connection.post(url.removeprefix(ours.url), body)
        print_header("problems", "empty route", "select", "of empty", "batches", "of select")
        for stream, problems in streams.items():
            rounds = [
                [
                    requests_a_second(
                        url, bodies_of(problems(), batched), Path(name), options.seconds
                    )
                    for url, batched in loads
                ]
                for _ in range(options.rounds)
            ]
            bare, single, batch = map(statistics.median, zip(*rounds, strict=True))
            cells = [f"{bare:,.0f}", f"{single:,.0f}", f"{single / bare:.0%}"]
            print_row([stream, *cells, f"{BATCH * batch:,.0f}", f"{BATCH * batch / single:.1f}x"])


if __name__ == "__main__":
    main()
