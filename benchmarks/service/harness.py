"""What the service's benchmarks share. They start their servers as the tests do."""

import contextlib
import http.client
import itertools
import json
import random
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelpick.selector.store.location import default_location

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests"), str(ROOT / "benchmarks")]

from postgres import Postgres  # noqa: E402
from servers import Server, eventually  # noqa: E402
from timing import print_header, print_row, report_target  # noqa: E402

__all__ = [
    "Connection",
    "Postgres",
    "Server",
    "eventually",
    "new_shapes",
    "print_header",
    "print_row",
    "report_target",
    "resident_mb",
    "tuned_service",
]


@contextlib.contextmanager
def tuned_service(*arguments: str) -> Iterator[Server]:
    """A service with default settings, on a copy of what `kernelpick tune` has stored here."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(location := default_location(), Path) and location.exists():
            with contextlib.closing(sqlite3.connect(location)) as original:
                original.execute("VACUUM INTO ?", [f"{folder}/kernelpick.db"])
        with Server(Path(folder), *arguments, poll_s=1) as server:
            print(
                "a new shape is answered by:", server.select(next(new_shapes(1))).json()["source"]
            )
            yield server


def new_shapes(seed: int = 0) -> Iterator[dict[str, Any]]:
    """Layers of ResNet at resolutions and batch sizes that never repeat."""
    rng = random.Random(seed)
    sizes = list(itertools.product(range(7, 400), range(7, 400), (1, 2, 4, 8)))
    rng.shuffle(sizes)
    for height, width, batch in sizes:
        c, k, r = rng.choice((64, 128, 256)), rng.choice((64, 128, 256)), rng.choice((1, 3))
        shapes = {"input": [batch, c, height, width], "weight": [k, c, r, r]}
        yield {"op": "conv2d", **shapes, "padding": r // 2, "layout": "nhwc"}


class Connection:
    """One kept-alive connection, with less overhead than httpx has."""

    def __init__(self, url: str) -> None:
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"))

    def post(
        self, path: str, body: Any, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._connection.request("POST", path, data, headers or {})
        response = self._connection.getresponse()
        return response.status, response.read()


def resident_mb(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024
