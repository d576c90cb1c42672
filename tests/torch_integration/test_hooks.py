"""Hooks that come after `optimize`, from the user or from the model itself."""

import gc
import weakref

import pytest
import torch
from torch import nn

from kernelpick.torch import optimize
from kernelpick.torch._tracing import HOOKS_SETTLE_AFTER


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval()


@pytest.fixture
def on_kernels(check, steps):
    def call(fast, model, x=None):
        steps.clear()
        check(fast, model, torch.randn(3, 8) if x is None else x)
        return bool(steps)

    return call


def negate(module, args, y):
    return -y


def test_a_hook_that_stays_is_traced(model, on_kernels):
    fast = optimize(model, torch.randn(3, 8))
    with model[1].register_forward_hook(negate):
        calls = [on_kernels(fast, model) for _ in range(HOOKS_SETTLE_AFTER + 2)]
    assert calls == [False] * HOOKS_SETTLE_AFTER + [True, True]
    assert on_kernels(fast, model)


def test_hooks_that_come_and_go_are_not(model, on_kernels):
    fast = optimize(model, torch.randn(3, 8))
    for _ in range(HOOKS_SETTLE_AFTER + 2):
        with model[1].register_forward_hook(negate):
            assert not on_kernels(fast, model)


def test_a_hook_on_a_replaced_layer_is_seen(model, on_kernels):
    fast = optimize(model, torch.randn(3, 8))
    model[1] = nn.Tanh().eval()
    assert on_kernels(fast, model)
    model[1].register_forward_hook(negate)
    assert not on_kernels(fast, model)


def test_hidden_states_of_a_hugging_face_model(on_kernels):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=1, output_hidden_states=True, **sizes)
    model, x = transformers.BertModel(config).eval(), torch.randint(99, (1, 5))
    assert on_kernels(optimize(model, x), model, x)


def test_traces_do_not_keep_the_model_alive():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval()
    fast, alive = optimize(model, torch.randn(3, 8)), weakref.ref(model)
    del fast, model
    gc.collect()
    assert alive() is None
