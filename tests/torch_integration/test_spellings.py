"""Calls that mean the same share a trace."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from kernelpick.torch import optimize


class Gated(nn.Linear):
    def forward(self, x, shift=None, gate=None, *, scale=1):
        y = super().forward(x.mul_(2)) * gate * scale
        return y if shift is None else y + shift


def test_modes_and_keywords_cost_no_trace():
    model = Gated(8, 8).eval()
    fast = optimize(model, (torch.randn(3, 8), None, torch.randn(3, 8)))
    traces = counters["stats"]["unique_graphs"]
    for mode in (torch.inference_mode, torch.no_grad):
        for call in (
            lambda module, x, gate: module(x, None, gate),
            lambda module, x, gate: module(x, gate=gate),
            lambda module, x, gate: module(gate=gate, shift=None, x=x),
        ):
            with mode():
                x, gate = torch.randn(3, 8), torch.randn(3, 8)
                twin = x.clone()
                torch.testing.assert_close(call(fast, x, gate), call(model, twin, gate))
                assert torch.equal(x, twin)
                assert torch.is_inference_mode_enabled() == (mode is torch.inference_mode)
    assert counters["stats"]["unique_graphs"] == traces
    with torch.no_grad():
        got = fast(x.clone(), gate, gate=gate * 2, scale=3)
        torch.testing.assert_close(got, model(x.clone(), gate, gate * 2, scale=3))
        with pytest.raises(TypeError, match="multiple values"):
            fast(x, None, gate, x=x)


def test_a_list_of_inference_tensors_is_still_the_callers():
    class Appending(nn.Linear):
        def forward(self, states):
            states.append(super().forward(states[0].mul_(2)))

    model = Appending(8, 8).eval()
    fast = optimize(model, ([torch.ones(2, 8)],))
    with torch.inference_mode():
        ours, theirs = [torch.ones(2, 8)], [torch.ones(2, 8)]
        fast(ours), model(theirs)
    torch.testing.assert_close(ours, theirs)
