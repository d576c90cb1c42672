"""`free_weights` takes the model's own weights out of memory, and everything still works."""

import copy
import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from kernelpick.kernels.errors import OperandError
from kernelpick.torch import optimize

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="it needs Linux")


@pytest.fixture(autouse=True)
def on_a_disk(monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)


def resident_share(tensor):
    """Of the mapping that the tensor lies in."""
    pattern = r"^(\w+)-(\w+) .*?^Rss: +(\d+) kB"
    for low, high, kilobytes in re.findall(
        pattern, Path("/proc/self/smaps").read_text(), re.M | re.S
    ):
        if int(low, 16) <= tensor.data_ptr() < int(high, 16):
            return int(kilobytes) * 1024 / (int(high, 16) - int(low, 16))
    raise LookupError


def network():
    model = nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.Linear(512, 512)).eval()
    model[2].weight = nn.Parameter(model[0].weight.detach().t())
    return model


def test_the_weights_leave_memory_and_stay_usable(check):
    model, x = network(), torch.randn(4, 512)
    twin = copy.deepcopy(model)
    fast = optimize(model, x, free_weights=True)
    assert resident_share(model[0].weight) == 0
    assert model[2].weight.data_ptr() == model[0].weight.data_ptr()
    check(fast, twin, torch.randn(70, 512))
    check(model, twin, x, tolerance=1e-6)
    assert resident_share(model[0].weight) > 0.9
    fast.load_state_dict(state := network().state_dict())
    twin.load_state_dict(state)
    for _ in range(2):
        fast._file.expect_reads()
        check(fast, twin, x)
    assert resident_share(model[0].weight) == 0
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("folder", "change", "message"),
    [
        ("/dev/shm", nn.Module.eval, "itself in memory. Set TMPDIR"),
        ("/no/such/folder", nn.Module.eval, "No such file.*Set TMPDIR"),
        ("", nn.Module.share_memory, "0.weight: its memory is shared"),
        ("", lambda model: model[1].to("meta"), "1.weight: it is on meta"),
    ],
)
def test_what_cannot_be_freed_is_refused_and_left_alone(folder, change, message, monkeypatch):
    monkeypatch.setenv("TMPDIR", folder)
    change(model := network())
    address = model[0].weight.data_ptr()
    with pytest.raises(OperandError, match=message):
        optimize(model, torch.randn(4, 512), free_weights=True)
    assert model[0].weight.data_ptr() == address
