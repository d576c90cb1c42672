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

import public

from kernelpick.kernels.devices import Device
from kernelpick.selector.store.records import Timings
from kernelpick.selector.store.timings_csv import write_timings
from kernelpick.selector.text.tables import replacing

TARGET_PROBLEMS, TARGET_S = 20_000, 40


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


def seconds(home: str, *arguments: object) -> float:
    environment = os.environ | {"KERNELPICK_HOME": home, "KERNELPICK_DB": ""}
    command = [sys.executable, "-m", "kernelpick", *map(str, arguments)]
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = public.parser(__doc__)
    parser.add_argument("--problems", type=int, nargs="+", default=[TARGET_PROBLEMS, 200_000])
    options, totals = parser.parse_args(), {}
    print("| problems | import, s | train, s | ms a problem |\n" + "| --- " * 4 + "|")
    for count in options.problems:
        with tempfile.TemporaryDirectory() as home:
            with replacing(path := Path(home, "load.csv")) as file:
                write_timings(file, [load(public.timings(options.folder, "mi300x-train"), count)])
            steps = seconds(home, "import", path), seconds(home, "train")
        totals[count] = sum(steps)
        print(f"| {count} | {steps[0]:.1f} | {steps[1]:.1f} | {1e3 * sum(steps) / count:.2f} |")
    if TARGET_PROBLEMS in totals:
        met = totals[TARGET_PROBLEMS] < TARGET_S
        print(f"{TARGET_PROBLEMS} problems in under {TARGET_S} s: {'met' if met else 'MISSED'}")
        sys.exit(not met)


if __name__ == "__main__":
    main()
