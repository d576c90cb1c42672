"""Selects over ever-new shapes, while models are swapped and PostgreSQL is restarted.

Each swap stores the model in force as a new version, which the service loads afresh.
"""

import argparse
import dataclasses
import itertools
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Connection, Postgres, Server, new_shapes, print_header, print_row, resident_mb

from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.store.database import Store

_STAGES = 20
_DOWN = (8, 10)  # The stages at which the database stops, and starts again.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    each, device = parser.parse_args().requests // _STAGES, Selector().device()
    if not (model := Selector().model()):
        raise SystemExit("there is no model to swap in: run `kernelpick tune` first")
    data = dataclasses.replace(model, device=device).to_bytes()
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        store = Store(url := postgres.new_database())
        store.add_model(device, data)
        with Server(Path(folder), db=url, poll_s=0.25) as server, ThreadPoolExecutor(1) as aside:
            connection, shapes, statuses = Connection(server.url), new_shapes(), Counter[int]()
            print_header("requests", "statuses", "reloads", "database up", "resident, MB")
            for stage in range(_STAGES):
                if stage in _DOWN:
                    event = aside.submit(postgres.stop if stage == _DOWN[0] else postgres.start)
                elif not _DOWN[0] < stage < _DOWN[1]:
                    event = aside.submit(store.add_model, device, data)
                for problem in itertools.islice(shapes, each):
                    statuses[connection.post("/v1/select", {"problem": problem})[0]] += 1
                event.result()
                gauges = (int(server.metric(name)) for name in ("reloads_total", "database_up"))
                print_row(
                    [statuses.total(), dict(statuses), *gauges, resident_mb(server.process.pid)]
                )
    if set(statuses) != {200}:
        raise SystemExit("a select failed")


if __name__ == "__main__":
    main()
