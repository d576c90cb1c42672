"""A skewed stream of new shapes against `serve --learn`: its share of the oracle over time.

The oracle is timed afterwards, apart from the timings that the service took, so noise counts
against the service.
"""

import argparse
import itertools
import json
import math
import time

import numpy as np
from harness import Connection, print_header, print_row, tuned_service

from kernelpick.kernels import registry
from kernelpick.kernels.constraints import DEFAULT
from kernelpick.kernels.problems import Problem
from kernelpick.selector.profiling.measure import contenders
from kernelpick.selector.profiling.race import standings
from kernelpick.selector.profiling.worker import Worker
from kernelpick.selector.store.records import times_of
from kernelpick.selector.workloads.sampler import suite, tasks

BACKEND = registry.backend("cpu")
_REQUESTS = 200  # In each second.
_LARGEST_FLOPS = 1e9
_RACES = 5


def oracle(problem: Problem, chosen: set[str], worker: Worker) -> dict[str, float]:
    """Each kernel's time over several races, in which the chosen ones always run."""
    device = BACKEND.device()
    usable = [
        k
        for k in BACKEND.kernels()
        if not k.missing() and not DEFAULT.exclusion(k, problem, device)
    ]
    kernels = contenders(problem, device, usable)
    kernels += [kernel for kernel in map(registry.kernel, chosen) if kernel not in kernels]
    repeats: dict[str, dict[int, float]] = {}
    for turn in range(_RACES):
        for name, ms in times_of(worker.measure(problem, kernels, 60, math.inf)).items():
            repeats.setdefault(name, {})[turn] = ms
        times = standings(repeats)
        limit = 1.3 * min(times.values())
        kernels = [k for k in kernels if k.name in chosen or times[k.name] < limit]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=50)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--seed", type=int, default=2024)
    options = parser.parse_args()
    known = {task.problem for task in suite()}
    stream = (task.problem for task in tasks(BACKEND, options.seed))
    unseen = (p for p in stream if p not in known and p.flops < _LARGEST_FLOPS)
    problems = list(itertools.islice(unseen, options.shapes))
    weights = 1 / np.arange(1, len(problems) + 1)  # Zipf's law.
    rng, seconds = np.random.default_rng(options.seed), []
    with tuned_service("--learn") as server:
        connection = Connection(server.url)
        for _ in range(options.seconds + 1):
            drawn = rng.choice(len(problems), _REQUESTS, p=weights / weights.sum())
            body = {"problems": [problems[index].to_dict() for index in drawn]}
            choices = json.loads(connection.post("/v1/select/batch", body)[1])["choices"]
            seconds.append(list(zip(drawn, choices, strict=True)))
            time.sleep(1)
        for outcome in ("kept", "discarded"):
            print(outcome, int(server.metric("learned_problems_total", outcome=outcome)))
        for event in server.events("trained"):
            print("trained:", event["reason"])
    with Worker(BACKEND.device()) as worker:
        asked = list(itertools.chain(*seconds))
        times = {
            index: oracle(problems[index], {c["kernel"] for i, c in asked if i == index}, worker)
            for index in {index for index, _ in asked}
        }
    print_header("second", "answered from measurements", "of the oracle", "by total time")
    for second in range(0, len(seconds), max(1, options.seconds // 6)):
        answers = seconds[second]
        measured = np.mean([choice["source"] == "measured" for _, choice in answers])
        best = np.array([min(times[index].values()) for index, _ in answers])
        taken = np.array([times[index][choice["kernel"]] for index, choice in answers])
        scores = np.mean(best / taken), best.sum() / taken.sum()
        print_row([second, f"{measured:.0%}", *(f"{score:.1%}" for score in scores)])


if __name__ == "__main__":
    main()
