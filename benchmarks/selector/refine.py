"""What a short tune gains, by replay: one processor's timings refine another's shipped model.

python benchmarks/selector/refine.py [--problems 250] [--seeds 3]

A replayed tune sees only cheap problems, and only the kernels that its races would hold. Its model
is then scored on all the other problems that the shipped model has not seen, against every kernel
that was timed on them. Nothing is timed here.
"""

import argparse
import itertools
import random
import tempfile
from pathlib import Path

import numpy as np
import public

from kernelpick.kernels import registry
from kernelpick.kernels.constraints import DEFAULT
from kernelpick.selector.choosing.state import DeviceState
from kernelpick.selector.models import shipped
from kernelpick.selector.profiling.shortlist import Shortlister
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.records import Timings
from kernelpick.selector.training.answers import Answerer
from kernelpick.selector.training.dataset import datasets
from kernelpick.selector.training.promotion import refine
from kernelpick.selector.training.refinement import refinable

CHEAP_FLOPS = 5e8


def replayed(timings: Timings, base: DeviceState, count: int, seed: int) -> Timings:
    rng, shortlist, rows = random.Random(seed), Shortlister(base), {}
    order = sorted(timings.rows, key=lambda p: rng.random() * max(1, p.flops / CHEAP_FLOPS))
    for problem in order[:count]:
        kernels = [registry.kernel(row.kernel) for row in timings.rows[problem]]
        names = {kernel.name for kernel in shortlist(problem, kernels, 5)}
        rows[problem] = [row for row in timings.rows[problem] if row.kernel in names]
    return Timings(timings.device, rows, timings.networks)


def figures(models: DeviceState, test: Timings) -> tuple[float, float]:
    """The mean score, and the median error of the predicted time."""
    answer = Answerer(models)
    tests = [answer.test(data, DEFAULT) for data in datasets(test).values()]
    scores = np.concatenate([each.picks.scores for each in tests])
    return scores.mean(), np.nanmedian(np.concatenate([each.time_errors for each in tests]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=250)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    folder = Path(__file__).parents[2] / "training_data"
    recorded = [public.of_a_tune(path).current() for path in sorted(folder.glob("*.csv.xz"))]
    models = list(map(shipped.read_model, shipped.model_files()))
    print("| model of | refined for | tested | score | worst seed | error of the time |")
    print("| --- " * 6 + "|")
    for lender, timings in itertools.product(models, recorded):
        base = DeviceState(timings.device, model=lender)
        seen = next(each.rows for each in recorded if each.device.name == lender.device.name)
        new = {problem: rows for problem, rows in timings.rows.items() if problem not in seen}
        if len(new) < 2 * options.problems:
            continue
        results = []
        for seed in range(options.seeds):
            timed = replayed(
                Timings(timings.device, new, timings.networks), base, options.problems, seed
            )
            test = Timings(timings.device, {p: new[p] for p in new if p not in timed.rows})
            with tempfile.TemporaryDirectory() as home:
                outcome = refine(Store(Path(home, "db")), refinable(timed, base), base, base)
            after = base.led_by(outcome.model) if outcome.promoted else base
            results.append([*figures(base, test), *figures(after, test)])
        score, error, new_score, new_error = np.mean(results, axis=0)
        worst = min(result[2] - result[0] for result in results)
        print(
            f"| {lender.device.name} | {timings.device.name} | {len(test.rows):,} "
            f"| {score:.1%} to {new_score:.1%} | {100 * worst:+.1f} "
            f"| {error:.0%} to {new_error:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
