"""Calls that go round TorchDynamo see every change that its guards would."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.utils import counters

from kernelpick.torch import _direct, optimize

pytestmark = pytest.mark.skipif(not _direct.IS_SUPPORTED, reason="calls enter this TorchDynamo")

OFFSET = 0


class Settings:
    gain = 1


class Doubling(nn.ReLU):
    def forward(self, x):
        return 2 * x


class Net(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 1))
        self.heads = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Softplus()})
        self.register_buffer("shift", torch.randn(8, 1, 1))
        self.flip, self.scales, self.table = False, [1, 2], {"cut": [[0]]}
        self.settings = Settings()

    def forward(self, x):
        y = self.body(x) + self.shift
        for head in self.heads.values():
            y = head(y)
        for scale in self.scales:
            y = y * scale
        y = y.flip(1) if self.flip else y
        y = y + 1 if self.table["cut"] == [[0]] else y
        return y**self.power * self.settings.gain * getattr(self, "extra", 1) + OFFSET


def set_data(layer, change):
    layer.weight.data = change(layer.weight.data)


CHANGES = {
    "a flag": lambda m, _: setattr(m, "flip", True),
    "a layer's setting": lambda m, _: setattr(m.body[0], "padding", (0, 0)),
    "a new attribute": lambda m, _: setattr(m, "extra", 3),
    "a replaced layer": lambda m, _: m.body.__setitem__(2, nn.Conv2d(8, 8, 1).eval()),
    "another layer": lambda m, _: m.body.append(nn.Sigmoid().eval()),
    "the layers' order": lambda m, _: m.heads.update({"a": m.heads.pop("a")}),
    "a layer's class": lambda m, _: setattr(m.body[1], "__class__", Doubling),
    "a layer's forward": lambda m, _: setattr(m.body[1], "forward", torch.sin),
    "a layer's __dict__": lambda m, _: setattr(
        m.body[0], "__dict__", vars(m.body[0]) | {"stride": (2, 2)}
    ),
    "a removed bias": lambda m, _: setattr(m.body[2], "bias", None),
    "a buffer": lambda m, _: setattr(m, "shift", torch.randn(1, 1, 1)),
    "a weight's strides": lambda m, _: set_data(m.body[2], lambda w: w.transpose(0, 1)),
    "a weight's shape": lambda m, _: set_data(m.body[0], lambda w: w[..., :2, :2]),
    "a weight's values": lambda m, _: m.body[0].weight.mul_(2),
    "a list's item": lambda m, _: m.scales.__setitem__(1, 5),
    "a list's length": lambda m, _: m.scales.append(3),
    "a list in a list": lambda m, _: m.table["cut"][0].append(1),
    "another object": lambda m, _: setattr(m.settings, "gain", 4),
    "a class's attribute": lambda _, patch: patch.setattr(Net, "power", 2),
    "a global": lambda _, patch: patch.setattr(sys.modules[__name__], "OFFSET", 7),
}


@pytest.fixture
def entered(monkeypatch):
    """An item for each call that enters TorchDynamo."""
    calls, through = [], _direct.DirectCalls.through_dynamo

    def noting(self, *arguments):
        calls.append(None)
        return through(self, *arguments)

    monkeypatch.setattr(_direct.DirectCalls, "through_dynamo", noting)
    return calls


def direct(fast):
    return fast._tracer._traces[()]._direct


def image(size=6):
    return torch.randn(2, 8, size, size)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_once(check, entered, monkeypatch, change):
    model, x = Net().eval(), image()
    fast = optimize(model, (x,))
    with torch.no_grad():
        before = fast(x)
        assert len(entered) == 1
        CHANGES[change](model, monkeypatch)
        after = model(x)
    assert before.shape != after.shape or not torch.allclose(before, after, atol=1e-3)
    for _ in range(4):
        check(fast, model, x)
    assert len(entered) <= 2


def sources(node):
    below = node.get_child_managers()
    if hasattr(node, "get_key_value_managers"):
        below += [each for pair in node.get_key_value_managers().values() for each in pair if each]
    return [node.get_source(), *(source for child in below for source in sources(child))]


@pytest.mark.parametrize("installed", [False, True])
def test_no_guard_on_a_plain_layer_is_left(check, entered, installed):
    model, twin = (nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).eval() for _ in range(2))
    twin.load_state_dict(model.state_dict())
    fast = optimize(model, (image(),))
    if installed:
        model.forward = fast.forward
    for size in (6, 9, 7):
        check(fast, twin, image(size))
    assert len(entered) == 1 + installed
    with torch.no_grad():
        run = direct(fast).find(fast._original(), (image(),), {})
    [trace] = (each for each in direct(fast)._traces if each.run is run)
    assert any("._parameters" in each for each in sources(trace.guards.root))
    left = sources(trace._snapshot.remaining_guards)
    assert "L['args'][0]" in left
    assert not any("._modules" in each for each in left)


def test_inputs_and_modes_are_still_guarded(check):
    class Branching(Net):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[-1] > 6 else 1)

    model = Branching().eval()
    fast = optimize(model, (image(),))
    for _ in range(2):
        check(fast, model, image())
        check(fast, model, image(7))
        with torch.autocast("cpu"):
            check(fast, model, image(), tolerance=0.05)
    with torch.no_grad(), pytest.raises(RuntimeError, match="should be the same"):
        fast(image().double())


def test_what_a_call_leaves_behind_is_left_each_time(entered, monkeypatch):
    class Remembering(nn.Conv2d):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last + 1, self.label

    snapshots, snapshot = [], _direct.Snapshot
    monkeypatch.setattr(_direct, "Snapshot", lambda *a: snapshots.append(None) or snapshot(*a))
    model = Remembering(8, 8, 1).eval()
    model.last, model.label = image(), []
    fast = optimize(model, (image(),))
    with torch.no_grad():
        for _ in range(60):
            model.label = []
            y, label = fast(image())
            assert torch.equal(y, model.last + 1)
            assert label is model.label
    assert (len(entered), len(snapshots)) == (1, 3)


def test_a_graph_break_keeps_calls_in_dynamo(check, entered, steps):
    class Broken(Net):
        def forward(self, x):
            y = self.body(x)
            torch._dynamo.graph_break()
            return self.body(y)

    model = Broken().eval()
    fast = optimize(model, (image(),))
    steps.clear()
    check(fast, model, image())
    assert (len(entered), len(steps)) == (2, 4)


def test_dynamos_reset_and_stance_are_followed(check, steps):
    model = Net().eval()
    fast = optimize(model, (image(),))
    traces = counters["stats"]["unique_graphs"]
    steps.clear()
    with torch.compiler.set_stance("force_eager"):
        check(fast, model, image())
    assert not steps
    torch.compiler.reset()
    check(fast, model, image())
    assert counters["stats"]["unique_graphs"] == traces + 1


def test_a_trace_that_dynamo_withdraws_is_not_run(check, entered):
    """It does so when an object that the guards know by its address is freed."""
    model = Net().eval()
    fast = optimize(model, (image(),))
    guards = direct(fast)._traces[0].guards
    guards.extra_state.invalidate(guards.cache_entry, DeletedGuardManagerWrapper("freed"))
    for _ in range(2):
        check(fast, model, image())
    assert len(entered) == 2


def test_threads_share_traces_while_others_enter_dynamo(entered):
    class Pair(Net):
        def forward(self, x, other, broken):
            if broken:
                torch._dynamo.graph_break()
            return super().forward(x) + other

    model, x, other = Pair().eval(), image(), image()
    fast, wanted = optimize(model, (x, other, False)), model(x, other, False)

    @torch.no_grad()
    def call(number):
        torch.testing.assert_close(fast(x, other, number % 4 == 0), wanted)

    call(0)
    traces, interval = counters["stats"]["unique_graphs"], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(call, range(400)))
    finally:
        sys.setswitchinterval(interval)
    assert (counters["stats"]["unique_graphs"], len(entered)) == (traces, 102)
