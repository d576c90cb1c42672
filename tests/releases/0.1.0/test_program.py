"""A program written against kernelpick 0.1.0. If it fails, mend kernelpick, and not this file."""

import copy
import dataclasses
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from public_interface import command, command_json
from servers import Server

import kernelpick as kp

LAYER = kp.Conv2d((1, 4, 6, 6), (8, 4, 3, 3), padding="same", layout="nhwc")
PRODUCT = kp.Matmul(5, 6, 7)
COPIES = [copy.copy, copy.deepcopy, dataclasses.replace, lambda x: pickle.loads(pickle.dumps(x))]
SETTINGS = """
    HOST PORT WORKERS DEVICE LEARN NO_AUTH API_KEY SELECT_KEY POLL_S LOG_FORMAT LOG_LEVEL
    LEARN_MIN_REQUESTS LEARN_MIN_PROBLEMS LEARN_MAX_CONTENTION TIMEOUT_S MAX_BODY_BYTES MAX_BATCH
    MAX_TENSOR_BYTES MAX_OUTPUT_BYTES MAX_FLOPS MAX_WEIGHTS_BYTES MAX_DEVICES MAX_QUEUE
"""


def ones(*shape):
    return np.ones(shape, np.float32)


def test_problems():
    assert LAYER.to_dict() == {
        "op": "conv2d",
        "input": [1, 4, 6, 6],
        "weight": [8, 4, 3, 3],
        "stride": [1, 1],
        "padding": [[1, 1], [1, 1]],
        "dilation": [1, 1],
        "groups": 1,
        "dtype": "float32",
        "layout": "nhwc",
        "max_pool": False,
    }
    assert PRODUCT.to_dict() == {
        "op": "matmul",
        "m": 5,
        "n": 6,
        "k": 7,
        "batch": 1,
        "dtype": "float32",
        "trans_a": False,
        "trans_b": False,
        "constant_b": False,
    }
    assert (LAYER.output, LAYER.depth, LAYER.flops, LAYER.nbytes) == ((1, 8, 6, 6), 36, 20736, 2880)
    assert (PRODUCT.output, PRODUCT.depth, PRODUCT.flops, PRODUCT.nbytes) == (
        (1, 5, 6),
        7,
        420,
        428,
    )
    pooled = dataclasses.replace(LAYER, max_pool=True, dtype=np.float64)
    assert (pooled.unpooled, pooled.output, pooled.dtype) == ((1, 8, 6, 6), (1, 8, 3, 3), "float64")
    assert dataclasses.replace(PRODUCT, m=9) == kp.Matmul(m=9, n=6, k=7)
    assert dataclasses.asdict(PRODUCT)["k"] == 7
    with pytest.raises(dataclasses.FrozenInstanceError):
        PRODUCT.m = 1


@pytest.mark.parametrize("duplicate", COPIES)
def test_problems_and_choices_are_values(duplicate):
    for value in (LAYER, PRODUCT, kp.select(LAYER), kp.select(PRODUCT, explain=True)):
        twin = duplicate(value)
        assert (type(twin), twin, hash(twin)) == (type(value), value, hash(value))
        assert twin.to_dict() == value.to_dict()


def test_choices():
    choice = kp.select(LAYER, "cpu", 1 << 20, 1e-4, True, explain=True)
    assert choice.kernel in kp.candidates(LAYER, "cpu", 1 << 20, 1e-4, True)
    assert kp.Choice.from_dict(json.loads(json.dumps(choice.to_dict()))) == choice
    assert dataclasses.replace(choice, kernel="other").alternatives == choice.alternatives
    assert len(choice.to_dict(max_alternatives=1)["alternatives"]) == 1
    kernel, predicted_ms = second = choice.alternatives[0]
    assert second == kp.Alternative(kernel=kernel, predicted_ms=predicted_ms)
    assert any("winograd" in name for name in choice.excluded)


def test_errors():
    for error in (kp.ProblemError, kp.OperandError, kp.NoKernelError):
        assert {kp.KernelpickError, ValueError} <= set(error.__mro__)
    assert issubclass(kp.KernelpickWarning, UserWarning)
    for error, call in {
        kp.OperandError: lambda: kp.matmul(ones(2, 3), ones(2, 3)),
        kp.NoKernelError: lambda: kp.select(PRODUCT, max_error=1e-30),
        kp.DeviceError: lambda: kp.select(PRODUCT, "absent"),
        kp.DataError: lambda: kp.read_workload("absent.json"),
        kp.ProblemError: lambda: dataclasses.replace(LAYER, groups=3),
    }.items():
        with pytest.raises(error) as raised:
            call()
        assert isinstance(raised.value, kp.KernelpickError)
    assert raised.value.field == "groups"


def test_running_and_recording():
    x, weight, a, b = ones(1, 4, 6, 6), ones(8, 4, 3, 3), ones(5, 7), ones(7, 6)
    with kp.record() as workload:
        assert kp.conv2d(x, weight, ones(8), activation="relu") == pytest.approx(37, rel=1e-4)
        assert kp.matmul(a, b) == pytest.approx(7)
    assert isinstance(workload, kp.Workload)
    assert (workload.counts[PRODUCT], workload.counts.total()) == (1, 2)
    assert kp.Conv2d(x.shape, weight.shape, layout="nhwc") in workload.with_layout("nhwc").counts

    kernel = kp.candidates(LAYER)[0]
    plan, y = kp.plan(LAYER, weight, None, kernel), ones(1, 8, 6, 6)
    assert isinstance(plan, kp.Plan)
    assert (plan.kernel, plan.problem) == (kernel, LAYER)
    assert plan(x=x, out=y, residual=ones(1, 8, 6, 6)) is y
    assert y[0, 0, 0, :2] == pytest.approx([17, 25], rel=1e-4)
    assert kp.plan(PRODUCT)(a=a, b=b, out=ones(5, 6)) == pytest.approx(7)
    assert kp.plan(PRODUCT, weight=b, bias=ones(6), activation="relu6")(a) == pytest.approx(6)


def test_steering(tmp_path):
    first, second = kp.select(LAYER).kernel, kp.select(LAYER).alternatives[0].kernel
    kp.pin(LAYER, second)
    kp.freeze([LAYER], tmp_path / "plan.json")
    kp.pin(LAYER, None)
    kp.deny(first, LAYER)
    assert kp.select(LAYER).kernel != first
    kp.allow(first, LAYER)
    kp.use_frozen(tmp_path / "plan.json")
    assert (kp.select(LAYER).kernel, kp.select(LAYER).source) == (second, "pinned")
    kp.use_frozen(None)
    kp.reload()
    assert kp.select(LAYER).kernel == first


def test_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = json.dumps(LAYER.to_dict())
    limits = "--device", "cpu", "--max-workspace", 1 << 20, "--max-error", 1e-4, "--exact"
    (answer,) = command_json("select", layer, *limits, "--layout", "nhwc")
    kernel = answer["alternatives"][0]["kernel"]
    command("pin", kernel, layer)
    command("deny", "*.strassen*")
    assert {rule["action"] for rule in command_json("rules")} == {"pin", "deny"}
    command("freeze", layer, "-o", "plan.json", *limits)
    command("unpin", layer)
    command("allow", "*.strassen*")
    assert command_json("rules") == []
    kp.use_frozen("plan.json")
    assert kp.select(LAYER).kernel == kernel
    command("suggest", layer, "--device", "made-up", "--count", 1, "-o", "next.csv")
    command("workload", "next.csv", "--output", "next.json")
    assert list(kp.read_workload("next.json").counts) == [LAYER]
    assert command("--version") == f"kernelpick {kp.__version__}\n"


def test_a_kernel_of_its_own_and_the_environment(tmp_path, home):
    """In another process, which reads the environment afresh and takes the kernel with it."""
    kp.freeze([LAYER], tmp_path / "plan.json")
    program = """
import numpy as np, kernelpick as kp
layer, product = kp.Conv2d((1, 4, 6, 6), (8, 4, 3, 3), 1, 1, layout="nhwc"), kp.Matmul(5, 6, 7)
print(kp.select(layer).source, kp.select(product).source, kp.select(product).device)

@kp.register_kernel("mine", "matmul", version=2, declines=lambda problem: None)
def prepare(problem):
    return lambda a, b: a @ b
print(kp.matmul(np.ones((1, 3)), np.ones((3, 1)), kernel="cpu.custom.mine").item())
"""
    isa = "neon" if os.uname().machine == "aarch64" else "sse2"
    settings = {"DB": f"sqlite:///{tmp_path}/other.db", "PLAN": f"{tmp_path}/plan.json"}
    settings |= {"THREADS": "3", "ISA": isa, "MEASURE": "1"}
    environment = os.environ | {f"KERNELPICK_{name}": value for name, value in settings.items()}
    printed = subprocess.check_output([sys.executable, "-P", "-c", program], env=environment)
    frozen, measured, device, result = printed.decode().split()
    assert (frozen, measured, result) == ("pinned", "measured", "3.0")
    assert device.endswith(f"-{isa}-3t")
    assert (tmp_path / "other.db").exists()
    kp.deny("*.strassen*")
    assert (home / "kernelpick.db").exists()


@pytest.mark.parametrize("name", SETTINGS.split())
def test_the_service_reads_its_settings(name, monkeypatch):
    # If the setting were passed over, this would still keep the service from listening.
    monkeypatch.setenv("KERNELPICK_PLAN", "absent.json")
    monkeypatch.setenv(f"KERNELPICK_{name}", "no good")
    with pytest.raises(SystemExit, match=f"(?i){name}"):
        command("serve")


def test_the_client(tmp_path):
    with Server(tmp_path / "service", api_key="all,other", select_key="reads") as server:
        assert server.http.get("/v1/devices").status_code == 401
        assert server.http.get("/v1/devices", headers={"X-API-Key": "other"}).is_success
        with kp.Client(server.url, "reads", timeout=300, fallback=False) as client:
            choice = client.select(LAYER)
            assert choice.kernel == kp.select(LAYER).kernel
            assert client.select_many([LAYER] * 2) == [choice] * 2
            here = client.devices()[0]
            assert (here.name, here.backend) == (choice.device, "cpu")
            assert here.name.endswith(f"-{here.isa}-{here.threads}t")
            client.pull(here)
            client.reload()
            assert client.select(LAYER, here).kernel == kp.select(LAYER, here).kernel


def test_pytorch():
    import torch

    model, x = torch.nn.Conv2d(4, 8, 3).eval(), torch.ones(1, 4, 6, 6)
    fast = kp.torch.optimize(model, (x,), exact=True)
    compiled = torch.compile(model, backend="kernelpick", options={"exact": True})
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
        torch.testing.assert_close(compiled(x), model(x))
    assert fast.state_dict().keys() == model.state_dict().keys()
