"""Percent of the oracle on the public GPU timings: whole training files, and cuDNN's layers.

python benchmarks/selector/accuracy.py FOLDER [--only whole|cudnn]
"""

import sys
from pathlib import Path

import numpy as np
import public

from kernelpick.selector.training.scoring import splits
from kernelpick.selector.training.trainer import TrainingSet, in_parallel

TARGETS = {"mi300x": 0.976, "gfx1030": 0.967, "cudnn-v100": 0.97}
TOP_TWO_TARGET = 0.99


def whole_files(folder: Path) -> list[bool]:
    met = []
    for name in public.names(folder, "*-test"):
        ranker = TrainingSet(public.dataset(folder, f"{name}-train")).fit()
        first, both = public.scores(ranker, public.timings(folder, f"{name}-test"))
        met.append(public.check(f"{name}, whole training file", first, TARGETS.get(name)))
        met.append(public.check(f"{name}, timing the top two", both, TOP_TWO_TARGET))
    return met


def cudnn(folder: Path) -> list[bool]:
    """Five folds of layers. A fold's layers are taken from the other devices as well."""
    met, names = [], public.names(folder, "cudnn-*")
    for name in names:
        others = [public.dataset(folder, other) for other in names if other != name]
        training_set = TrainingSet(public.dataset(folder, name), others)
        folds = in_parallel(
            lambda split, c=training_set: c.test(*split)[0], splits(training_set.data, 5)
        )
        mean = np.concatenate([picks.scores for picks in folds]).mean()
        met.append(public.check(f"{name}, layers held out", mean, TARGETS.get(name)))
    return met


def main() -> None:
    parts = {"whole": whole_files, "cudnn": cudnn}
    parser = public.parser(__doc__)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    chosen = [options.only] if options.only else parts
    met = [result for part in chosen for result in parts[part](options.folder)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
