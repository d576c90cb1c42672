"""Which family wins where, and how often each kernel comes within 3% of winning.

python benchmarks/cpu/winners.py TIMINGS.csv.xz PICTURE.png
"""

import argparse
import math
from collections import Counter, defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

from kernelpick.kernels import registry
from kernelpick.kernels.constraints import DEFAULT
from kernelpick.kernels.operations import Conv2d
from kernelpick.kernels.problems import Problem
from kernelpick.selector.store.files import read_timing_files
from kernelpick.selector.store.records import times_of

AXES = {
    "conv2d": ("Convolutions", "output pixels, N·H·W", "terms of a sum, C/groups·R·S"),
    "matmul": ("Products", "rows of all results, batch·m", "size of b, √(n·k)"),
}


def place(problem: Problem) -> tuple[float, float]:
    if isinstance(problem, Conv2d):
        return math.prod(problem.unpooled) / problem.weight[0], problem.depth
    return problem.batch * problem.m, math.sqrt(problem.n * problem.k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    timings = read_timing_files([options.timings]).collected()[0]
    kernels, wins, close = registry.kernels_of("cpu"), Counter(), Counter()
    points = {op: defaultdict(list) for op in AXES}
    for problem, rows in timings.rows.items():
        times = times_of(rows)
        allowed = [
            k
            for k in kernels
            if k.name in times and not DEFAULT.exclusion(k, problem, timings.device)
        ]
        winner = min(allowed, key=lambda kernel: times[kernel.name])
        wins[winner] += 1
        close.update(k for k in allowed if times[k.name] <= 1.03 * times[winner.name])
        if problem.op in AXES:
            points[problem.op][winner.family].append(place(problem))
    print("| kernel | wins | within 3% |\n| --- | --- | --- |")
    for kernel in kernels:
        print(f"| {kernel.name} | {wins[kernel]} | {close[kernel]} |")

    figure, panels = plt.subplots(1, 2, figsize=(12, 5.4), layout="constrained")
    for panel, (op, (title, across, up)) in zip(panels, AXES.items(), strict=True):
        for family, spots in sorted(points[op].items(), key=lambda item: -len(item[1])):
            style = {"color": "black", "marker": "x"} if family == "vendor" else {"alpha": 0.7}
            panel.scatter(
                *zip(*spots, strict=True), s=16, label=f"{family} ({len(spots)})", **style
            )
        panel.set(title=title, xlabel=across, ylabel=up, xscale="log", yscale="log")
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=3, frameon=False)
    figure.suptitle(f"The fastest family on {timings.device.name}")
    figure.savefig(options.picture, dpi=90)


if __name__ == "__main__":
    main()
