"""What follows from weights and sizes alone is computed once, and never goes stale."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kernelpick.torch import _constants, optimize


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear, self.table = nn.Linear(8, 8), nn.Embedding(40, 8)
        self.register_buffer("frequencies", torch.rand(8))
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def positions(m, x):
    """Its table needs no size, and its angles and mask do."""
    steps = torch.arange(x.shape[1])
    table = m.linear(m.table.weight.tanh())[: x.shape[1]]
    y = m.linear(x) * torch.outer(steps.float(), m.frequencies).cos() + table
    scores = (y @ y.mT).masked_fill(steps[:, None] < steps, -torch.inf)
    return scores.softmax(-1) @ y


def tokens(length=5):
    return torch.randn(2, length, 8)


def calls_of(module, x):
    """The names of PyTorch's operators that one call makes."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        module(x)
    return {event.name.removeprefix("aten::") for event in profile.events()}


@pytest.mark.parametrize("compiled", [False, True])
def test_each_value_is_computed_when_it_is_first_needed(check, compiled):
    model, by_size, any_size = Net(positions), {"arange", "cos", "lt"}, {"tanh", "addmm"}
    if compiled:
        fast = torch.compile(model, backend="kernelpick", dynamic=True)
        check(fast, model, tokens())
    else:
        fast = optimize(model, tokens())
    assert calls_of(fast, tokens(9)) & (by_size | any_size) == by_size
    for length in (5, 9):
        assert not calls_of(fast, tokens(length)) & (by_size | any_size)
        check(fast, model, tokens(length))


CHANGES = {
    "in place": lambda m: m.table.weight.mul_(2),
    "loaded": lambda m: m.load_state_dict(Net(positions).state_dict()),
    "replaced": lambda m: setattr(m, "frequencies", torch.rand(8)),
    "moved": lambda m: setattr(m.table.weight, "data", torch.randn(40, 8)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_new_weights_give_new_values(check, change):
    model = Net(positions)
    fast = optimize(model, tokens())
    with torch.no_grad():
        CHANGES[change](model)
    for _ in range(2):
        check(fast, model, tokens())


def values_kept():
    gc.collect()
    return sum(type(each) is _constants._Kept for each in gc.get_objects())


def test_models_that_share_a_graph_keep_their_own_values_while_they_live(check):
    models = [Net(positions), Net(positions)]
    for model in models * 2:
        check(torch.compile(model, backend="kernelpick"), model, tokens())
    weight, kept = weakref.ref(models[0].table.weight), values_kept()
    del models[0]
    gc.collect()
    assert weight() is None
    assert values_kept() == kept - 1


def written_later(m, x):
    total = torch.ones(x.shape[1], 8) * 2
    total += m.linear(x)[0]
    return total * 1


def counts_calls(m, x):
    m.frequencies.add_(1)
    return m.linear(x) + m.frequencies.sin()


def repeated_across_a_write(m, x):
    y = m.linear(x)
    before = y.cumsum(1) * 1
    y[:, 0] = 5
    return before + y.cumsum(1)


@pytest.mark.parametrize(
    "function",
    [
        written_later,
        counts_calls,
        repeated_across_a_write,
        lambda m, x: (
            m.linear(x) + torch.rand(x.shape[1], 1).cos() - torch.rand(x.shape[1], 1).cos()
        ),
        lambda m, x: m.linear(x) + torch.arange(8)[m.frequencies > 0.5].sum(),
        lambda m, x: m.linear(x) * F.dropout(m.frequencies.cos(), 0.5, training=True),
        lambda m, x: m.linear(x) * (x.long() + 1).sign() * (x.long() + 1.0).abs() / (x.long() + 99),
    ],
)
def test_what_only_looks_fixed_or_repeated(check, function):
    model, twin = Net(function), Net(function)
    fast = optimize(model, tokens())
    twin.load_state_dict(model.state_dict())
    for _ in range(3):
        check(fast, twin, tokens())


def test_positions_from_an_offset():
    """The trace has a formula for the slice's size, but no value."""

    class Offset(Net):
        def forward(self, x, start):
            return self.linear(x) + self.table(self.steps[:, start : x.shape[1] + start])

    model = Offset(None)
    model.register_buffer("steps", torch.arange(40)[None])
    fast = optimize(model, (tokens(), 0))
    with torch.no_grad():
        for start, length in ((0, 5), (3, 5), (7, 9)):
            x = tokens(length)
            torch.testing.assert_close(fast(x, start), model(x, start))


def test_the_caller_may_write_to_any_result():
    model = Net(lambda m, x: (m.linear(x), torch.arange(x.shape[1])[1:], x.sin(), x.sin()))
    fast, x = optimize(model, tokens()), tokens()
    with torch.no_grad():
        for _ in range(2):
            got = fast(x)
            for ours, theirs in zip(got, model(x), strict=True):
                torch.testing.assert_close(ours, theirs)
                ours.zero_()


def test_a_repeated_call_is_made_once():
    model = Net(lambda m, x: m.linear(m.linear(x) + x.cumsum(1)) * x.cumsum(1))
    fast = optimize(model, tokens())
    with torch.no_grad(), torch.profiler.profile() as profile:
        fast(tokens())
    assert [event.name for event in profile.events()].count("aten::cumsum") == 1


def test_the_oldest_sizes_make_room(check, monkeypatch):
    model = Net(lambda m, x: m.linear(x) + torch.arange(x.shape[1]).float()[:, None])
    monkeypatch.setattr(_constants, "MAX_BYTES", 4 * 20)
    fast = optimize(model, tokens(5))
    computed = ["arange" in calls_of(fast, tokens(n)) for n in (6, 5, 10, 5, 6, 21, 21)]
    assert computed == [True, False, True, False, True, True, True]
    check(fast, model, tokens(21))


def test_under_autocast(check):
    model = Net(positions)
    with torch.autocast("cpu"):
        fast = optimize(model, tokens())
        check(fast, model, tokens(), tolerance=0.05)
    check(fast, model, tokens())
