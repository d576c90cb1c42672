"""How long `kernelpick import` and `kernelpick train` take as a file grows.

python benchmarks/selector/scale.py FOLDER [--problems 20000 200000]

Beyond its 32,195 problems, the MI300X file is repeated on wider images. Those rows are load, not
measurements: they go to a temporary database under a made-up device.
"""

import dataclasses
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import public

from kernelpick.kernels.devices import Device
from kernelpick.selector.store.records import Timings
from kernelpick.selector.store.timings_csv import write_timings
from kernelpick.selector.text.tables import replacing

MOST_GROWTH = 1.2  # Of the time for each problem.


def load(source: Timings, count: int) -> Timings:
    real = random.Random(0).sample(list(source.rows.items()), len(source.rows))
    rows = {}
    for extra in itertools.count():
        for problem, timings in real:
            *outer, width = problem.input
            rows[dataclasses.replace(problem, input=(*outer, width + extra))] = timings
            if len(rows) == count:
                return Timings(Device("load"), rows)
    raise AssertionError


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gibibytes: float


def cost(home: str, *arguments: object) -> Cost:
    environment = os.environ | {"KERNELPICK_HOME": home, "KERNELPICK_DB": ""}
    command = [sys.executable, "-m", "kernelpick", *map(str, arguments)]
    start = time.perf_counter()
    child = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        raise SystemExit(f"{arguments[0]} failed")
    seconds = time.perf_counter() - start
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


def main() -> None:
    parser = public.parser(__doc__)
    parser.add_argument("--problems", type=int, nargs="+", default=[20_000, 200_000])
    options, totals = parser.parse_args(), []
    print("| problems | step | s | CPU, s | memory, GiB |\n" + "| --- " * 5 + "|")
    for count in options.problems:
        with tempfile.TemporaryDirectory() as home:
            with replacing(path := Path(home, "load.csv")) as file:
                write_timings(file, [load(public.timings(options.folder, "mi300x-train"), count)])
            totals.append(0.0)
            for step in (("import", path), ("train",)):
                its = cost(home, *step)
                totals[-1] += its.seconds
                figures = " | ".join(f"{figure:.1f}" for figure in its)
                print(f"| {count:,} | {step[0]} | {figures} |", flush=True)
    growth, size = totals[-1] / totals[0], options.problems[-1] / options.problems[0]
    print(f"{size:g} times the problems took {growth:.1f} times as long.")
    sys.exit(growth > MOST_GROWTH * size)


if __name__ == "__main__":
    main()
