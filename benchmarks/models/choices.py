"""Do choices hold inside a model, where each layer's weights come from memory?

Every kernel runs each layer that it can, in the running model. The table gives the layers' total
time with the best of them, and with the kernels that four ways of choosing would take. The best are
found in one pass, and all are scored on a second, so that a lucky time counts for none of them.

python benchmarks/models/choices.py [NETWORK…] [--batch N] [--tune SECONDS]
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import timing
import torch
from more_networks import build
from torch import nn

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.problems import Problem
from kernelpick.selector.choosing.choice import Choice
from kernelpick.selector.choosing.dispatch import default_selector
from kernelpick.torch import _choosing, optimize
from kernelpick.torch._explain import time_steps
from kernelpick.torch._steps import Step

Times = dict[Problem, dict[str, float]]
MOST_EXCESS = 1.04  # Of the refined choices over the best.
_HOPELESS = 2  # A kernel predicted to take so many times the best's time is not tried.


def contenders(problem: Problem) -> list[str]:
    choice = kp.select(problem)
    limit = _HOPELESS * choice.predicted_ms
    others = (other.kernel for other in choice.alternatives if other.predicted_ms < limit)
    return [name for name in (choice.kernel, *others) if "numpy" not in name]


def in_model(model: nn.Module, run: Callable[[], object], problems: list[Problem]) -> list[Times]:
    """Each kernel's time for all layers of a problem: as the model runs, and called in a loop."""
    kernels = {problem: contenders(problem) for problem in problems}
    tables: list[Times] = [defaultdict(dict), defaultdict(dict)]
    for turn in range(max(map(len, kernels.values()))):

        def forced(problem: Problem, *_: object, turn: int = turn) -> _choosing.Pick:
            name = kernels[problem][turn if turn < len(kernels[problem]) else 0]
            return _choosing.Pick(registry.kernel(name), Choice(name, "pinned", None, (), ""))

        torch.autograd.graph.increment_version(model.parameters())  # So every layer is replanned.
        with mock.patch.object(_choosing, "choose", forced):
            run(), run()
        once = time_steps(run, Step.__call__)
        thrice = time_steps(run, lambda step, *operands: [step(*operands) for _ in range(3)][-1])
        looped = {step: (thrice[step] - ms) / 2 for step, ms in once.items()}
        for table, times in zip(tables, (once, looped), strict=True):
            totals: dict[tuple[Problem, str], float] = defaultdict(float)
            for step, ms in times.items():
                if step.prepared and (plan := step.prepared.plan):
                    totals[plan.problem, plan.kernel] += ms
            for (problem, kernel), ms in totals.items():
                table[problem].setdefault(kernel, ms)
    return tables


def selected(problems: list[Problem]) -> dict[Problem, str]:
    return {problem: contenders(problem)[0] for problem in problems}


def fastest(times: Times) -> dict[Problem, str]:
    return {problem: min(row, key=row.__getitem__) for problem, row in times.items()}


def start_afresh(home: Path) -> None:
    os.environ["KERNELPICK_HOME"] = str(home)
    default_selector.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["resnet18", "mobilenet_v2", "bert"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tune", type=float, default=20, help="the profiler's seconds a network")
    options = parser.parse_args()
    timing.print_header("network", "best, ms", "selector", "tuned", "refined", "by a warm loop")
    missed = False
    with tempfile.TemporaryDirectory() as home, torch.no_grad():
        os.environ.pop("KERNELPICK_DB", None)
        for name in options.networks:
            start_afresh(Path(home, name, "refined"))
            model, x = build(name, options.batch)
            fast = optimize(model, (x,))
            with kp.record() as workload:
                fast(x)
            problems = list(workload.counts)
            untuned = selected(problems)
            (first, warm), (real, _) = (in_model(model, partial(fast, x), problems) for _ in "12")
            torch.compiler.reset()
            optimize(model, (x,), refine=True)
            refined = selected(problems)
            start_afresh(Path(home, name, "tuned"))
            kp.tune(workload, options.tune)
            best, *others = (
                sum(real[p].get(picks[p], max(real[p].values())) for p in problems)
                for picks in (fastest(first), untuned, selected(problems), refined, fastest(warm))
            )
            timing.print_row([name, best, *(f"{ms / best - 1:+.1%}" for ms in others)])
            missed |= others[2] > MOST_EXCESS * best
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
