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
_NEW = 100_000  # Several times what any cache holds, so that none of them is ever found there.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    layers = [task.problem.to_dict() for task in suite()]
    new = list(itertools.islice(new_shapes(), _NEW))
    with tempfile.TemporaryDirectory() as name, empty_server() as baseline:
        folder = Path(name)
        with tuned_service() as server:
            loads = {"empty route": (baseline, [{"problem": p} for p in layers], 1)}
            for stream, problems in (
                (f"{len(layers):,} network layers", layers),
                ("new shapes", new),
            ):
                starts = range(0, len(problems) - BATCH, BATCH)
                batches = [{"problems": problems[start : start + BATCH]} for start in starts]
                singles = [{"problem": problem} for problem in problems]
                loads[f"select, {stream}"] = f"{server.url}/v1/select", singles, 1
                loads[f"batches of {BATCH}, {stream}"] = (
                    f"{server.url}/v1/select/batch",
                    batches,
                    BATCH,
                )
            for url, bodies, _ in loads.values():
                requests_a_second(url, bodies, folder, 1)  # To warm up.
            rates: dict[str, list[float]] = {load: [] for load in loads}
            for _, (load, (url, bodies, size)) in itertools.product(
                range(options.rounds), loads.items()
            ):
                rates[load].append(size * requests_a_second(url, bodies, folder, options.seconds))
    print_header("load", "decisions a second", "of the empty route", "of select")
    medians = {load: statistics.median(values) for load, values in rates.items()}
    for load, rate in medians.items():
        single = medians.get(f"select, {load.partition(', ')[2]}")
        share = f"{rate / medians['empty route']:.0%}"
        print_row([load, f"{rate:,.0f}", share, f"{rate / single:.1f}x" if single else ""])


if __name__ == "__main__":
    main()
