"""What is fused, what is left, and that the result is eager PyTorch's either way."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kernelpick.torch import _choosing, _layers, optimize


def norm(channels, kind=nn.BatchNorm2d, **options):
    layer = kind(channels, **options)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.norm, self.plain_norm = norm(8), norm(8, affine=False)
        self.up, self.overlapping = (
            nn.ConvTranspose2d(8, 8, (2, 3), (2, 3)),
            nn.ConvTranspose2d(8, 2, 3),
        )
        self.line, self.line_norm = nn.Conv1d(8, 8, 4, padding="same"), norm(8, nn.BatchNorm1d)
        self.linear = nn.Linear(8, 8)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3, 2, groups=4))
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Conv2d(8, 8, 1))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.cross = nn.MultiheadAttention(8, 2, kdim=6, vdim=4, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.function(self, x)


def residual(m, x):
    y = m.norm(m.a(x))
    y += x
    return F.relu(y, inplace=True)


def write_before_the_add(m, x):
    y = m.a(x)
    x.mul_(2)
    return y + x


def add_into_the_input(m, x):
    view = x[:, :2]
    x += m.a(x)
    return view * 1


def write_through_a_view(m, x):
    y = m.a(x)
    y.view(-1)[:100].zero_()
    return m.b(y)


def view_outlives_its_base(m, x):
    half = m.a(x)[:, :4]
    return m.a(m.b(m.a(m.b(x))))[:, 4:] * half


def graph_break(m, x):
    y = m.a(x)
    return m.b(y).view(-1) if y.abs().sum().item() > 0 else y


def without_inputs(m, x):
    return m.a(x * (torch.arange(3.0).sum().item() if torch.ones(2).all() else 0))


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def masked_attention(m, x):
    queries, keys = tokens(x[:, :, :2]), tokens(x)
    mask = (queries @ keys.mT).repeat_interleave(2, 0)
    return m.attention(queries, keys, keys, keys[..., 0], False, mask)[0]


def frozen_norm(m, x):
    """As DETR spells it."""
    n, shape = m.norm, (1, -1, 1, 1)
    scale = n.weight.reshape(shape) * (n.running_var.reshape(shape) + 1e-5).rsqrt()
    y = m.a(x) * scale + (n.bias.reshape(shape) - n.running_mean.reshape(shape) * scale)
    return (y + x).relu()


# Each with what its steps must be: the operation, and what is fused into it.
CASES = {
    "residual": (residual, ["Convolution norm residual relu"]),
    "shortcut": (
        lambda m, x: torch.add(m.a(x), m.plain_norm(m.b(x))).relu(),
        ["Convolution norm", "Convolution residual relu"],
    ),
    "frozen norm": (frozen_norm, ["Convolution affine residual relu"]),
    "scales and shifts": (
        lambda m, x: (2 * m.norm(m.b(x)) - m.norm.bias[:, None, None]).div_(3).relu(),
        ["Convolution norm affine relu"],
    ),
    "a scaled linear layer": (
        lambda m, x: (
            m.linear(tokens(x)) * m.norm.weight,
            m.b(x[..., :1]) * m.norm.weight,
            1 - m.a(x),
        ),
        ["Linear affine", "Convolution", "Convolution"],
    ),
    "zero padding": (
        lambda m, x: m.line(F.pad(m.a(F.pad(x, (0, 1, 3, 0))).flatten(2), (1, 0))),
        ["Convolution margins", "Convolution"],
    ),
    "other padding": (lambda m, x: m.a(F.pad(x, (1, 1), value=2.0)), ["Convolution"]),
    "shared input": (
        lambda m, x: [m.linear(t := tokens(x)).view(-1), m.attention.out_proj(t).view(-1)],
        ["Linear"],
    ),
    "pool": (lambda m, x: F.max_pool2d(F.relu6(m.a(x)), 2), ["Convolution relu6 max_pool"]),
    "activations": (
        lambda m, x: F.hardtanh(m.a(F.gelu(m.b(F.hardswish(m.a(F.silu(m.b(x))))))), 0.0, 6.0),
        [f"Convolution {name}" for name in ("silu", "hardswish", "gelu", "relu6")],
    ),
    "activations of a graph": (
        lambda m, x: m.a(F.leaky_relu(m.b(F.gelu(m.b(x), approximate="tanh")), 0.2)).sigmoid(),
        [f"Convolution {name}" for name in ("gelu_tanh", "leaky_relu 0.2", "sigmoid")],
    ),
    "other activations": (
        lambda m, x: F.hardtanh(m.a(F.leaky_relu(m.b(x), 3.0))),
        ["Convolution"] * 2,
    ),
    "dropout": (lambda m, x: F.dropout(m.a(x), 0.5, False).relu(), ["Convolution relu"]),
    "other pools": (
        lambda m, x: F.max_pool2d(F.max_pool2d(m.a(x), 3, 2, 1), 2, ceil_mode=True),
        ["Convolution", "MaxPool", "MaxPool"],
    ),
    "two users": (lambda m, x: [(y := m.a(x)).relu(), y], ["Convolution"]),
    "scaled add": (lambda m, x: torch.add(m.a(x), x, alpha=2), ["Convolution"]),
    "broadcast add": (lambda m, x: m.a(x) + x.mean((2, 3), keepdim=True), ["Convolution"]),
    "doubled": (lambda m, x: (y := m.a(x)) + y, ["Convolution"]),
    "upsampling": (lambda m, x: m.norm(m.up(x)).relu(), ["Upsampling norm relu"]),
    "skip connection": (
        lambda m, x: torch.cat([F.interpolate(m.a(x), scale_factor=(2, 3)), m.up(x)], 1),
        ["Convolution", "Upsampling"],
    ),
    "overlapping upsampling": (
        lambda m, x: m.overlapping(m.a(x)),
        ["Convolution", "TransposedConvolution"],
    ),
    "1-D": (
        lambda m, x: m.line(m.line_norm(m.line(y := x.flatten(2))) + y),
        ["Convolution norm residual", "Convolution"],
    ),
    "computed weight": (lambda m, x: m.normed(x), ["Convolution"]),
    "spectral norm": (lambda m, x: m.spectral(x), ["Convolution"]),
    "group norm": (lambda m, x: F.group_norm(m.a(x) + 50, 2), ["Convolution affine"]),
    "noise": (lambda m, x: (y := m.a(x)) + torch.randn_like(y), ["Convolution"]),
    "weight from the input": (lambda m, x: F.conv2d(m.a(x), x[:, :, :2, :2]), ["Convolution"]),
    "unbatched": (lambda m, x: m.a(x[0]), []),
    "linear": (
        lambda m, x: F.gelu(m.linear(m.a(x).permute(0, 2, 3, 1))),
        ["Convolution", "Linear gelu"],
    ),
    "linear with a norm": (lambda m, x: m.line_norm(m.linear(x.view(-1, 8))), ["Linear norm"]),
    "products by weights": (
        lambda m, x: torch.addmm(m.linear.bias, x.view(-1, 8) @ m.linear.weight.T, m.linear.weight),
        ["Linear"] * 2,
    ),
    "products": (
        lambda m, x: torch.matmul((x @ x.mT).softmax(-1), m.a(x)[:1]),
        ["Product", "Convolution", "Product"],
    ),
    "a stack by one matrix": (lambda m, x: x @ x[0, 0].T, ["Product"]),
    "einsum": (
        lambda m, x: torch.einsum("bciw, cbjw -> bcji", x, x.transpose(0, 1).cos()).view(-1),
        ["Product"],
    ),
    "einsum by a weight": (
        lambda m, x: torch.einsum("bchw,cdij->bhwdij", [x, m.a.weight]),
        ["Linear"],
    ),
    "attention": (
        lambda m, x: m.attention(t := tokens(x), t, t)[0],
        ["Linear", "Attention", "Linear"],
    ),
    "attention to narrower keys": (
        lambda m, x: m.cross(t := tokens(x), t[..., :6], t[..., :4])[0],
        ["Linear", "Linear", "Linear", "Attention", "Linear"],
    ),
    "attention weights": (lambda m, x: m.attention(t := tokens(x), t, t), []),
    "masked attention": (masked_attention, ["Product", "Linear", "Linear", "Attention", "Linear"]),
    "encoder": (
        lambda m, x: m.encoder(tokens(x)),
        ["Linear", "Attention", "Linear", "Linear gelu", "Linear"],
    ),
    "view": (lambda m, x: m.a(x).relu_().view(x.shape[0], -1), ["Convolution relu"]),
    "strides": (lambda m, x: m.a(x).as_strided((5, 5), (7, 1)), ["Convolution"]),
    "reshape in place": (lambda m, x: m.a(x).transpose_(1, 2) * 2, []),
    "write before the add": (write_before_the_add, ["Convolution"]),
    "add into the input": (add_into_the_input, ["Convolution"]),
    "write through a view": (write_through_a_view, ["Convolution"] * 2),
    "view outlives its base": (view_outlives_its_base, ["Convolution"] * 5),
    "a graph with no input": (without_inputs, ["Convolution"]),
    "graph break": (graph_break, ["Convolution"] * 2),
}


def described(step):
    layer = step.operation
    words = [type(layer).__name__, getattr(layer, "norm", None) and "norm"]
    words += [key for key in ("margins", "affine") if getattr(layer, key, None)]
    words.append(isinstance(layer, _layers.Convolution) and step._shapes[1:] and "residual")
    words += [getattr(layer, "activation", None), getattr(layer, "max_pool", None) and "max_pool"]
    return " ".join(filter(None, words))


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    """These layers are so small that PyTorch might otherwise keep them."""
    cost = _choosing._cost
    monkeypatch.setattr(_choosing, "_cost", lambda p, o: cost(p, o) + 1e9 * ("vendor" in o.kernel))
    monkeypatch.setattr(_choosing, "is_fast_half", lambda *_: False)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_graph(name, check, steps, monkeypatch):
    function, expected = CASES[name]
    model, x = Net(function).eval(), torch.randn(2, 8, 10, 12)
    fast = optimize(model, (x,))
    assert [described(step) for step in steps] == expected
    assert all(step.prepared.plan for step in steps if isinstance(step.operation, _layers.Layer))
    for shape in (x.shape, (3, 8, 7, 9), x.shape):
        check(fast, model, torch.randn(shape))
    # A GPU's tensors go through each plan's own call, into memory from PyTorch's allocator.
    monkeypatch.setattr(_layers, "runs_directly", lambda kernel: False)
    monkeypatch.setattr("kernelpick.torch._steps.Step.aim", lambda *_: None)
    check(fast, model, torch.randn(2, 8, 6, 5))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)]
)
def test_other_dtypes(dtype, tolerance, check, steps):
    model = Net(lambda m, x: m.linear(m.b(residual(m, x)))).eval().to(dtype)
    x = torch.randn(2, 8, 8, 8, dtype=dtype)
    check(optimize(model, (x,)), model, x, tolerance=tolerance)
    assert {step.prepared.plan.problem.dtype for step in steps} == {
        str(dtype).removeprefix("torch.")
    }


@pytest.mark.parametrize("options", [{}, {"scale": 0.7}, {"is_causal": True}, {"enable_gqa": True}])
def test_attention(options, check, steps):
    def attend(m, x):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        heads = 2 if "enable_gqa" in options else 4
        y = F.scaled_dot_product_attention(q, k[:, :heads, 9:], v[:, :heads, 9:], **options)
        return y.transpose(1, 2).view(x.shape[0], -1)

    model, x = Net(attend).eval(), torch.randn(2, 270, 3, 4, 64)
    fast = optimize(model, x)
    assert [step.prepared.plan.problem.op for step in steps] == ["attention"]
    for tokens in (270, 12, 291):
        check(fast, model, torch.randn(3, tokens, 3, 4, 64))


@pytest.mark.parametrize(
    "mask_of",
    [lambda x: x[:, None, None, :, 0] > -1, lambda x: x[0] @ x[0].T, lambda x: x[0, :, :1] > -1],
    ids=["padding", "added", "whole rows"],
)
def test_attention_with_a_mask(mask_of, check, steps):
    def attend(m, x):
        q = x.unflatten(2, (2, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q.sin(), q.mT.contiguous().mT, mask_of(x / 2))

    model, x = Net(attend).eval(), torch.randn(2, 50, 32)
    fast = optimize(model, x)
    assert steps[-1].prepared.plan.problem.mask
    for tokens in (50, 50, 21):
        check(fast, model, torch.randn(2, tokens, 32))


def test_attention_over_an_image_can_be_viewed(check):
    def attend(m, x):
        q = m.a(x).view(x.shape[0], 2, 4, -1).mT
        return F.scaled_dot_product_attention(q, q, q).view(-1)

    model, x = Net(attend).eval(), torch.randn(2, 8, 6, 6)
    check(optimize(model, x), model, x)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CASES)
def test_graph_on_a_gpu(name, check):
    model, x = Net(CASES[name][0]).eval().cuda(), torch.randn(2, 8, 10, 12).cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(optimize(model, x), model, x)


def test_a_channels_last_caller_gets_channels_last(check):
    model, x = Net(residual).eval(), torch.randn(2, 8, 6, 6).to(memory_format=torch.channels_last)
    fast = optimize(model, x)
    check(fast, model, x)
    assert fast(x).stride() == model(x).stride()


def test_sizes_that_depend_on_the_data(check):
    model = Net(lambda m, x: m.linear(m.linear((y := x.view(-1, 8))[y[:, 0] > 0])) * 2).eval()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = optimize(model, torch.randn(40, 8))
        for x in (torch.ones(40, 8), torch.randn(40, 8), -torch.ones(40, 8), torch.ones(40, 8)):
            check(fast, model, x)


def test_a_weight_that_the_graph_writes_is_not_packed():
    def decaying(m, x):
        m.b.weight.mul_(0.5)
        return m.b(x)

    model, x = Net(decaying).eval(), torch.randn(1, 8, 4, 4)
    with torch.no_grad():
        y = torch.compile(model, backend="kernelpick")(x)
        torch.testing.assert_close(y, model.b(x))


def in_and_out_of_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        wide = m.b(x), m.attention(t := tokens(x), t, t)[0]
    with torch.autocast("cpu", torch.float16):
        narrow = m.overlapping(x), m.normed(x)
    return wide[0].relu(), wide[1], narrow[0], narrow[1].relu(), m.a(x)


def cast_before_a_write(m, x):
    y = m.a(x) * 1
    return y, m.b(x.mul_(2)), m.a(x)


AUTOCAST = {
    name: CASES[name]
    for name in (
        *("shortcut", "pool", "upsampling", "spectral norm", "products by weights", "einsum"),
        *("weight from the input", "attention", "encoder"),
    )
}
AUTOCAST["regions"] = (
    in_and_out_of_autocast,
    ["Convolution", "Linear", "Attention", "Linear", "TransposedConvolution"] + ["Convolution"] * 2,
)
AUTOCAST["write"] = cast_before_a_write, ["Convolution"] * 3


@pytest.mark.parametrize("name", AUTOCAST)
def test_autocast_has_the_same_fusions(name, check, steps):
    function, expected = AUTOCAST[name]
    model, x = Net(function).eval(), torch.randn(2, 8, 10, 12)
    with torch.autocast("cpu"):
        fast = optimize(model, x)
        assert [described(step) for step in steps if described(step) != "Join"] == expected
        check(fast, model, torch.randn(3, 8, 7, 9), tolerance=3e-2)
    layers = [step for step in steps if isinstance(step.operation, _layers.Layer)]
    assert all(step.prepared.plan for step in layers)
    assert layers[-1].prepared.plan.problem.dtype == "bfloat16"


def test_one_module_serves_with_and_without_autocast(check, steps):
    model, x = Net(lambda m, x: m.b(residual(m, x))).eval(), torch.randn(1, 8, 6, 6)
    fast = optimize(model, x)
    for dtype, tolerance in (("float16", 4e-3), ("float32", 1e-4), ("bfloat16", 3e-2)):
        half = None if dtype == "float32" else getattr(torch, dtype)
        for _ in range(2):  # The first call after a change of weights is PyTorch's.
            steps.clear()
            with torch.autocast("cpu", half, enabled=bool(half)):
                check(fast, model, x, tolerance=tolerance)
        assert {step.prepared.plan.problem.dtype for step in steps} == {dtype}
        with torch.no_grad():
            model.b.weight.neg_()


def test_attention_in_a_half_type(check, steps):
    model = Net(lambda m, x: F.scaled_dot_product_attention(*x.unbind())).eval()
    x = torch.randn(3, 1, 4, 270, 64, dtype=torch.float16)
    check(optimize(model, x), model, x, tolerance=4e-3)
    assert steps[0].prepared.plan.problem.dtype == "float16"
