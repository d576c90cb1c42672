import pytest
from servers import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """With the default settings, and shared: a test that changes its store uses its own device."""
    with Server(tmp_path_factory.mktemp("service")) as running:
        yield running
        assert not running.events("request failed") + running.events("job failed")
