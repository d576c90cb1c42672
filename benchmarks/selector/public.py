"""Files of timings, and the rule by which picks are scored on them."""

import argparse
import functools
from pathlib import Path

import numpy as np

from kernelpick.kernels import registry
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.models.model import Model, Ranker
from kernelpick.selector.store.files import read_timing_files
from kernelpick.selector.store.records import Timings, times_of
from kernelpick.selector.training.dataset import Dataset, datasets


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("folder", type=Path, help="holds NAME-train.csv.gz, NAME-test.csv.gz")
    return arguments


def names(folder: Path, pattern: str) -> list[str]:
    """Of the files that match, without the suffix and without `-train` or `-test`."""
    stems = sorted(path.name.removesuffix(".csv.gz") for path in folder.glob(f"{pattern}.csv.gz"))
    if not stems:
        raise SystemExit(f"{folder} holds no {pattern}.csv.gz")
    return [stem.removesuffix("-train").removesuffix("-test") for stem in stems]


@functools.cache
def timings(folder: Path, name: str) -> Timings:
    return read_timing_files([folder / f"{name}.csv.gz"]).collected()[0]


@functools.cache
def dataset(folder: Path, name: str) -> Dataset:
    return datasets(timings(folder, name))["conv2d"]


def of_a_tune(path: Path) -> Timings:
    """Our own kernels' timings, without the problems that are larger than a tune ever draws."""
    found = read_timing_files([path]).collected()[0]
    most = registry.backend(found.device.backend).profile_max_flops
    found.rows = {problem: rows for problem, rows in found.rows.items() if problem.flops <= most}
    return found


def scores(ranker: Ranker, test: Timings) -> tuple[float, float]:
    """The mean of the best time over the pick's, and the same after timing the top two.

    The picks come from a select, which is not told what `test` lists. An unlisted one scores 0.
    """
    selector, pairs = Selector.from_model(Model(test.device, {"conv2d": ranker}, {})), []
    for problem, rows in test.rows.items():
        choice, times = selector.select(problem, test.device), times_of(rows)
        names = choice.kernel, choice.alternatives[0].kernel
        first, second = (min(times.values()) / times.get(name, np.inf) for name in names)
        pairs.append((first, max(first, second)))
    first, both = np.mean(pairs, axis=0)
    return float(first), float(both)


def check(title: str, score: float, target: float | None) -> bool:
    met = target is None or score >= target
    verdict = "" if target is None else f"; target {target:.1%}: {'met' if met else 'MISSED'}"
    print(f"{title}: {score:.2%}{verdict}", flush=True)
    return met
