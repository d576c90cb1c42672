"""Transposed convolutions run on the kernels, inside one native call."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kernelpick.torch import _transposed, optimize


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(8, 16, 3, 2, 1)
        self.up = nn.Sequential(nn.ConvTranspose2d(16, 8, 3, 2, 1, 1, groups=2), norm(8))
        self.each = nn.ConvTranspose2d(16, 16, 4, 2, 1, groups=16, bias=False)
        self.mix = nn.Conv2d(16, 16, 1)
        self.last = nn.ConvTranspose2d(16, 3, (4, 3), (2, 1), (1, 2), dilation=(1, 2))

    def forward(self, x):
        y = F.relu(self.up(self.down(x)) + x)
        return torch.tanh(self.last(self.mix(self.each(torch.cat([x, y], 1)))) * 0.5)


def vocoder():
    normed = nn.utils.parametrizations.weight_norm
    return nn.Sequential(
        normed(nn.ConvTranspose1d(8, 16, 8, 4, 2)),
        nn.LeakyReLU(0.1),
        nn.ConvTranspose1d(16, 8, 2, 2),
        nn.Conv1d(8, 1, 7, padding=3),
    )


@pytest.mark.parametrize(
    ("make", "sizes", "fused"),
    [
        (Decoder, [(2, 8, 10, 12), (2, 8, 6, 18)], ["relu", None, None]),
        (vocoder, [(1, 8, 20), (1, 8, 33)], ["leaky_relu 0.1", None]),
    ],
)
def test_a_network_is_one_stretch_at_every_size(make, sizes, fused, check, stretches, monkeypatch):
    planned, prepare = [], _transposed.TransposedConvolution.prepare

    def noting(self, *arguments):
        prepared = prepare(self, *arguments)
        planned.append((prepared.plan.problem.op, self.activation))
        return prepared

    monkeypatch.setattr(_transposed.TransposedConvolution, "prepare", noting)
    model = make().eval()
    fast = optimize(model, (torch.randn(sizes[0]),))
    for size in sizes:
        stretches.clear()
        check(fast, model, torch.randn(size))
        assert len(stretches) == 1
        assert stretches[0] is not None
    assert planned[-len(fused) :] == [("conv_transpose2d", each) for each in fused]


def test_the_compile_back_end_takes_them_in_float64_and_with_an_output_size(check, steps):
    layer = nn.ConvTranspose2d(4, 6, 3, 2, 1).double()

    def upsample(x):
        return layer(x, output_size=(10, 11))

    x = torch.randn(1, 4, 5, 6, dtype=torch.float64)
    check(torch.compile(upsample, backend="kernelpick"), upsample, x, tolerance=1e-12)
    assert [step.prepared.plan.problem.output_padding for step in steps] == [(1, 0)]
