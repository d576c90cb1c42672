"""Percent of the oracle on our own kernels, with whole families of networks held out.

python benchmarks/selector/own_kernels.py training_data/DEVICE.timings.csv.xz [--again again.csv]

The file is what `kernelpick export` writes after a tune. Nothing is timed here. As in `kernelpick
ship`, the other processors' timings in training_data/ are pooled with it.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import public

from kernelpick.kernels.problems import Problem
from kernelpick.selector.models import shipped
from kernelpick.selector.training.dataset import Dataset, datasets
from kernelpick.selector.training.scoring import Picks, splits
from kernelpick.selector.training.trainer import in_parallel, training_sets
from kernelpick.selector.workloads.sampler import suite

TARGET_MEAN, TARGET_P10 = 0.98, 0.94


def named(parts: list[Picks]) -> dict[Problem, str]:
    return {
        problem: part.data.kernels[column]
        for part in parts
        for problem, column in zip(part.data.problems, part.columns[:, 0], strict=True)
    }


def report(title: str, picks: dict[Problem, str], against: list[Dataset]) -> np.ndarray:
    """A pick that `against` did not time scores 0."""
    scores = np.nan_to_num(
        [
            data.scores[row, data.kernels.index(picks[problem])]
            for data in against
            for row, problem in enumerate(data.problems)
            if problem in picks
        ]
    )
    shares = scores.mean(), np.quantile(scores, 0.1), scores.min()
    print(f"| {title} | {len(scores)} | " + " | ".join(f"{share:.2%}" for share in shares) + " |")
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("--again", type=Path, help="what retime.py wrote")
    options = parser.parse_args()
    peers = shipped.recorded(Path(__file__).parents[2])
    sets = training_sets(public.of_a_tune(options.timings), peers=peers)
    folds = [
        (training_set, split) for training_set in sets for split in splits(training_set.data, 5)
    ]
    picks = named(in_parallel(lambda fold: fold[0].test(*fold[1])[0], folds))
    tuned, layers = [training_set.data for training_set in sets], {task.problem for task in suite()}
    estimated = named([Picks.of(data, np.nan_to_num(data.estimated_scores())) for data in tuned])
    print("| picks | problems | mean | 10th percentile | worst |\n" + "| --- " * 5 + "|")
    scores = report("the model", picks, tuned)
    report("the analytic estimates", estimated, tuned)
    report("the model, networks' own layers", {p: picks[p] for p in layers & set(picks)}, tuned)
    if options.again:
        again = list(datasets(public.of_a_tune(options.again)).values())
        winners = named([Picks.of(data, np.nan_to_num(data.scores)) for data in tuned])
        report("the model, against new timings", picks, again)
        report("the tune's measured winners, against new timings", winners, again)
    mean = public.check("mean", scores.mean(), TARGET_MEAN)
    sys.exit(not (public.check("10th percentile", np.quantile(scores, 0.1), TARGET_P10) and mean))


if __name__ == "__main__":
    main()
