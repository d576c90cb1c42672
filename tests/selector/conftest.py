import random
import sys

import numpy as np
import pytest

import kernelpick as kp
from kernelpick.cli import main
from kernelpick.kernels import registry
from kernelpick.kernels.devices import Device
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.models import shipped
from kernelpick.selector.models.features import feature_names
from kernelpick.selector.models.model import Head, Model, Ranker, Trees
from kernelpick.selector.store.records import Timing, Timings, current_version


@pytest.fixture(autouse=True)
def nothing_shipped(monkeypatch):
    monkeypatch.setattr(shipped, "model_files", list)


@pytest.fixture(autouse=True)
def only_built_in_kernels():
    yield
    registry._added.clear()
    registry.kernels.cache_clear()
    registry.all_kernels.cache_clear()


@pytest.fixture
def store():
    return Selector().store()


@pytest.fixture
def here():
    return registry.backend("cpu").device()


@pytest.fixture
def layer():
    return kp.Conv2d((1, 16, 12, 12), (16, 16, 3, 3), padding=1, layout="nhwc")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed. A failure is a SystemExit."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kernelpick", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        if end.value.code:
            raise end.value
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def made_up():
    """Timings of an imaginary device. `small` wins below a size and `large` above it, but for
    3x3 filters `tiled` does. `turned` swaps the first two."""

    def timings(name, count, seed=0, turned=False):
        rng, rows = random.Random(seed), {}
        while len(rows) < count:
            n, c, side, k = (2 ** rng.randint(*r) for r in ((0, 6), (3, 9), (2, 6), (3, 9)))
            taps = rng.choice((1, 3))
            problem = kp.Conv2d((n, c, side, side), (k, c, taps, taps), padding="same")
            work = problem.flops / 1e9
            times = [0.01 + 2 * work, 0.04 + work][:: -1 if turned else 1]
            rows[problem] = [
                Timing("small", 1, times[0], 0),
                Timing("large", 1, times[1], problem.nbytes),
                *[Timing("tiled", 1, 0.008 + 0.5 * work, 0)] * (taps == 3),
            ]
        return Timings(Device(name), rows)

    return timings


@pytest.fixture(scope="session")
def model_scoring():
    """A model that gives each kernel the same score on every convolution, and the best 1 ms."""

    def constant(values):
        leaves = np.rint(np.array(values) * 1024).astype("<i2").tobytes()
        return Trees(np.int16(-1).tobytes(), b"", leaves, 1 / 1024)

    def model(device, scores):
        odds = np.log([score / (1 - score) for score in scores.values()])
        width = len(feature_names("conv2d"))
        ranker = Ranker(
            feature_names("conv2d"),
            {name: current_version(name) for name in scores},
            [Head(list(range(len(scores))), constant(odds), 1.0, None)],
            [1.0, 0.0, 0.0],
            constant([0]),
            [0.0, 0.0, 10.0, 0.0],
            [0.0] * width,
            [1e9] * width,
            [0.0] * len(scores),
        )
        card = {"problems": 1, "tested": 0, "ops": {}, "started_from": [], "worst_picks": []}
        return Model(device, {"conv2d": ranker}, card)

    return model
