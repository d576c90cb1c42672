"""Kills profiling, import and promotion at random moments, and checks the store after each.

Each victim loops, and prints a line to acknowledge what it has stored.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter

from harness import Postgres, print_header, print_row

from kernelpick.kernels import registry
from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import Matmul
from kernelpick.selector.choosing.sources import own_model
from kernelpick.selector.models.model import Model
from kernelpick.selector.profiling.profiler import Progress, profile
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.records import Timings
from kernelpick.selector.training.promotion import retrain, submit
from kernelpick.selector.workloads.sampler import ProfilingTask

VICTIMS = ("profiling", "import", "promotion")
CPU = registry.backend("cpu").device()


def products(seed: int) -> list[ProfilingTask]:
    rng = random.Random(seed)
    return [ProfilingTask(Matmul(*(rng.randint(1, 200) for _ in "mnk"))) for _ in range(5000)]


def counted(store: Store, device: str) -> dict[str, int]:
    return {"timings": len(store.timings(device)), "models": len(store.models(device))}


def victim(kind: str, store: Store, seed: int) -> None:
    def acknowledge(device: str, **counts: int) -> None:
        print(json.dumps([device, counts]), flush=True)

    before = store.timings(CPU.name)
    if kind == "profiling":

        def report(progress: Progress) -> None:
            acknowledge(CPU.name, timings=len(before) + progress.timings)

        profile(store, CPU, products(seed), 1000, report)
    elif kind == "import":
        for number in itertools.count():
            copy = Timings(Device(f"copy of {len(before)}, {seed}-{number}"), before.rows)
            store.add([copy])
            acknowledge(copy.device.name, timings=len(copy))
    else:
        model = Model.from_bytes(store.model_data(store.models(CPU.name)[0].id))
        while True:
            submit(store, model)
            acknowledge(CPU.name, models=len(store.models(CPU.name)))


def kill_and_check(kind: str, location: str, seed: int) -> int:
    """Returns how many acknowledgements were checked."""
    command = [sys.executable, __file__, "--victim", kind, location, str(seed)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        lines = [process.stdout.readline()]
        time.sleep(random.Random(seed).uniform(0, 0.7))
        process.kill()
        lines += process.stdout.readlines()
    assert process.returncode == -9, "the victim ended by itself"
    store = Store(location)
    for device, counts in dict(map(json.loads, lines)).items():
        stored = counted(store, device)
        assert all(stored[name] >= count for name, count in counts.items()), "a write was lost"
    for name in store.devices():
        if name.startswith("copy of ") and f", {seed}-" in name:
            assert name.startswith(f"copy of {len(store.timings(name))},"), "half an import"
    with warnings.catch_warnings(action="error"):
        newest = own_model(store, CPU.name)
    active = [stored.version for stored in store.models(CPU.name) if stored.active]
    assert newest and newest[0] == active[0], "the newest model does not load"
    return len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="on each database")
    parser.add_argument("--victim", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.victim:
        kind, location, seed = options.victim
        return victim(kind, Store(location), int(seed))
    print_header("database", "during", "kills", "acknowledgements, all kept")
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        for name, location in (
            ("SQLite", f"sqlite:///{folder}/db"),
            ("PostgreSQL", postgres.new_database()),
        ):
            profile(Store(location), CPU, products(-1)[:25], 1000)
            assert retrain(Store(location), CPU.name).promoted
            kills, checked = Counter[str](), Counter[str]()
            for seed, kind in zip(range(options.kills), itertools.cycle(VICTIMS)):
                kills[kind] += 1
                checked[kind] += kill_and_check(kind, location, seed)
            for kind in kills:
                print_row([name, kind, kills[kind], checked[kind]])
    return None


if __name__ == "__main__":
    main()
