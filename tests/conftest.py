import contextlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest

from kernelpick.kernels import operations, registry
from kernelpick.selector.choosing.dispatch import default_selector

pytest_plugins = ["postgres"]

if importlib.util.find_spec("hypothesis"):  # The GPU check runs without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("seeded")

# Workers take these first, so that none is left to finish a long file alone.
LONGEST_FILES = (
    "cpu/test_builds.py",
    "cuda/test_cubins.py",
    "cuda/test_kernels.py",
    "service/test_cluster.py",
    "selector/test_training.py",
    "service/test_openapi.py",
    "service/test_learner.py",
    "service/test_operation.py",
    "cpu/test_kernels.py",
    "torch_integration/test_optimize.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(LONGEST_FILES)}
        items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty KERNELPICK_HOME, and a default selector that has not looked at any."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("KERNELPICK_HOME", str(folder))
    monkeypatch.delenv("KERNELPICK_DB", raising=False)
    monkeypatch.delenv("KERNELPICK_BUNDLE", raising=False)
    default_selector.cache_clear()
    return folder


@pytest.fixture
def toy_installed(tmp_path_factory):
    """A context in which toy_operation.py is installed, as a package with an entry point is."""
    folder = tmp_path_factory.mktemp("site")
    (info := folder / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{registry.ENTRY_POINTS}]\ntoy = toy_operation\n")

    def start_afresh():
        for cache in (registry._pending_entry_points, registry.kernels, registry.all_kernels):
            cache.cache_clear()
        default_selector.cache_clear()

    @contextlib.contextmanager
    def installed():
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.syspath_prepend(folder)
                paths = os.pathsep.join([str(folder), os.path.dirname(__file__)])
                patch.setenv("PYTHONPATH", paths, prepend=os.pathsep)  # For a service.
                patch.setattr(operations, "_registered", dict(operations._registered))
                patch.setattr(registry, "_added", dict(registry._added))
                start_afresh()
                registry.load_entry_points()
                yield sys.modules["toy_operation"]
        finally:
            sys.modules.pop("toy_operation", None)
            start_afresh()

    return installed


@pytest.fixture
def toy(toy_installed):
    with toy_installed() as module:
        yield module
