"""Tests that take `gpu` run on the simulator, or with --hardware on the current GPU."""

import sys
import zlib
from pathlib import Path

import pytest

from kernelpick.kernels.cuda import BACKEND, cublas, driver, snapshots
from kernelpick.selector.choosing import first_use, state
from kernelpick.selector.choosing.dispatch import default_selector

sys.path.insert(0, str(Path(__file__).parent))


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="run on the GPU, not the simulator")
    parser.addoption("--every-architecture", action="store_true", help="compile for all six")
    parser.addoption("--every-cubin", action="store_true", help="compile every form of every case")
    parser.addoption("--shard", metavar="I/N", help="run the Ith of N parts of the tests, from 0")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--hardware", False):
        # The rest would run no differently there. A fault may cost a kernel its later tests, so
        # those of its results come first.
        items[:] = [i for i in items if "gpu" in i.fixturenames and "world" not in i.fixturenames]
        items.sort(key=lambda item: item.path.name != "test_kernels.py")
    if shard := config.getoption("--shard", None):
        index, count = map(int, shard.split("/"))
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % count == index]


@pytest.fixture(scope="session")
def hardware(pytestconfig):
    return pytestconfig.getoption("--hardware", False)


@pytest.fixture(scope="session")
def build_cache(pytestconfig):
    """Everything in it is named by a digest of what it was built from."""
    return pytestconfig.cache.mkdir("cuda")


@pytest.fixture(scope="session")
def machine(hardware, build_cache):
    if hardware:
        pytest.skip("it needs the simulator")
    from simulator.machine import Machine

    return Machine(build_cache)


@pytest.fixture
def world(machine, monkeypatch):
    """The simulator's state, with the back end's libraries replaced by its own."""
    from simulator import fake_cublas, fake_cupy, fake_torch

    fake_cupy.World.reset(machine, 90)
    driver.external_stream.cache_clear()
    monkeypatch.setattr(driver, "cupy", lambda: fake_cupy.cupy)
    monkeypatch.setattr(driver, "torch", lambda: fake_torch.torch)
    monkeypatch.setattr(cublas, "_library", lambda: fake_cublas.library)
    monkeypatch.setattr(snapshots, "_RETIRED", [])
    yield fake_cupy.World
    driver.describe.cache_clear()
    driver.external_stream.cache_clear()


@pytest.fixture
def gpu(request, hardware):
    """The description of the GPU to run on."""
    if not hardware:
        request.getfixturevalue("world")
    return BACKEND.device()


@pytest.fixture
def turing(world):
    """A GPU with no asynchronous copies, whose kernels take other paths."""
    world.reset(world.machine, 75)
    return BACKEND.device()


@pytest.fixture
def api(gpu, tmp_path, monkeypatch):
    """The public functions, with no stored state, no model and no kernel checked yet."""
    from kernelpick import api

    monkeypatch.setenv("KERNELPICK_HOME", str(tmp_path))
    monkeypatch.delenv("KERNELPICK_DB", raising=False)
    monkeypatch.setattr(state, "_shipped_models", list)
    monkeypatch.setattr(first_use, "_PASSED", set())
    monkeypatch.setattr(first_use, "_ERRORS", {})
    default_selector.cache_clear()
    yield api
    first_use.FAILED.clear()
    default_selector.cache_clear()
