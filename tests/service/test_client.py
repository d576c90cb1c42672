import inspect
import math

import pytest
from servers import Server, eventually, timings_csv

from kernelpick import selection
from kernelpick.client import Client
from kernelpick.kernels.devices import Device
from kernelpick.kernels.errors import (
    DeviceError,
    KernelpickError,
    KernelpickWarning,
    NoKernelError,
    ProblemError,
)
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.records import Rule

LAYER = Conv2d((1, 64, 56, 56), (64, 64, 3, 3), padding=1, layout="nhwc")


def test_it_has_the_embedded_interface_and_answers(server):
    embedded = dict(inspect.signature(selection.select).parameters)
    del embedded["measure"]  # A select over HTTP never runs anything.
    with Client(server.url, timeout=300, fallback=False) as client:
        assert inspect.signature(client.select).parameters == embedded
        for options in ({}, {"exact": True, "explain": True}, {"max_error": math.inf}):
            assert client.select(LAYER, **options) == selection.select(LAYER, **options)
        problems = [Matmul(m % 50 + 1, 8, 8) for m in range(1100)]
        assert client.select_many(problems) == [selection.select(p) for p in problems]
        assert client.devices()[0].name == client.select(LAYER).device


def test_refusals_are_raised_as_the_embedded_selector_raises_them(server):
    with Client(server.url, timeout=300) as client:
        with pytest.raises(DeviceError, match="no device named 'abacus'"):
            client.select(LAYER, "abacus")
        with pytest.raises(NoKernelError):
            client.select(LAYER, max_error=0)
        with pytest.raises(ProblemError, match="must be a Conv2d"):
            client.select(LAYER.to_dict())
    with pytest.raises(ProblemError, match="must begin with http"):
        Client("localhost:8000")


def test_it_pulls_and_goes_on_when_the_service_is_down(tmp_path, model_file):
    problems = [Matmul(m, m, m) for m in (31, 150, 171, 181)]
    with Server(tmp_path / "service", api_key="writer", select_key="reader") as server:
        server.http.headers["x-api-key"] = "writer"
        server.http.post("/v1/models", content=model_file)
        server.http.post("/v1/timings", content=timings_csv("trained", [150], "slow"))
        with (
            Client(server.url, timeout=300) as stranger,
            pytest.raises(KernelpickError, match="a key"),
        ):
            stranger.select(LAYER)
        client = Client(server.url, "reader", timeout=300)
        client.pull("trained")
        pin = Rule("pin", "slow", problems[3])
        Store(server.home / "kernelpick.db").change_rules(Device("trained"), add=[pin])
        assert client.select(problems[3], "trained").source == "model"
        client.reload()
        eventually(
            lambda: (
                server.select(problems[3].to_dict(), device="trained").json()["source"] == "pinned"
            )
        )
        served = [server.select(p.to_dict(), device="trained").json() for p in problems]
    with pytest.raises(KernelpickError, match="cannot reach the service"):
        client.reload()
    choices = client.select_many(problems, "trained")
    assert [choice.to_dict(3) for choice in choices] == served
    assert [choice.source for choice in choices] == ["model", "measured", "model", "pinned"]
    with pytest.warns(KernelpickWarning, match="answering locally") as caught:
        assert [client.select(LAYER), *client.select_many([LAYER])] == [selection.select(LAYER)] * 2
    assert len(caught) == 1
    with pytest.raises(DeviceError, match="is down"):
        client.select(LAYER, "another")
    with pytest.raises(KernelpickError, match="cannot reach the service"):
        Client(server.url, fallback=False).select(LAYER)
