"""What a few hundred timed problems buy on a new GPU, by replaying its training file.

python benchmarks/selector/new_device.py FOLDER [--budgets 125 250 500] [--seeds 3]

The other devices that have a training file are known, less every layer of the test file.
"""

import sys
from pathlib import Path

import numpy as np
import public

from kernelpick.selector.training.replay import replay
from kernelpick.selector.training.trainer import TrainingSet, in_parallel, without

TARGETS = {"mi300x": 0.95, "gfx1030": 0.93}
TARGET_BUDGET = 500
METHODS = ("random, from scratch", "random, with other devices", "chosen, with other devices")


def trials(folder: Path, name: str, budget: int, seeds: int) -> np.ndarray:
    """Scores by seed and method."""
    data, test = public.dataset(folder, f"{name}-train"), public.timings(folder, f"{name}-test")
    held_out = public.dataset(folder, f"{name}-test")
    known = (other for other in public.names(folder, "*-train") if other != name)
    others = [without(public.dataset(folder, f"{other}-train"), held_out) for other in known]

    def trial(seed: int) -> list[float]:
        drawn = data[np.random.default_rng(seed).permutation(len(data))[:budget]]
        helped = TrainingSet(drawn, others)
        *_, chosen = replay(data, budget, helped.sources(), seed)
        training_sets = TrainingSet(drawn), helped, TrainingSet(data[chosen], others)
        return [public.scores(training_set.fit(), test)[0] for training_set in training_sets]

    return np.array(in_parallel(trial, range(seeds)))


def main() -> None:
    parser = public.parser(__doc__)
    parser.add_argument("--budgets", type=int, nargs="+", default=[125, 250, TARGET_BUDGET])
    parser.add_argument("--seeds", type=int, default=3)
    options, results = parser.parse_args(), {}
    print("| device | problems | " + " | ".join(METHODS) + " |\n" + "| --- " * 5 + "|")
    for name in public.names(options.folder, "*-test"):
        for budget in options.budgets:
            scores = results[name, budget] = trials(options.folder, name, budget, options.seeds)
            cells = (f"{s.mean():.1%} ({s.min():.1%} to {s.max():.1%})" for s in scores.T)
            print(f"| {name} | {budget} | {' | '.join(cells)} |", flush=True)
    met = [
        public.check(f"{name}, {budget} problems", scores[:, -1].mean(), TARGETS.get(name))
        for (name, budget), scores in results.items()
        if budget == TARGET_BUDGET
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
