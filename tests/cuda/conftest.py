"""Tests that take `gpu` run on the simulator, or with --hardware on the current GPU."""

import sys
import zlib
from pathlib import Path

import pytest

from kernelpick.kernels.cuda import BACKEND, cublas, driver

sys.path.insert(0, str(Path(__file__).parent))


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="run on the GPU, not the simulator")
    parser.addoption("--every-cubin", action="store_true", help="compile every form of every case")
    parser.addoption("--shard", metavar="I/N", help="run the Ith of N parts of the tests, from 0")


def pytest_collection_modifyitems(config, items):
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
    yield fake_cupy.World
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
