"""What a select costs, beside one row through XGBoost's Python API.

python benchmarks/selector/latency.py [--device NAME] [--against PYTHON]

It uses the device's model in force: on a fresh installation, the shipped one. With --against,
another installation takes turns with this one, and each uses its shipped model.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import timing
import xgboost
from installation import installation

from kernelpick.kernels import registry
from kernelpick.selector.models.features import feature_matrix
from kernelpick.selector.workloads.sampler import tasks

STEPS = {"make": "making a problem", "new": "select, new", "cached": "select, cached"}
OVER_XGBOOST = {"new": 10, "cached": 100}
OVER_RELEASE = 4  # For a new problem, over version 0.1.0.
ROUNDS, CALLS = 21, 300


def microseconds_a_row(booster: xgboost.Booster, rows: np.ndarray) -> float:
    start = time.perf_counter()
    for row in rows[:, None]:
        booster.inplace_predict(row)
    return (time.perf_counter() - start) / len(rows) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--against", metavar="PYTHON")
    options = parser.parse_args()
    drawn = (task.problem for task in tasks(registry.backend("cpu"), seed=99, op="conv2d"))
    first, *problems = itertools.islice(drawn, ROUNDS * CALLS + 1)
    rows = feature_matrix("conv2d", problems[:2000], 2)
    matrix = xgboost.DMatrix(rows, np.random.default_rng(0).random(len(rows)))
    booster = xgboost.train({"max_depth": 6, "eta": 0.01, "nthread": 1}, matrix, 800)
    pythons = {"ours": sys.executable} | ({"theirs": options.against} if options.against else {})
    times: dict[object, list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        sides = {}
        for name, python in pythons.items():
            sides[name] = stack.enter_context(installation(python, tuned=not options.against))
            source = sides[name].source(first.to_dict(), options.device)
            if source == "heuristic":
                sys.exit("The device has no model: run `kernelpick tune` first.")
            print(f"{name}: answered by the {source}")
        for turn in range(ROUNDS):
            times["XGBoost"].append(microseconds_a_row(booster, rows[:50]))
            batch = [problem.to_dict() for problem in problems[turn * CALLS : (turn + 1) * CALLS]]
            for name in sorted(sides, reverse=bool(turn % 2)):
                for step, microseconds in sides[name].selects(batch, options.device).items():
                    times[name, step].append(microseconds)
    median = {key: statistics.median(values) for key, values in times.items()}
    print(f"XGBoost's inplace_predict, 800 trees of depth 6, 1 thread: {median['XGBoost']:.0f} µs")
    timing.print_header("µs", *sides)
    for step, title in STEPS.items():
        timing.print_row([title, *(median[name, step] for name in sides)])
    print()
    goals = [(step, "XGBoost", "XGBoost", target) for step, target in OVER_XGBOOST.items()]
    if options.against:
        goals.append(("new", "theirs", ("theirs", "new"), OVER_RELEASE))
    met = True
    for step, rival, key, target in goals:
        gain = statistics.median(np.divide(times[key], times["ours", step]))
        verdict = "met" if gain >= target else "MISSED"
        print(f"{STEPS[step]}, over {rival}: {gain:.1f}x; target {target}x: {verdict}")
        met &= gain >= target
    sys.exit(not met)


if __name__ == "__main__":
    main()
