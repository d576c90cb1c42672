"""Layers, products and whole models, beside another installation such as the last release.

python benchmarks/regressions.py --against PYTHON [--seed N]

The layers and products are a sample of the suites' float32 problems. Each installation runs the
kernel that its shipped model picks. A gain is the other's time divided by ours.
"""

import argparse
import random
import sys

import timing
from installation import Installation, installation
from models.networks import NETWORKS
from turns import Turns

from kernelpick.kernels.operations import OPERATIONS
from kernelpick.selector.workloads.sampler import suite

TARGET = 0.98  # For each group's geometric mean.
SAMPLES = {"layers": ("conv2d", 48), "products": ("matmul", 24)}
FLOPS = 1e6, 4e9  # Below, a call is mostly Python. Above, the run would take too long.
TURNS = 5


def compare(title: str, sides: dict[str, Installation], prepare: str, subject: object) -> float:
    ours, theirs = (getattr(side, prepare)(subject) for side in sides.values())
    turns = Turns({name: side.ms for name, side in sides.items()}, TURNS)
    gain = turns.gain("ours", over="theirs")
    kernels = ours if ours == theirs else f"{ours}, was {theirs}"
    timing.print_row([title, turns.ms("ours"), turns.ms("theirs"), gain, kernels])
    return gain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="PYTHON", required=True)
    parser.add_argument("--seed", type=int, default=0, help="draws another sample")
    parser.add_argument("--only", choices=[*SAMPLES, "models"])
    options = parser.parse_args()
    rng, gains = random.Random(options.seed), {}
    problems = [task.problem for task in suite()]
    problems = [p for p in problems if p.dtype == "float32" and FLOPS[0] <= p.flops <= FLOPS[1]]
    with installation() as ours, installation(options.against) as theirs:
        sides = {"ours": ours, "theirs": theirs}
        timing.print_header("", "ours, ms", "theirs, ms", "gain", "kernel")
        for group, (op, count) in SAMPLES.items():
            sample = rng.sample([p for p in problems if p.op == op], count)
            if options.only in (None, group):
                gains[group] = [
                    compare(OPERATIONS[op].label(p), sides, "prepare_problem", p.to_dict())
                    for p in sample
                ]
        if options.only in (None, "models"):
            gains["models"] = [compare(name, sides, "prepare_network", name) for name in NETWORKS]
    print()
    met = [timing.report_target(group, values, TARGET) for group, values in gains.items()]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
