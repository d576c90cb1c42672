"""`explain` accounts for all of a call's time, and says why PyTorch runs each part that it does."""

import re
import time
import types
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kernelpick import KernelpickWarning
from kernelpick.torch import _choosing, explain, optimize


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv = function, nn.Conv2d(8, 8, 3, padding=1)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


class Row(NamedTuple):
    name: str
    calls: int
    ms: float
    share: float
    note: str


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    """These layers are so small that PyTorch might otherwise keep them."""
    cost = _choosing._cost
    monkeypatch.setattr(_choosing, "_cost", lambda p, o: cost(p, o) + 1e9 * ("vendor" in o.kernel))


@pytest.fixture
def explained(capsys):
    """The rows of the table of parts, and all that was printed."""

    def run(model, x=None):
        explain(model, torch.randn(2, 8, 6, 6) if x is None else x)
        text = capsys.readouterr().out
        cells = re.findall(r"^(.+?) +(\d+) +([\d.]+) +([\d.]+)%  (.+)$", text, re.MULTILINE)
        return [Row(a, int(b), float(c), float(d), e) for a, b, c, d, e in cells], text

    return run


def notes(rows, name):
    return " | ".join(row.note for row in rows if row.name == name)


@torch.library.custom_op("test_explain::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return x.clone()


pause.register_fake(torch.empty_like)


@torch.compiler.disable
def untraced_pause():
    time.sleep(0.03)


def test_time_goes_to_the_part_that_takes_it(explained):
    def function(m, x):
        y = F.group_norm(m.conv(m.conv(x)), 2)
        untraced_pause()
        return pause(m.conv(y)).atan()

    rows, text = explained(Net(function))
    by_name = {row.name: row for row in rows}
    assert (by_name["layers"].calls, by_name["inside graphs"].calls) == (3, 2)
    assert notes(rows, "layers") == notes(rows, "group_norm") == "kernelpick"
    assert by_name["pause.default"].ms >= 20
    assert by_name["outside graphs"].ms >= 30
    assert [row.ms for row in rows] == sorted((row.ms for row in rows), reverse=True)
    total = float(re.search(r"all parts +([\d.]+)", text)[1])
    assert sum(row.ms for row in rows) == pytest.approx(total, abs=0.01)
    assert sum(row.share for row in rows) == pytest.approx(100, abs=0.5)
    assert re.search(r"ends a graph at test_explain\.py:\d+: .*disable", text)
    assert min(map(float, re.search(r"takes (\S+) ms, .*'s (\S+) ms", text).groups())) >= 50


def test_no_moment_is_charged_twice_or_lost(monkeypatch):
    from kernelpick.torch._ledger import Ledger, in_kernelpick

    now, ledger = [0], Ledger()
    monkeypatch.setattr("kernelpick.torch._ledger.time.perf_counter", lambda: now[0])
    outer, inner = in_kernelpick("outer"), in_kernelpick("inner")

    def wait(seconds):
        now[0] += seconds

    ledger.charge(outer, lambda: [(wait(1), ledger.charge(inner, wait, 10)) for _ in range(3)])
    assert (ledger.seconds, ledger.calls) == ({outer: 3, inner: 30}, {outer: 1, inner: 3})


def many_reasons(m, x):
    y = m.conv(x)
    view = y[:, :4]
    y.mul_(2)
    alone = y.cumsum(1).tanh().cumsum(2)
    wide = F.softmax(m.conv(alone).double(), 1)
    blurred = F.interpolate(y, scale_factor=2, mode="bicubic")
    return view * 1, wide, blurred, F.conv2d(y, x), m.conv(x[0])


def test_each_call_has_its_own_reason(explained):
    rows, _ = explained(Net(many_reasons))
    assert notes(rows, "cumsum") == "PyTorch: it has no native form"
    assert "also read elsewhere" in notes(rows, "mul_")
    assert "too few calls" in notes(rows, "tanh")
    assert "float32, not float64" in notes(rows, "softmax")
    assert "lacks these arguments" in notes(rows, "interpolate")
    assert "a view" in notes(rows, "getitem")
    assert "not fixed by the model's parameters" in notes(rows, "conv2d")
    assert "no kernel takes these arguments" in notes(rows, "conv2d")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: x.tanh(), "no layer that a kernel can run"),
        (lambda m, x: F.dropout(m.conv(x), training=True).tanh(), "its graph trains"),
        (lambda m, x: m.conv(x).unsqueeze_(0).tanh(), "with unsqueeze_"),
        (lambda m, x: m.conv(x).as_strided((4,), (2,)).tanh(), "could tell if a tensor's layout"),
        (lambda m, x: m.conv(x[:1]).squeeze().tanh() + m.conv(x).squeeze().tanh(), "not known"),
    ],
)
def test_a_reason_that_lies_in_the_graph(function, reason, explained):
    rows, _ = explained(Net(function))
    assert reason in notes(rows, "tanh")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_why_a_layer_stays_with_pytorch(dtype, explained, monkeypatch):
    model = Net(lambda m, x: m.conv(x)).to(dtype)
    x = torch.randn(2, 8, 6, 6, dtype=dtype)
    with pytest.warns(KernelpickWarning):
        rows, _ = explained(optimize(model, x, max_error=1e-20), x)
    assert "max_error" in notes(rows, "layer conv")
    monkeypatch.setattr(_choosing, "choose", lambda *_: None)
    rows, _ = explained(model, x)
    assert notes(rows, "layer conv") == "PyTorch: its own library is expected to be faster"
    assert not notes(rows, "layers")


def test_an_empty_batch(explained):
    rows, _ = explained(Net(lambda m, x: m.conv(x)), torch.ones(0, 8, 6, 6))
    assert "it is empty" in notes(rows, "a run of calls")


def test_a_hook_that_came_later(explained):
    model = Net(lambda m, x: m.conv(x))
    fast = optimize(model, torch.randn(2, 8, 6, 6))
    model.conv.register_forward_hook(lambda *_: None)
    assert notes(explained(fast)[0], "layers") == "kernelpick"


def test_hooks_that_have_changed_too_often(explained, monkeypatch):
    monkeypatch.setattr("kernelpick.torch._tracing._MOST_SETS_OF_HOOKS", 1)
    model = Net(lambda m, x: m.conv(x))
    fast = optimize(model, torch.randn(2, 8, 6, 6))
    model.conv.register_forward_hook(lambda *_: None)
    [row], _ = explained(fast)
    assert (row.name, row.share) == ("the model", 100)
    assert "hooks have changed" in row.note


def test_a_call_with_a_cache(explained):
    class Decoder(nn.Linear):
        def forward(self, x, cache):
            cache.tokens.append(x)
            return super().forward(torch.cat(cache.tokens))

        def generate(self):
            raise NotImplementedError

    cache = types.SimpleNamespace(tokens=[])
    [row], _ = explained(optimize(Decoder(8, 8).eval()), (torch.ones(1, 8), cache))
    assert "a call with a cache is not traced" in row.note
    assert cache.tokens == []


def test_explaining_leaves_the_results_alone(explained, check):
    model, x = Net(many_reasons), torch.randn(2, 8, 6, 6)
    fast = optimize(model, x)
    _, text = explained(fast)
    assert float(text.rpartition(": ")[2]) < 1e-4
    check(fast, model, x)
