import json

import pytest
from servers import Server, timings_csv

from kernelpick.selector.store.collector import Collector
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.timings_csv import read_timings
from kernelpick.selector.training.promotion import retrain


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """With the default settings, and shared: a test that changes its store uses its own device."""
    with Server(tmp_path_factory.mktemp("service")) as running:
        yield running
    assert [line for line in running.log() if json.loads(line)["level"] == "error"] == []


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """A model of the device `trained`, on which `fast` wins above a size of 100."""
    folder, collector = tmp_path_factory.mktemp("model"), Collector()
    (folder / "timings.csv").write_text(timings_csv("trained", range(2, 200, 2)))
    read_timings(folder / "timings.csv", collector)
    store = Store(folder / "store.db")
    store.add(collector.collected())
    return retrain(store, "trained").model.to_bytes()
