"""A mobile network's block runs as one kernel where the selector prefers that."""

import pytest
import torch
from torch import nn

import kernelpick as kp
from kernelpick.kernels.operations.mobile_block.problem import MobileBlock
from kernelpick.torch import optimize

FUSED, UNFUSED = "cpu.block.fused", "cpu.block.unfused.pixels"


def unit(c, k, window=1, stride=1, activation=nn.ReLU6, padding=None):
    padding, groups = window // 2 if padding is None else padding, c if window > 1 else 1
    norm = nn.BatchNorm2d(k)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    layers = nn.Conv2d(c, k, window, stride, padding, groups=groups, bias=False), norm
    return nn.Sequential(*layers, *([activation()] if activation else []))


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.Sequential(*layers)
        self.eval()

    def forward(self, x):
        return self.function(self.layers, x)


def whole(**changes):
    return unit(8, 24), unit(24, 24, 3, **changes), unit(24, 8, activation=None)


def plain(layers, x):
    return layers(x)


IMAGES = (2, 8, 11, 13)
# A network, its block, and how many layers stay outside that.
CASES = {
    "residual": (lambda: Net(lambda f, x: f(x) + x, *whole()), MobileBlock(IMAGES, 24, 8), 0),
    "padded after": (
        lambda: Net(plain, unit(8, 24), nn.ZeroPad2d((0, 1, 0, 1)), unit(24, 24, 3, 2, padding=0)),
        MobileBlock(IMAGES, 24, 0, stride=2, padding=(0, 1)),
        0,
    ),
    "no expansion": (
        lambda: Net(plain, unit(8, 8, 5, activation=nn.SiLU), unit(8, 6, activation=nn.Sigmoid)),
        MobileBlock(IMAGES, 0, 6, 5, padding=2, between="silu"),
        0,
    ),
    "another residual": (
        lambda: Net(lambda f, x: x * 2 + f(x), *whole()),
        MobileBlock(IMAGES, 24, 0),
        1,
    ),
    "unlike activations": (
        lambda: Net(plain, *whole(activation=nn.ReLU)),
        MobileBlock(IMAGES, 24, 0),
        1,
    ),
    "a hidden image that is a result": (
        lambda: Net(lambda f, x: (y := f[0](x), f[1:](y)), *whole()),
        MobileBlock((2, 24, 11, 13), 0, 8),
        1,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_block_runs_as_one_kernel(name, check):
    make, problem, others = CASES[name]
    model, x = make(), torch.randn(IMAGES)
    kp.pin(problem, FUSED)
    fast = optimize(model, x)
    reports = fast.explain()
    assert [r.problem for r in reports if r.kernel == FUSED] == [problem]
    assert len(reports) == 1 + others
    for shape in (IMAGES, (3, 8, 60, 70), (1, 8, 3, 3)):
        check(fast, model, torch.randn(shape))
    with torch.no_grad():
        next(model.parameters()).mul_(2)
    for _ in range(2):
        check(fast, model, x)


@pytest.mark.parametrize("pins_a_layer", [False, True])
def test_layers_choose_for_themselves_if_fusing_loses_or_one_is_pinned(pins_a_layer, check):
    model, x, problem = Net(plain, *whole()), torch.randn(IMAGES), MobileBlock(IMAGES, 24, 8)
    kp.pin(problem, FUSED if pins_a_layer else UNFUSED)
    if pins_a_layer:
        kp.pin(problem.layers[2], "cpu.direct")
    fast = optimize(model, x)
    reports = fast.explain()
    assert len(reports) == 3
    assert (reports[2].kernel == "cpu.direct") == pins_a_layer
    check(fast, model, x)
