import importlib.util

import pytest

from kernelpick.selector.dispatch import default_selector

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


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty KERNELPICK_HOME, and a default selector that has not looked at any."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("KERNELPICK_HOME", str(folder))
    monkeypatch.delenv("KERNELPICK_DB", raising=False)
    default_selector.cache_clear()
    return folder
