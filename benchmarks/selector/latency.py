"""What a select costs, beside one row through XGBoost's Python API.

python benchmarks/selector/latency.py [--device NAME]

It uses the device's model in force: on a fresh installation, the shipped one.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xgboost

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.operations import problem_from_dict
from kernelpick.selector.models.features import feature_matrix
from kernelpick.selector.workloads.sampler import tasks

TARGETS = {"uncached": 10, "cached": 100}
ROUNDS, CALLS = 9, 300


def microseconds(call: Callable[[Any], object], arguments: Sequence[Any]) -> float:
    start = time.perf_counter()
    for argument in arguments:
        call(argument)
    return (time.perf_counter() - start) / len(arguments) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    device = parser.parse_args().device
    drawn = (task.problem for task in tasks(registry.backend("cpu"), seed=99))
    convs = itertools.islice((p for p in drawn if p.op == "conv2d"), ROUNDS * CALLS + 1)
    first, *problems = (problem_from_dict(p.to_dict()) for p in convs)  # With nothing cached.
    if kp.select(first, device).source == "heuristic":
        sys.exit("The device has no model: run `kernelpick tune` first.")
    rows = feature_matrix("conv2d", (problem_from_dict(p.to_dict()) for p in problems), 2)
    matrix = xgboost.DMatrix(rows, np.random.default_rng(0).random(len(rows)))
    booster = xgboost.train({"max_depth": 6, "eta": 0.01, "nthread": 1}, matrix, 800)
    times: dict[str, list[float]] = {"XGBoost": [], "uncached": [], "cached": []}
    for start in range(0, len(problems), CALLS):
        batch = slice(start, start + CALLS)
        times["XGBoost"].append(microseconds(booster.inplace_predict, rows[batch, None]))
        for kind in TARGETS:
            times[kind].append(microseconds(lambda p: kp.select(p, device), problems[batch]))
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"XGBoost's inplace_predict, 800 trees of depth 6, 1 thread: {medians['XGBoost']:.0f} µs")
    ratios = {kind: medians["XGBoost"] / medians[kind] for kind in TARGETS}
    for kind, target in TARGETS.items():
        verdict = f"target {target}x: {'met' if ratios[kind] >= target else 'MISSED'}"
        print(f"kp.select, {kind}: {medians[kind]:.2f} µs, {ratios[kind]:.1f}x faster; {verdict}")
    sys.exit(any(ratios[kind] < target for kind, target in TARGETS.items()))


if __name__ == "__main__":
    main()
