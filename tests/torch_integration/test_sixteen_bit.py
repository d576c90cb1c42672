"""An error budget opts layers into 16 bits, and half types run only where they should win."""

import dataclasses
import re

import pytest
import torch
from torch import nn

from kernelpick.kernels import registry
from kernelpick.kernels.constraints import DEFAULT, Constraints
from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.selector.choosing.dispatch import Selector, default_selector
from kernelpick.selector.store.records import Timing
from kernelpick.torch import _choosing, _explain, explain, optimize

AVX2 = Device("plain", "cpu", "Plain", "avx2", 2)
AMX = Device("tiles", "cpu", "Tiles", "avx512", 2, {}, ("avx512_vnni", "avx512_bf16", "amx_bf16"))
LINEAR = Matmul(512, 768, 768, trans_b=True, dtype="bfloat16", constant_b=True)


def convolution(channels, size, dtype="bfloat16"):
    return Conv2d((1, channels, size, size), (channels, channels, 1, 1), dtype=dtype, layout="nhwc")


def chosen(problem, device, limits=DEFAULT):
    eager = _choosing.PRODUCTS if isinstance(problem, Matmul) else _choosing.CONVOLUTIONS
    pick = _choosing.choose(problem, device, limits, (), eager)
    return pick and pick.kernel.name


@pytest.fixture
def any_host(monkeypatch):
    """The described devices decide, whatever this machine's PyTorch is good at."""
    monkeypatch.setattr(_choosing, "_onednn_halves", set)


@pytest.fixture
def int16_wins(monkeypatch):
    """Whether int16 gains depends on the processor, so here it is taken wherever it may run."""

    def select(selector, problem, device, limits):
        choice = original(selector, problem, device, limits, vendor=False, explain=True)
        narrow = [each for each in _choosing._ranked(choice) if each.kernel.endswith(".int16")]
        return _choosing._picked(choice, narrow[0]) if narrow else choice

    original = Selector.select
    monkeypatch.setattr(Selector, "select", select)


def network():
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 1, 1), nn.Flatten(2)
    return nn.Sequential(*layers, nn.Linear(144, 64)).eval()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, x, limits: optimize(model, x, **limits),
        lambda model, x, limits: torch.compile(model, backend="kernelpick", options=limits),
    ],
)
@pytest.mark.parametrize(
    ("limits", "arithmetic", "errors"),
    [({}, "float32", (0, 2e-5)), ({"max_error": 2e-3}, "int16", (2e-5, 2e-3))],
)
def test_the_budget_reaches_each_layer_and_explain_shows_it(
    wrap, limits, arithmetic, errors, int16_wins, capsys
):
    model, x = network(), torch.randn(1, 64, 12, 12)
    with torch.no_grad():
        fast, wanted = wrap(model, x, limits), model(x)
        error = float((fast(x) - wanted).norm() / wanted.norm())
    assert errors[0] < error < errors[1]
    assert [report.arithmetic for report in explain(fast, x)] == [arithmetic, None, arithmetic]
    _, first, *_, last = capsys.readouterr().out.splitlines()
    assert f" {arithmetic} " in first
    assert float(re.search(r"relative error.*: (\S+)$", last)[1]) == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize(
    ("got", "text"),
    [([3, 4.5, -torch.inf], "1.0e-01"), ([3, 4, 0], "inf"), ([torch.nan, 4, -torch.inf], "inf")],
)
def test_the_error_is_of_the_worst_result(got, text):
    same, wanted = (torch.ones(2), torch.arange(2), "label"), torch.tensor([3, 4, -torch.inf])
    assert _explain.describe_error((same, torch.tensor(got)), (same, wanted)).endswith(f": {text}")


def test_late_gradients_are_those_of_autocast(steps):
    model, x = nn.Conv2d(3, 4, 3).eval(), torch.randn(1, 3, 8, 8)
    fast = optimize(model, x)
    with torch.autocast("cpu"):
        results = fast(x), model(x)
    assert steps[-1].dtype == torch.bfloat16
    gradients = [torch.autograd.grad(y.sum(), model.weight) for y in results]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_run_on_kernels_where_pytorchs_are_slow(dtype, any_host):
    for problem in (dataclasses.replace(LINEAR, dtype=dtype), convolution(256, 56, dtype)):
        assert registry.kernel(chosen(problem, AVX2)).family != "vendor"


def test_a_borrowed_model_does_not_take_bfloat16_from_amx(any_host):
    assert "amx_bf16" not in default_selector().model(AMX).device.capabilities
    assert chosen(LINEAR, AMX) is None
    assert chosen(convolution(256, 56), AMX) is None
    assert chosen(convolution(1024, 7), AMX) == "cpu.vendor.onednn"  # It packs its weights once.


@pytest.mark.parametrize(
    ("vendor_ms", "expected"), [(None, None), (0.5, None), (2.0, "cpu.gemm.packed")]
)
def test_only_a_race_against_the_vendor_overrules_the_estimates(vendor_ms, expected, any_host):
    times = {"cpu.gemm.packed": 1.0} | ({"cpu.vendor.torch": vendor_ms} if vendor_ms else {})
    rows = [Timing(name, registry.kernel(name).version, ms) for name, ms in times.items()]
    default_selector().record(AMX, LINEAR, rows)
    assert chosen(LINEAR, AMX) == expected


def test_the_vendors_bfloat16_runs_a_float32_layer_whose_budget_admits_it():
    linear = dataclasses.replace(LINEAR, dtype="float32")
    rows = [Timing("cpu.vendor.torch.bfloat16", 1, 1e-3), Timing("cpu.vendor.torch", 1, 2e-3)]
    default_selector().record(AMX, linear, rows)
    assert chosen(linear, AMX, Constraints(max_error=2e-2)) == "cpu.vendor.torch.bfloat16"
    assert chosen(linear, AMX, Constraints(max_error=2e-3)) in (None, "cpu.gemm.packed.int16")
