"""Do choices hold inside a model, where each layer's weights come from memory?

Every likely kernel runs each layer that it can, in the running model, to find the best in
hindsight. Those are then timed again, in turns with the kernels that each way of choosing takes.

python benchmarks/models/choices.py [NETWORK…] [--batch N] [--tune SECONDS]
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import timing
import torch
from more_networks import build
from turns import Turns

import kernelpick as kp
from kernelpick.kernels.problems import Problem
from kernelpick.selector.choosing.dispatch import default_selector
from kernelpick.selector.profiling import in_model
from kernelpick.torch import _refining, optimize

Picks = dict[Problem, str]

MOST_EXCESS = 1.04  # Of the refined choices over the best.
_HOPELESS = 2  # A kernel predicted to take so many times the best's time is not tried.


def contenders(problem: Problem) -> list[str]:
    choice = default_selector().select(problem, vendor=False, explain=True)
    limit = _HOPELESS * choice.predicted_ms
    return [choice.kernel, *(name for name, ms in choice.alternatives if ms < limit)]


def selected(problems: list[Problem]) -> Picks:
    return {problem: contenders(problem)[0] for problem in problems}


def best_in_hindsight(model: in_model.RunningModel, problems: list[Problem]) -> Picks:
    fields = {problem: contenders(problem) for problem in problems}
    raced = in_model.race(model, fields, default_selector().device())
    winners = {p: min(rows, key=lambda row: row.time_ms).kernel for p, rows in raced.items()}
    return selected(problems) | winners


def compare(name: str, batch: int, seconds: float, folder: Path) -> float:
    """Prints a row, and returns the refined choices' time over the best."""
    start_afresh(folder / "refined")
    network, x = build(name, batch)
    torch.compiler.reset()
    fast = optimize(network, (x,))
    with kp.record() as workload:
        fast(x)
    model = _refining.TorchModel(partial(fast, x))
    problems = model.problems()
    ways = {"best": best_in_hindsight(model, problems), "untuned": selected(problems)}
    optimize(network, (x,), refine=True)
    ways["refined"] = selected(problems)
    start_afresh(folder / "tuned")
    kp.tune(workload, seconds)
    ways["tuned"] = selected(problems)

    def total_ms(timer: in_model.Timer) -> float:
        timer()  # The first call plans them, and later ones wake the threads.
        return sum(workload.counts[problem] * ms for problem, ms in timer().items())

    start_afresh(folder / "untuned")  # Where the model fuses the blocks that it fused at first.
    times = Turns({way: partial(total_ms, model.timer(ways[way])) for way in ways}, 21)
    excess = [times.gain("best", way) for way in ("untuned", "tuned", "refined")]
    timing.print_row([name, times.ms("best"), *(f"{each - 1:+.1%}" for each in excess)])
    return excess[-1]


def start_afresh(home: Path) -> None:
    os.environ["KERNELPICK_HOME"] = str(home)
    default_selector.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["resnet18", "mobilenet_v2", "bert"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tune", type=float, default=20, help="the profiler's seconds a network")
    options = parser.parse_args()
    timing.print_header("network", "best, ms", "untuned", "tuned", "refined")
    os.environ.pop("KERNELPICK_DB", None)
    with tempfile.TemporaryDirectory() as home, torch.no_grad():
        excess = [compare(n, options.batch, options.tune, Path(home, n)) for n in options.networks]
    raise SystemExit(max(excess) > MOST_EXCESS)


if __name__ == "__main__":
    main()
