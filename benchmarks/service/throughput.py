"""Decisions a second, beside an empty FastAPI route under the same uvicorn. Needs `wrk`.

With --against PYTHON, another installation's service takes turns with this one, and each uses its
shipped model.
"""

import argparse
import contextlib
import itertools
import json
import operator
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
from harness import (
    Connection,
    Server,
    new_shapes,
    print_header,
    print_row,
    report_target,
    tuned_service,
)

from kernelpick.selector.workloads.sampler import suite
from kernelpick.service.selecting.answers import CAPACITY

BATCH = 256
OF_EMPTY, OVER_RELEASE = 0.7, 5  # Targets for new shapes: alone, and in batches over version 0.1.0.
# After this many shapes they repeat. A worker remembers a quarter as many, so each is new again.
_SHAPES = 4 * CAPACITY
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


def requests_a_second(url: str, bodies: list[str], folder: Path, seconds: int) -> float:
    (folder / "script.lua").write_text(_SCRIPT)
    (folder / "bodies").write_text("\n".join(bodies))
    command = [
        "wrk",
        "-t1",
        "-c16",
        f"-d{seconds}",
        "--timeout=60s",
        "-s",
        "script.lua",
        url,
        "bodies",
    ]
    text = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in text or "Socket errors" in text:
        raise RuntimeError(text)
    return float(re.findall(r"Requests/sec: +([\d.]+)", text)[0])


def bodies_of(problems: list[Any], size: int) -> list[str]:
    if size == 1:
        return [json.dumps({"problem": problem}) for problem in problems]
    starts = range(0, len(problems) - size + 1, size)
    return [json.dumps({"problems": problems[start : start + size]}) for start in starts]


def loads_of(servers: dict[str, Server], baseline: str) -> dict[str, tuple[str, int]]:
    """Each load's URL, and the problems in one of its requests."""
    loads = {"empty": (baseline, 1)}
    for name, server in servers.items():
        loads[f"{name} select"] = f"{server.url}/v1/select", 1
        loads[f"{name} batches"] = f"{server.url}/v1/select/batch", BATCH
    return loads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", metavar="PYTHON")
    parser.add_argument("--only-new", action="store_true", help="leaves out the network layers")
    options = parser.parse_args()
    layers = [task.problem.to_dict() for task in suite() if task.problem.op in ("conv2d", "matmul")]
    shapes, streams = new_shapes(), {}
    if not options.only_new:
        streams[f"{len(layers):,} network layers"] = [layers, layers]
    # A load starts from its first body, so each takes another list than those just before it.
    streams["never the same shape"] = [list(itertools.islice(shapes, _SHAPES)) for _ in range(6)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.against:
            servers = {
                name: stack.enter_context(Server(folder / name, python=python, poll_s=1))
                for name, python in (("ours", sys.executable), ("theirs", options.against))
            }
        else:
            servers = {"ours": stack.enter_context(tuned_service())}
        loads = loads_of(servers, stack.enter_context(empty_server()))
        print_header("decisions a second", *loads)
        for stream, lists in streams.items():
            halves = {1: lists[::2], BATCH: lists[1::2]}
            bodies = {n: [bodies_of(each, n) for each in half] for n, half in halves.items()}
            rates: dict[str, list[float]] = {name: [] for name in loads}
            for turn in range(options.rounds):
                for name in sorted(loads, reverse=bool(turn % 2)):
                    url, size = loads[name]
                    sent = bodies[size][turn % len(bodies[size])]
                    rates[name].append(size * requests_a_second(url, sent, folder, options.seconds))
            print_row([stream, *(f"{statistics.median(each):,.0f}" for each in rates.values())])
    print()
    goals = [("ours select", "empty", OF_EMPTY)]
    goals += [("ours batches", "theirs batches", OVER_RELEASE)] * bool(options.against)
    met = True
    for ours, rival, target in goals:
        if not all(rates[rival]):
            raise SystemExit(f"{rival} got no answer in a whole round: raise --seconds")
        ratios = map(operator.truediv, rates[ours], rates[rival])
        met &= report_target(f"new shapes, {ours} over {rival}", ratios, target)
    sys.exit(not met)


if __name__ == "__main__":
    main()
