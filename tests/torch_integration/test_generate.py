"""`generate` runs on the kernels, gives eager PyTorch's tokens, and leaves the model alone."""

import copy
import inspect
import math
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.nn.utils import prune

from kernelpick import _native
from kernelpick.kernels import plans
from kernelpick.kernels.errors import KernelpickWarning
from kernelpick.torch import _formulas, optimize

TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODED = {"d_model": 32, "decoder_start_token_id": 1, "init_std": 0.3}
for side in ("encoder", "decoder"):
    ENCODED |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 1}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
MODELS = {
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3},
    "LlamaForCausalLM": LLAMA,
    "T5ForConditionalGeneration": T5 | {"feed_forward_proj": "gated-gelu"},
    "BartForConditionalGeneration": ENCODED,
    "WhisperForConditionalGeneration": ENCODED | WHISPER,
}


@pytest.fixture
def ran(monkeypatch):
    """The problems that kernels have run."""
    problems = []
    monkeypatch.setattr(plans, "OBSERVERS", [lambda plan: problems.append(plan.problem)])
    return problems


def built(name="GPT2LMHeadModel"):
    kind = getattr(pytest.importorskip("transformers"), name)
    return kind(kind.config_class(**TOKENS, **MODELS[name])).eval()


def prompt(model, batch=1, length=5):
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(batch, 8, 20)}
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, 0] = 0
    return {"input_ids": torch.randint(3, 96, (batch, length)) * mask, "attention_mask": mask}


def logits(model, inputs, **options):
    options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, **options).logits)


def assert_same_logits(fast, model, inputs, tolerance=1e-4):
    wanted = logits(model, inputs)
    limit = tolerance * float(wanted.abs().max())
    torch.testing.assert_close(logits(fast, inputs)[0], wanted[0], rtol=0, atol=limit)


@pytest.mark.parametrize("name", MODELS)
def test_any_request_gives_eagers_tokens_with_no_trace_and_no_transform(name, ran, monkeypatch):
    model = built(name)
    fast, traces = optimize(model), counters["stats"]["unique_graphs"]
    plan, forms = _native.plan, []
    monkeypatch.setattr(_native, "plan", lambda *a: forms.append(a[-1]) or plan(*a))
    # These weights are so small that a call's gain could pay for another form of them.
    monkeypatch.setattr("kernelpick.torch._choosing._PAGING", 1e6)
    first = None
    for batch, length, options in [
        (1, 5, {}),
        (3, 9, {"do_sample": True}),
        (2, 4, {"num_beams": 3}),
        (1, 7, {"use_cache": name.startswith("Whisper")}),
    ]:
        request = prompt(model, batch, length) | options | {"max_new_tokens": 4}
        ran.clear()
        with torch.random.fork_rng():
            tokens = fast.generate(**request)
        assert torch.equal(tokens, model.generate(**request))
        assert ran[-1].n == TOKENS["vocab_size"]
        first = first or set(map(id, forms))
        assert set(map(id, forms)) == first
    layers = [m for m in model.modules() if type(m).__name__ in ("Linear", "Conv1D")]
    assert len(first) == len(layers)
    assert counters["stats"]["unique_graphs"] == traces


def test_the_model_is_unchanged_and_its_hooks_run():
    model, seen = built(), []
    fast, inputs = optimize(model), prompt(model)
    hooked = model.transformer.h[0], model.lm_head
    for module in hooked:
        module.register_forward_hook(lambda module, *_: seen.append(module))
    before = [(dict(vars(m)), dict(m._forward_hooks)) for m in model.modules()]
    options = {"output_hidden_states": True, "return_dict_in_generate": True, "max_new_tokens": 1}
    states = [fast.generate(**inputs, **options).hidden_states for _ in range(2)]
    assert seen == [*hooked, *hooked]
    assert before == [(vars(m), m._forward_hooks) for m in model.modules()]
    wanted = model.generate(**inputs, **options).hidden_states
    torch.testing.assert_close(states, [wanted, wanted], atol=1e-4, rtol=1e-4)
    assert inspect.signature(fast.generate) == inspect.signature(model.generate)


def test_changes_to_the_model_are_followed():
    model = built("LlamaForCausalLM")
    fast, inputs, block = optimize(model), prompt(model), model.model.layers[0]

    def step():
        model(**inputs).logits.sum().backward()
        torch.optim.SGD(model.parameters(), 0.01, fused=True).step()

    for change in [
        lambda: None,
        lambda: model.load_state_dict(built("LlamaForCausalLM").state_dict()),
        lambda: model.lm_head.weight.detach()[-1].mul_(5),
        lambda: setattr(block.input_layernorm, "variance_epsilon", 0.5),
        lambda: setattr(block.mlp, "up_proj", nn.Linear(32, 48).eval()),
        step,
        lambda: prune.l1_unstructured(block.mlp.down_proj, "weight", 0.5),
        lambda: block.mlp.down_proj.weight_orig.detach().mul_(2),
        lambda: model.resize_token_embeddings(100, mean_resizing=False),
        model.double,
    ]:
        change()
        assert_same_logits(fast, model, inputs)


def test_threads_share_a_model():
    model = built()
    fast, requests = optimize(model), [prompt(model, 1 + i % 3, 3 + i) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: logits(fast, inputs), requests))
    wanted = [logits(model, inputs) for inputs in requests]
    torch.testing.assert_close(results, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["float16", "autocast", "inference_mode"])
def test_other_types_and_modes(mode, ran, monkeypatch):
    monkeypatch.setattr("kernelpick.torch._choosing.is_fast_half", lambda *_: False)
    model = built().to(torch.float16 if mode == "float16" else torch.float32)
    fast, inputs = optimize(model), prompt(model)
    autocast = torch.autocast("cpu", enabled=mode == "autocast")
    with autocast, torch.inference_mode(mode == "inference_mode"):
        assert_same_logits(fast, model, inputs, tolerance=0.05)
    wanted = {"autocast": "bfloat16", "inference_mode": "float32"}.get(mode, mode)
    assert {problem.dtype for problem in ran} == {wanted}


def test_its_methods_can_replace_the_models(ran):
    model = built()
    twin, inputs = copy.deepcopy(model), prompt(model)
    for _ in range(2):  # As after a tune.
        fast = optimize(model)
        model.forward, model.generate = fast.forward, fast.generate
    assert_same_logits(model, twin, inputs)
    assert ran


def test_a_loop_of_the_users_own_is_not_traced_and_keeps_its_state(ran):
    model = built()
    twin, fast, inputs = copy.deepcopy(model), optimize(model), prompt(model, 2)
    traces, norm = counters["stats"]["unique_graphs"], model.transformer.ln_f

    def counting(self, x):
        self.calls += 1
        return nn.LayerNorm.forward(self, x)

    norm.calls, norm.forward = 0, types.MethodType(counting, norm)
    model.forward = fast.forward
    options = {"output_hidden_states": True, "return_dict_in_generate": True, "max_new_tokens": 3}
    got, wanted = (each.generate(**inputs, **options).hidden_states for each in (model, twin))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    assert (norm.calls, len(ran), counters["stats"]["unique_graphs"]) == (3, 3 * 9, traces)


def test_what_stays_with_pytorch_is_warned_of():
    model = built()
    inputs, block = prompt(model), model.transformer.h[0]
    with pytest.warns(KernelpickWarning, match="PyTorch runs each layer.*max_error"):
        assert_same_logits(optimize(model, max_error=1e-12), model, inputs)
    block.forward = lambda x, *args, **kwargs: x
    with pytest.warns(KernelpickWarning, match="the forward of its GPT2Block has been replaced"):
        assert_same_logits(optimize(model), model, inputs)


def module_of(forward, *shapes):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, shape in zip("wb", shapes, strict=False):
        setattr(module, name, nn.Parameter(torch.randn(shape)))
    return module


def gelu(x, cubic=0.044715):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * x * (1 + cubic * x * x)))


def rms(x, inside=1e-5, outside=None):
    mean = x.square().mean(-1, keepdim=True)
    return x / (mean.sqrt() + outside) if outside else x * (mean + inside).rsqrt()


SQUARE = (8, 8), (8,)


@pytest.mark.parametrize(
    ("forward", "shapes", "kind"),
    [
        (lambda m, x: x @ m.w + m.b, SQUARE, _formulas.Affine),
        (lambda m, x: functional.linear(x, m.w, m.b), SQUARE, _formulas.Affine),
        (lambda m, x: x @ m.w + m.b + x, SQUARE, None),
        (lambda m, x: x @ m.w + m.b if x.shape[0] < 9 else x, SQUARE, None),
        (lambda m, x: setattr(m, "last", x) or x @ m.w + m.b, SQUARE, None),
        (lambda m, x: (x @ m.w + m.b)[:, :100], SQUARE, None),
        (lambda m, x: gelu(x), (), _formulas.TanhGelu),
        (lambda m, x: gelu(x, 0.0447), (), None),
        (lambda m, x: gelu(x).clamp(max=100), (), None),
        (lambda m, x: m.w * rms(x), [(8,)], _formulas.RmsNorm),
        (lambda m, x: m.w * rms(x, outside=1e-5), [(8,)], None),
        (lambda m, x: (1 + m.w) * rms(x), [(8,)], None),
    ],
)
def test_a_module_is_recognised_only_by_what_it_computes(forward, shapes, kind):
    module = module_of(forward, *shapes)
    formula = _formulas.formula_of(module)
    assert type(formula) is (kind or type(None))
    assert not hasattr(module, "last")
    if kind is _formulas.Affine:
        x = torch.randn(5, 8)
        torch.testing.assert_close(x @ formula.matrix + formula.bias, module(x))
