"""Finding this machine's GPU imports CuPy, which must not hold up the event loop."""

import asyncio
import threading

import httpx
import pytest
from servers import LAYER

from kernelpick.kernels import registry
from kernelpick.kernels.errors import DeviceError
from kernelpick.service import app

CUDA = registry.backend("cuda")


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Sends one request to an app in this process, whose event loop is on the main thread."""
    monkeypatch.setenv("KERNELPICK_HOME", str(tmp_path))
    for process_wide in ("logs.configure", "sys.setswitchinterval", "gc.set_threshold"):
        monkeypatch.setattr(f"{app.__name__}.{process_wide}", lambda *_: None)
    transport = httpx.ASGITransport(app.create_app())

    async def send(method, path, body):
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.request(method, path, json=body)

    return lambda *request: asyncio.run(send(*request))


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/select", {"problem": LAYER, "device": "cuda"}),
        ("POST", "/v1/select/batch", {"problems": [LAYER], "device": "CUDA"}),
        ("GET", "/v1/timings?device=cuda", None),
        ("GET", "/v1/models/download?device=cuda", None),
    ],
)
def test_the_gpu_is_looked_for_in_a_thread(ask, monkeypatch, method, path, body):
    def device():
        threads.append(threading.current_thread())
        raise DeviceError("there is no GPU")

    threads = []
    monkeypatch.setattr(CUDA, "device", device)
    assert ask(method, path, body).json()["error"] == "there is no GPU"
    assert [thread is threading.main_thread() for thread in threads] == [False]


def test_the_request_that_finds_the_gpu_is_answered_and_so_are_later_ones(ask, monkeypatch):
    def device():
        assert threading.current_thread() is not threading.main_thread()
        return gpu

    gpu = CUDA.described()[0]
    monkeypatch.setattr(CUDA, "device", device)
    for exact in (False, True):
        choice = ask("POST", "/v1/select", {"problem": LAYER, "device": "cuda", "exact": exact})
        assert choice.json()["device"] == gpu.name
