"""Every optimizer's step is followed, even one that changes neither a version nor a first value."""

import functools
import inspect

import pytest
import torch
from torch import nn, optim

import kernelpick as kp
from kernelpick.torch import optimize


class Nudge(optim.Optimizer):
    """It needs no gradients, and writes behind the version counter's back."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            parameter.data[-1, -1] += 1


def every_optimizer():
    yield Nudge
    for kind in vars(optim).values():
        dense = kind not in (optim.Optimizer, optim.SparseAdam)
        if dense and isinstance(kind, type) and issubclass(kind, optim.Optimizer):
            options = inspect.signature(kind).parameters
            no_decay = dict.fromkeys(options.keys() & {"weight_decay", "lambd"}, 0)
            make = functools.partial(kind, **no_decay)
            yield make
            for way in sorted(options.keys() & {"foreach", "fused"}):
                yield functools.partial(make, **{way: True})


@pytest.fixture
def x():
    """Its blank margin gives the first 64 bytes of the weights no gradient."""
    return nn.functional.pad(torch.randn(8, 32), (32, 0))


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(64, 16, bias=False), nn.Tanh()).eval()


@pytest.fixture(autouse=True)
def packed_weights(home):
    """A kernel that reads the weights in place would follow them whatever we did."""
    kp.pin(kp.Matmul(8, 16, 64, trans_b=True, constant_b=True), "cpu.gemm.packed")


def take_step(step, model, x):
    def loss():
        model.zero_grad()
        value = model(x).square().sum()
        value.backward()
        return value

    before = model[0].weight.detach().clone()
    step(loss)
    assert torch.equal(before[0, :16], model[0].weight[0, :16])
    assert (before - model[0].weight).abs().max() > 1e-3


@pytest.mark.parametrize("wrap", [optimize, lambda m, x: torch.compile(m, backend="kernelpick")])
def test_every_optimizer_is_followed(wrap, model, x, check, steps):
    fast = wrap(model, x)
    for make in every_optimizer():
        model[0].reset_parameters()
        check(fast, model, x)
        check(fast, model, x)
        take_step(make(model.parameters(), lr=1.0).step, model, x)
        other = torch.randn_like(x)  # The step may have brought the result for x to nearly zero.
        check(fast, model, other)
        steps.clear()
        check(fast, model, other)
        assert steps[0].prepared.plan.kernel == "cpu.gemm.packed"


@pytest.mark.parametrize("way", ["compiled", "clears gradients"])
def test_a_wrapped_step_is_followed(way, model, x, check):
    fast, optimizer = optimize(model, x), optim.Adam(model.parameters(), 0.1, fused=True)
    step = optimizer.step
    if way == "compiled":
        step = torch.compile(step, backend="eager")
    else:
        optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    for _ in range(2):
        take_step(lambda loss: (loss(), step()), model, x)
        check(fast, model, x)
        check(fast, model, x)


def test_a_frozen_backbone_keeps_its_kernels_while_a_head_trains(model, x, steps):
    fast, head = optimize(model, x), nn.Linear(16, 1)
    optimizer = optim.Adam([*model.parameters(), *head.parameters()], fused=True)
    for _ in range(3):
        with torch.no_grad():
            features = fast(x)
        head(features).sum().backward()
        optimizer.step()
    assert steps == steps[:1] * 4
