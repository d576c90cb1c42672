"""A service that answers from a bundle, what it offers, and a client that pulls from it."""

import os
import subprocess
import sys

import numpy as np
import pytest
from servers import Server, eventually, output, square, tensors, timings_csv

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.selector.bundle.file import Bundle, bundle_bytes
from kernelpick.selector.bundle.importing import read_files, store_found
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.selector.models.model import Model
from kernelpick.selector.store.records import Rule, Timing, Timings

HERE = registry.backend("cpu").device()
PRODUCT = kp.Matmul(24, 24, 24)


def pinning(kernel, model_file):
    model = Model.from_bytes(model_file)
    measured = Timings(model.device, {kp.Matmul(150, 150, 150): [Timing("slow", 1, 0.5)]})
    return bundle_bytes([(Timings(HERE), [Rule("pin", kernel, PRODUCT)]), (measured, [])], [model])


@pytest.fixture(scope="module")
def kernels():
    """Two that this CPU would not pick by itself."""
    choice = Selector.without_database().select(PRODUCT, vendor=False, explain=True)
    return [each.kernel for each in choice.alternatives if "winograd" not in each.kernel][-2:]


@pytest.fixture(scope="module")
def path(tmp_path_factory, kernels, model_file):
    (path := tmp_path_factory.mktemp("bundle") / "bundle").write_bytes(
        pinning(kernels[0], model_file)
    )
    return path


@pytest.fixture(scope="module")
def bundled(tmp_path_factory, path):
    with Server(tmp_path_factory.mktemp("bundled"), bundle=path) as server:
        yield server
    assert server.events("database down") == [] and not list(server.home.glob("*.db*"))


def test_it_selects_and_runs_but_stores_nothing(bundled, kernels, model_file):
    assert bundled.select(PRODUCT.to_dict()).json()["kernel"] == kernels[0]
    assert bundled.select(square(150), device="trained").json()["source"] == "measured"
    assert bundled.select(square(170), device="trained").json()["kernel"] == "fast"
    ones = np.ones((24, 24), np.float32)
    assert (output(bundled.infer("matmul", a=ones, b=ones)) == 24).all()
    assert bundled.infer("matmul", {"weights": "abc"}, a=ones).status_code in (404, 422)
    assert bundled.http.get("/v1/weights").json() == {"weights": []}
    for refusal in (
        bundled.http.post("/v1/models", content=model_file),
        bundled.http.post("/v1/timings", content=timings_csv("new", [1])),
        bundled.http.post("/v1/weights", json={"inputs": tensors(b=ones)}),
    ):
        assert refusal.status_code == 409 and "read-only bundle" in refusal.json()["error"]
    asked = eventually(lambda: bundled.http.get("/v1/demand?device=trained").json()["problems"])
    assert asked[0]["problem"]["m"] == 150


def test_import_takes_all_that_it_offers(bundled, path, tmp_path):
    assert bundled.http.get("/v1/bundle").content == path.read_bytes()
    assert bundled.http.get("/v1/bundle?device=cpu&device=abacus").status_code == 404
    one = Bundle(bundled.http.get("/v1/bundle?device=trained").content, "it")
    assert list(one.devices()) == ["trained"]
    routes = ("models/download?device=trained", "timings?device=trained", "rules")
    for number, route in enumerate(routes):
        (tmp_path / str(number)).write_bytes(bundled.http.get(f"/v1/{route}").content)
    store_found(Selector().store(), read_files(sorted(tmp_path.iterdir())), replace=False)
    assert kp.select(PRODUCT).source == "pinned"
    sizes = (150, 170)
    assert [kp.select(kp.Matmul(m, m, m), "trained").kernel for m in sizes] == ["slow", "fast"]


@pytest.mark.parametrize("has_route", [True, False])
def test_after_a_pull_a_plan_picks_as_the_service_does(bundled, kernels, has_route, home):
    assert kp.plan(PRODUCT).kernel != kernels[0]
    with kp.Client(bundled.url, timeout=300) as client:
        if not has_route:  # As a service of version 0.1.0 has not.
            request = client._http.request
            client._http.request = lambda method, route, **options: request(
                method, route.replace("bundle", "none"), **options
            )
        client.pull()
        client.pull("trained")
    assert kp.plan(PRODUCT).kernel == kernels[0]
    assert kp.select(kp.Matmul(150, 150, 150), "trained").kernel == "slow"
    assert not list(home.iterdir())
    kp.deny("*.winograd.*")  # The process's own rules join the service's, and go before them.
    assert kp.plan(PRODUCT).kernel == kernels[0]
    kp.pin(PRODUCT, kernels[1])
    kp.reload()
    assert kp.plan(PRODUCT).kernel == kernels[1]


def test_it_takes_up_a_new_file_but_not_a_damaged_one(bundled, path, kernels, model_file):
    def picked():
        return bundled.select(PRODUCT.to_dict()).json()["kernel"]

    old = path.read_bytes()
    path.write_bytes(old[:100])
    assert "truncated" in eventually(lambda: bundled.events("bundle not loaded"))[-1]["cause"]
    assert picked() == kernels[0]
    for data, kernel in ((pinning(kernels[1], model_file), kernels[1]), (old, kernels[0])):
        path.write_bytes(data)
        eventually(lambda kernel=kernel: picked() == kernel)


def test_it_does_not_start_on_a_damaged_one(path, tmp_path):
    (tmp_path / "cut").write_bytes(path.read_bytes()[:100])
    environment = os.environ | {"KERNELPICK_BUNDLE": str(tmp_path / "cut")}
    command = [sys.executable, "-m", "kernelpick", "serve", "--port", "0"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 1
    assert ended.stderr.startswith("kernelpick: cannot read the bundle")
