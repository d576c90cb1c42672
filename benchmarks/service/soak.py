"""Selects over ever-new shapes, while models are swapped and PostgreSQL is restarted."""

import argparse
import itertools
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Connection, Postgres, Server, new_shapes, print_row, resident_mb

from kernelpick.kernels import registry
from kernelpick.selector.profiling.profiler import profile
from kernelpick.selector.store.database import Store
from kernelpick.selector.training.promotion import retrain
from kernelpick.selector.workloads.sampler import tasks

_STAGES = 20
_DOWN = (8, 10)  # The stages at which the database stops, and starts again.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    each, backend = parser.parse_args().requests // _STAGES, registry.backend("cpu")
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        url, device, models = postgres.new_database(), backend.device(), []
        store = Store(url)
        for seed in range(2):
            profile(store, device, tasks(backend, seed), 20)
            models.append(retrain(store, device.name).model.to_bytes())
        with Server(Path(folder), db=url, poll_s=0.25) as server, ThreadPoolExecutor(1) as aside:
            connection, shapes, statuses = Connection(server.url), new_shapes(), Counter[int]()
            print_row(["requests", "statuses", "reloads", "database up", "resident, MB"])
            for stage in range(_STAGES):
                if stage in _DOWN:
                    event = aside.submit(postgres.stop if stage == _DOWN[0] else postgres.start)
                elif not _DOWN[0] < stage < _DOWN[1]:
                    event = aside.submit(store.add_model, device, models[stage % 2])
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
