"""Times the networks' own layers of a timings file again, for own_kernels.py to score against.

python benchmarks/selector/retime.py training_data/DEVICE.timings.csv.xz again.csv [--budget 100]
"""

import argparse
import random
import tempfile
from pathlib import Path

import public

from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.profiling.profiler import profile
from kernelpick.selector.store.timings_csv import write_timings
from kernelpick.selector.text.tables import replacing
from kernelpick.selector.workloads.sampler import suite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--budget", type=float, default=100)
    options = parser.parse_args()
    timings = public.of_a_tune(options.timings)
    layers = [task for task in suite() if task.problem in timings.rows]
    random.Random(0).shuffle(layers)
    with tempfile.TemporaryDirectory() as home, replacing(options.output) as file:
        selector = Selector(Path(home, "kernelpick.db"))
        if selector.device() != timings.device:
            raise SystemExit(f"This is not {timings.device.name}.")
        progress = profile(selector.store(), timings.device, layers, options.budget)
        write_timings(file, [selector.store().timings(timings.device.name)])
    print(f"Timed {progress.problems} of {len(layers)} layers.")


if __name__ == "__main__":
    main()
