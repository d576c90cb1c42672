"""3-D convolutions inside a model, and the calls between them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kernelpick.torch import _choosing, _layers, optimize


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.stem, self.conv = nn.Conv3d(1, 8, 3, padding="same"), nn.Conv3d(8, 8, 3, padding=1)
        self.wide = nn.Conv3d(16, 8, 3, padding=1, bias=False)
        self.uneven = nn.Conv3d(8, 4, (1, 3, 2), (2, 1, 1), (0, 2, 1), (1, 2, 1), groups=2)
        self.up = nn.ConvTranspose3d(8, 8, 2, 2)
        self.uneven_up = nn.ConvTranspose3d(8, 3, (1, 3, 2), (1, 3, 2))
        self.overlapping = nn.ConvTranspose3d(8, 2, 3, 2)
        self.norm, self.instance_norm = nn.BatchNorm3d(8), nn.InstanceNorm3d(8, affine=True)
        for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def unet(m, x):
    skip = F.relu(m.norm(m.stem(x)), inplace=True)
    deep = F.leaky_relu(m.instance_norm(m.conv(F.max_pool3d(skip, 2))), inplace=True)
    return m.wide(torch.cat([skip, m.up(deep)], 1))


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    """These layers are so small that PyTorch might otherwise keep them."""
    cost = _choosing._cost
    monkeypatch.setattr(_choosing, "_cost", lambda p, o: cost(p, o) + 1e9 * ("vendor" in o.kernel))
    monkeypatch.setattr(_choosing, "is_fast_half", lambda *_: False)


def test_a_unet_is_one_native_call_with_no_change_of_layout(check, stretches):
    model = Net(unet)
    x = torch.randn(2, 1, 4, 6, 8)
    for fast in (optimize(model, x), torch.compile(model, backend="kernelpick")):
        check(fast, model, x)
        stretches.clear()
        check(fast, model, torch.randn(1, 1, 10, 2, 6))
        # The copies are the two halves of the concatenation, and the result in PyTorch's layout.
        norm = "group_norm element-wise element-wise"
        wanted = f"layer max_pool layer {norm} layer copy copy layer copy"
        assert stretches == [wanted.split()]


def test_what_is_fused(check, steps):
    def function(m, x):
        y = F.silu(m.norm(m.conv(x)) + x)
        return m.uneven(F.pad(y, (1, 0, 0, 2, 3, 1))) * 0.5, m.uneven_up(y).relu(), m.overlapping(y)

    model = Net(function)
    fast = optimize(model, torch.randn(2, 8, 4, 5, 6))
    first, second, third = (step.operation for step in steps)
    assert (first.norm.eps, first.activation, len(steps[0]._shapes)) == (1e-5, "silu", 2)
    assert steps[1].prepared.plan.problem.padding == ((3, 1), (2, 4), (2, 1))
    assert (second.affine, third.activation) == ((("mul", 0.5),), "relu")
    assert [step.prepared.plan.problem.op for step in steps] == ["conv3d", "conv3d", "conv2d"]
    for shape in ((2, 8, 4, 5, 6), (1, 8, 1, 1, 1), (3, 8, 7, 1, 9), (0, 8, 2, 2, 2)):
        check(fast, model, torch.randn(shape))
    x = torch.randn(2, 8, 4, 5, 6).contiguous(memory_format=torch.channels_last_3d)
    check(fast, model, x)


RESAMPLINGS = [
    lambda x: F.max_pool3d(x, (1, 3, 2), (1, 2, 3), (0, 1, 1), ceil_mode=True),
    lambda x: F.avg_pool3d(x, (2, 3, 2), 2, (1, 1, 0), True, False),
    lambda x: F.adaptive_avg_pool3d(x, (2, 5, 3)),
    lambda x: F.adaptive_avg_pool3d(x, 1),
    lambda x: F.interpolate(x, scale_factor=(2, 1, 3)),
    lambda x: F.interpolate(x, (5, 2, 9), mode="trilinear"),
    lambda x: F.interpolate(x, scale_factor=2, mode="trilinear", align_corners=True),
    lambda x: F.pad(x, (1, 0, 0, 2, 1, 1), "reflect"),
    lambda x: F.pad(x, (0, 1, 2, 0, 3, 1), "replicate"),
    lambda x: torch.cat([F.max_pool3d(x, 3, 1, 1), F.group_norm(x, 2)], -4),
    lambda x: torch.cat([x, F.avg_pool3d(x, 2, 1).mean((3, 4), True).expand_as(x[:, :, 1:])], -3),
]


def test_each_resampling_is_native_in_both_layouts(check, stretches):
    model = Net(lambda m, x: [call(y) for y in (x, m.conv(x)) for call in RESAMPLINGS])
    fast = optimize(model, torch.randn(2, 8, 4, 5, 6))
    for shape in ((2, 8, 4, 5, 6), (1, 8, 3, 19, 37)):
        stretches.clear()
        check(fast, model, torch.randn(shape), tolerance=1e-5)
        [instructions] = stretches
        assert instructions.count("resize_linear") == 4
        assert instructions.count("max_pool") == 6  # The 3x3x3 window takes two passes.


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 5e-2)])
def test_other_dtypes(dtype, tolerance, check, steps):
    model, x = Net(unet).to(dtype), torch.randn(2, 1, 4, 6, 8, dtype=dtype)
    check(optimize(model, x), model, x, tolerance=tolerance)
    layers = [step for step in steps if isinstance(step.operation, _layers.Layer)]
    assert len(layers) == 8
    assert {step.prepared.plan.problem.dtype for step in layers} == {str(dtype)[6:]}


def test_autocast(check, steps):
    model, x = Net(lambda m, x: m.up(m.conv(x).relu())), torch.randn(2, 8, 3, 4, 5)
    with torch.autocast("cpu"):
        check(optimize(model, x), model, x, tolerance=3e-2)
    assert [step.prepared.plan.problem.dtype for step in steps[:2]] == ["bfloat16"] * 2


def test_layers_that_pytorch_keeps_give_the_same_result(check, monkeypatch):
    monkeypatch.setattr(_choosing, "choose", lambda *_: None)
    model, x = Net(unet), torch.randn(2, 1, 4, 6, 8)
    check(optimize(model, x), model, x)
