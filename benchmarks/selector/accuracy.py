"""Percent of the oracle on the public GPU timings: whole training files, and cuDNN's layers.

python benchmarks/selector/accuracy.py FOLDER [--only amd|cudnn]
"""

import sys
from pathlib import Path

import numpy as np
import public

from kernelpick.selector.training.scoring import splits
from kernelpick.selector.training.trainer import Course, in_parallel

TARGETS = {"mi300x": 0.976, "gfx1030": 0.967}
TOP_TWO_TARGET = 0.99
CUDNN_TARGET = 0.97


def whole_files(folder: Path) -> list[bool]:
    met = []
    for name in public.SPLIT:
        ranker = Course(public.dataset(folder, f"{name}-train")).fit()
        first, both = public.scores(ranker, public.timings(folder, f"{name}-test"))
        met.append(public.check(f"{name}, whole training file", first, TARGETS[name]))
        met.append(public.check(f"{name}, timing the top two", both, TOP_TWO_TARGET))
    return met


def cudnn(folder: Path) -> list[bool]:
    """Five folds of layers. A fold's layers are taken from the other two devices as well."""
    means = {}
    for name in public.CUDNN:
        others = [public.dataset(folder, other) for other in public.CUDNN if other != name]
        course = Course(public.dataset(folder, name), others)
        folds = in_parallel(lambda split, c=course: c.test(*split)[0], splits(course.data, 5))
        means[name] = np.concatenate([picks.scores for picks in folds]).mean()
    met = public.check("cudnn-v100, layers held out", means.pop("cudnn-v100"), CUDNN_TARGET)
    for name, mean in means.items():
        print(f"{name}, layers held out: {mean:.2%}")
    return [met]


def main() -> None:
    parts = {"amd": whole_files, "cudnn": cudnn}
    parser = public.parser(__doc__)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    chosen = [options.only] if options.only else parts
    met = [result for part in chosen for result in parts[part](options.folder)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
