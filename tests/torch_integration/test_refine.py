"""`optimize(refine=True)`: kernels race inside the model."""

import time

import pytest
import torch
from torch import nn

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.cpu.native_kernel import NativeKernel
from kernelpick.kernels.errors import OperandError
from kernelpick.selector.choosing.dispatch import default_selector
from kernelpick.selector.profiling import in_model
from kernelpick.selector.store.records import Timing
from kernelpick.torch import _devices, optimize

HOST = registry.backend("cpu").device()
LAYER = kp.Conv2d((1, 32, 20, 20), (32, 32, 3, 3), padding=1, layout="nhwc")


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(in_model, "_PAIRS", 3)
    monkeypatch.setattr(_devices, "current_devices", lambda _: _devices.Devices(HOST, HOST))
    layers = [nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 400, 10)).eval()


@pytest.fixture
def x():
    return torch.randn(1, 32, 20, 20)


def slow_down(monkeypatch, name):
    """Has every plan of that kernel take 50 ms more."""
    prepare = NativeKernel.prepare

    def slowly(kernel, *arguments):
        runner = prepare(kernel, *arguments)
        return (
            (lambda *arrays: (time.sleep(0.05), runner(*arrays))[1])
            if kernel.name == name
            else runner
        )

    monkeypatch.setattr(NativeKernel, "prepare", slowly)


def kernels_of(steps, problem):
    plans = (step.prepared.plan for step in steps if step.prepared)
    return {plan.kernel for plan in plans if plan and plan.problem == problem}


def test_a_pick_that_is_slow_in_the_model_gives_way(model, x, check, steps, monkeypatch):
    favourite = kp.select(LAYER).kernel
    slow_down(monkeypatch, favourite)
    fast = optimize(model, x, refine=True)
    steps.clear()
    check(fast, model, x)
    default_selector.cache_clear()  # The times were stored.
    choice = kp.select(LAYER)
    assert choice.source == "measured"
    assert kernels_of(steps, LAYER) == {choice.kernel} != {favourite}
    assert dict(choice.alternatives)[favourite] > 5 * choice.predicted_ms


def test_no_kernel_wins_by_an_older_timing_alone(model, x):
    names = [name for name in kp.candidates(LAYER) if ".vendor." not in name][:9]
    old = [
        Timing(name, registry.kernel(name).version, 1e-6 * 1.2**i) for i, name in enumerate(names)
    ]
    default_selector().record(HOST, LAYER, old)
    optimize(model, x, refine=True)
    assert kp.select(LAYER).predicted_ms > 1e-3


def test_a_pin_and_the_limits_hold(model, x, check, steps):
    kp.pin(LAYER, "cpu.direct")
    fast = optimize(model, x, refine=True, exact=True)
    steps.clear()
    check(fast, model, x)
    assert kernels_of(steps, LAYER) == {"cpu.direct"}
    assert all(registry.kernel(step.prepared.plan.kernel).exact for step in steps if step.prepared)
    assert LAYER not in default_selector().state().timings


def test_it_needs_a_model_that_can_be_run(model, x):
    with pytest.raises(OperandError, match="without example_inputs"):
        optimize(model, refine=True)
    with pytest.raises(OperandError, match="training mode"):
        optimize(model.train(), x, refine=True)
