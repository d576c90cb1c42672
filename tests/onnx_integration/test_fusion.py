"""What exporters write out becomes few lines, which give ONNX Runtime's results at any size."""

import io
import warnings

import numpy as np
import onnx
import pytest
from onnx_models import checked, normal, parsed, programs

IMAGES = [{"x": normal(*shape)} for shape in ((1, 8, 9, 12), (2, 8, 16, 7), (0, 8, 9, 12))]
ROWS = [{"x": normal(*shape)} for shape in ((1, 5, 16), (3, 9, 16), (0, 5, 16))]
NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "eps": 1e-5}
NUMBERS |= {"root2": 2**0.5, "slope": (2 / np.pi) ** 0.5, "cubic": 0.044715, "near": 1.4}


def model_of(body, shape, opset=17, **weights):
    numbers = {k: np.float32(v) for k, v in NUMBERS.items() if k in body}
    head = f"g (float[{shape}] x) => (float[{','.join('?' * len(shape.split(',')))}] y)"
    return parsed(f"{head} {{ {body} }}", opset, **numbers, **weights)


def kinds(model):
    [lines] = programs(model)
    return [line.split()[0] for line in lines]


@pytest.mark.parametrize(
    ("formula", "activation"),
    [
        ("y = Relu(c)", "relu"),
        ("y = Clip(c, zero, six)", "relu6"),
        ("y = LeakyRelu<alpha=0.25>(c)", "leaky_relu alpha=0.25"),
        ("s = Sigmoid(c) y = Mul(s, c)", "silu"),
        ("s = HardSigmoid<alpha=0.16666667>(c) y = Mul(c, s)", "hardswish"),
        ("a = Add(c, three) s = Clip(a, zero, six) m = Mul(c, s) y = Div(m, six)", "hardswish"),
        ("a = Div(c, root2) e = Erf(a) p = Add(e, one) m = Mul(c, p) y = Mul(m, half)", "gelu"),
        ("a = Div(c, root2) e = Erf(a) p = Add(one, e) h = Mul(half, c) y = Mul(h, p)", "gelu"),
        (
            """h = Mul(c, half) k = Pow(c, three) s = Mul(k, cubic) a = Add(c, s)
            b = Mul(a, slope) t = Tanh(b) p = Add(t, one) y = Mul(h, p)""",
            "gelu_tanh",
        ),
        ("a = Div(c, near) e = Erf(a) p = Add(e, one) m = Mul(c, p) y = Mul(m, half)", None),
        ("s = HardSigmoid(c) y = Mul(c, s)", None),
        ("r = Relu(c) y = Add(r, c)", None),
    ],
)
def test_activations_join_their_layer(formula, activation):
    model = model_of(f"c = Conv(x, w) {formula}", "n,8,h,w", w=(12, 8, 3, 3))
    [lines] = programs(checked(model, *IMAGES))
    assert lines[0].partition(" activation=")[2] == (activation or "")
    assert (len(lines) == 1) == bool(activation)


@pytest.mark.parametrize(
    ("layer", "weight"),
    [("Conv", (8, 4, 3, 3)), ("ConvTranspose", (8, 4, 3, 3))],
)
def test_scales_shifts_and_a_residual_fold_into_a_convolution(layer, weight):
    body = f"""c = {layer}<group=2, pads=[1,1,1,1]>(x, w, b) n = BatchNormalization(c, g, b, m, v)
        d = Div(n, each) s = Sub(d, two) r = Add(x, s) y = Relu(r)"""
    variance, each = 1 + normal(8) ** 2, 1 + normal(8, 1, 1) ** 2
    model = model_of(body, "n,8,h,w", w=weight, b=(8,), g=(8,), m=(8,), v=variance, each=each)
    ours = checked(model, *IMAGES)
    assert len(kinds(ours)) == 1
    assert len(ours.graph.initializer) == 2


def test_a_scale_along_another_axis_does_not_fold():
    model = model_of("c = Conv(x, w) y = Mul(c, s)", "n,8,8,8", w=(8, 8, 1, 1), s=(8,))
    assert kinds(checked(model, {"x": normal(1, 8, 8, 8)})) == ["conv", "multiply"]


@pytest.mark.parametrize(("fill", "wanted"), [("zero", ["conv"]), ("one", ["pad", "conv"])])
def test_zeros_around_an_image_become_padding(fill, wanted):
    body = f"p = Pad(x, pads, {fill}) y = Conv<pads=[1,0,0,0]>(p, w)"
    model = model_of(body, "n,8,h,w", w=(4, 8, 3, 3), pads=np.array([0, 0, 0, 1, 0, 0, 2, 3]))
    assert kinds(checked(model, *IMAGES)) == wanted


@pytest.mark.parametrize(
    ("start", "wanted"),
    [
        ("m = ReduceMean<axes=[-1]>(x) d = Sub(x, m)", ["layer_norm"]),
        ("d = Identity(x)", ["rms_norm", "add"]),
        ("m = ReduceMean<axes=[1]>(x) d = Sub(x, m)", ["mean", "subtract", "rms_norm", "add"]),
    ],
)
def test_norms(start, wanted):
    body = f"""{start} s = Pow(d, two) v = ReduceMean<axes=[2]>(s) e = Add(v, eps) r = Sqrt(e)
        i = Reciprocal(r) n = Mul(d, i) t = Mul(g, n) y = Add(t, b)"""
    assert kinds(checked(model_of(body, "n,t,16", g=(16,), b=(16,)), *ROWS[:2])) == wanted


def test_products_of_one_input_merge():
    body = """a = MatMul(x, u) p = Add(a, b) c = MatMul(x, v) d = Mul(c, two) y = Mul(p, d)"""
    ours = checked(model_of(body, "n,t,16", u=(16, 24), v=(16, 24), b=(24,)), *ROWS)
    assert kinds(ours) == ["matmul", "slice", "slice", "multiply"]


@pytest.mark.parametrize(
    ("masking", "is_fused"),
    [
        ("f = Cast<to=1>(hide) m = Mul(f, least) t = Add(s, m)", True),
        ("t = Where(hide, least, s)", True),
        ("t = Where(hide, small, s)", False),
    ],
)
def test_attention_even_where_a_query_sees_no_key(masking, is_fused):
    text = f"""g (float[b,2,n,8] q, float[b,2,m,8] k, float[b,2,m,8] v, bool[b,1,n,m] hide)
        => (float[b,2,n,8] y) {{
        kt = Transpose<perm=[0,1,3,2]>(k) p = MatMul(q, kt) s = Div(p, three) {masking}
        shares = Softmax(t) y = MatMul(shares, v) }}"""
    numbers = {"three": 3, "least": np.finfo(np.float32).min, "small": -8}
    model = parsed(text, **{name: np.float32(value) for name, value in numbers.items()})
    hide = normal(2, 1, 5, 7) > 0
    hide[1, 0, 2] = True
    feed = {"q": normal(2, 2, 5, 8), "k": normal(2, 2, 7, 8), "v": normal(2, 2, 7, 8, seed=1)}
    assert ("attention" in kinds(checked(model, feed | {"hide": hide}))) == is_fused


@pytest.mark.parametrize("opset", [14, 20])
def test_what_pytorch_exports(opset):
    torch = pytest.importorskip("torch")
    nn, functional = torch.nn, torch.nn.functional

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(8, 16, 3, 1, 1), nn.GroupNorm(4, 16), nn.SiLU())
            self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(16, 16, 1), nn.Hardswish())
            self.norm, self.qkv = nn.LayerNorm(32), nn.Linear(32, 96)
            self.head = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 3))

        def forward(self, x):
            x = self.stem(x)
            up = functional.interpolate(self.down(x), size=x.shape[2:], mode="bilinear")
            tokens = self.norm(torch.cat([x, up], 1).flatten(2).transpose(1, 2))
            batch, count, _ = tokens.shape
            q, k, v = self.qkv(tokens).view(batch, count, 3, 4, 8).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
            return self.head(mixed.reshape(batch, count, -1)).mean(1)

    torch.manual_seed(0)
    axes, file = {"x": {0: "n", 2: "h", 3: "w"}}, io.BytesIO()
    settings = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Network().eval(), (torch.zeros(1, 8, 6, 6),), file, **settings)
    ours = checked(onnx.load_from_string(file.getvalue()), *IMAGES[:2], take_all=False)
    found = set(kinds(ours))
    assert {"group_norm", "layer_norm", "attention", "resize", "silu"} <= found
    assert not found & {"softmax", "erf", "sqrt", "sigmoid"}
    assert [node.op_type for node in ours.graph.node] == ["Graph"]
