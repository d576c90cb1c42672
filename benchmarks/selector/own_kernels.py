"""Percent of the oracle on our own kernels, with whole families of networks held out.

python benchmarks/selector/own_kernels.py training_data/DEVICE.timings.csv.xz

The file is what `kernelpick export` writes after a tune. Nothing is timed here. Problems larger
than a tune ever draws are left out.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import public

from kernelpick.kernels import registry
from kernelpick.selector.store.files import read_timing_files
from kernelpick.selector.training.trainer import courses, train
from kernelpick.selector.workloads.sampler import suite

TARGETS = {"mean": 0.98, "p10": 0.94}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    timings = read_timing_files([parser.parse_args().timings]).collected()[0]
    most = registry.backend(timings.device.backend).profile_max_flops
    timings.rows = {p: rows for p, rows in timings.rows.items() if p.flops <= most}
    plan = courses(timings)
    model, layers = train(plan), {task.problem for task in suite()}
    real = [
        model.held_out[digest]
        for course in plan
        for problem, digest in zip(course.data.problems, course.data.digests, strict=True)
        if problem in layers
    ]
    card = model.card
    print(f"{card['tested']} problems; ceiling from timing noise {card['noise_ceiling']:.2%}")
    met = [public.check(name, card[name], target) for name, target in TARGETS.items()]
    print(f"The {len(real)} that are networks' own layers: mean {np.mean(real):.2%}, ", end="")
    print(f"p10 {np.quantile(real, 0.1):.2%}")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
