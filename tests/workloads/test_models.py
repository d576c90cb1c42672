"""ONNX files, torch.export archives and running code."""

import numpy as np
import pytest

from kernelpick import api
from kernelpick.kernels.errors import DataError
from kernelpick.kernels.operations import Attention, Conv2d, Conv3d, ConvTranspose2d, Matmul
from kernelpick.selector.workloads.aten import is_read, skip_reason
from kernelpick.selector.workloads.files import read_workload
from kernelpick.selector.workloads.recording import record

onnx = pytest.importorskip("onnx")
torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture
def onnx_file(tmp_path):
    def saved(inputs, body, opset=19, **weights):
        text = f'<ir_version: 9, opset_import: ["": {opset}]> g ({inputs}) => (y) {{ {body} }}'
        model = onnx.parser.parse_model(text)
        for name, shape in weights.items():
            array = np.zeros(shape, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
        (tmp_path / "weights").unlink(missing_ok=True)
        return tmp_path / "m.onnx"

    return saved


def test_onnx_shapes_are_inferred_without_the_weights(onnx_file):
    body = """
        a = Conv<pads=[0, 1, 2, 3], strides=[2, 1], group=2>(x, w)
        b = Conv<auto_pad="SAME_LOWER">(a, v)
        c = Conv<auto_pad="SAME_UPPER">(b, v)
        d = ConvTranspose(c, v)
        e = MatMul(c, u)
        f = Transpose<perm=[0, 1, 3, 2]>(e)
        g = MatMul(e, f)
        h = Flatten(g)
        y = Gemm<transB=1>(h, t)
    """
    weights = {"w": (32, 2, 3, 3), "v": (32, 32, 2, 2), "u": (12, 7), "t": (9, 800)}
    workload = read_workload(onnx_file("float[batch, 4, 10, 10] x", body, **weights))
    assert workload.skipped == {}
    assert list(workload.counts) == [
        Conv2d((1, 4, 10, 10), (32, 2, 3, 3), (2, 1), ((0, 2), (1, 3)), groups=2),
        Conv2d((1, 32, 5, 12), (32, 32, 2, 2), padding=((1, 0), (1, 0))),
        Conv2d((1, 32, 5, 12), (32, 32, 2, 2), padding=((0, 1), (0, 1))),
        ConvTranspose2d((1, 32, 5, 12), (32, 32, 2, 2)),
        Matmul(160, 7, 12, constant_b=True),
        Matmul(5, 5, 7, 32),
        Matmul(1, 9, 800, trans_b=True, constant_b=True),
    ]


def test_onnx_symbolic_sizes_are_asked_for(onnx_file):
    path = onnx_file("float[batch, 4, time] x", "y = Conv<dilations=[2]>(x, w)", w=(8, 4, 3))
    assert read_workload(path).skipped == {"layer of unknown size: give --size time=N": 1}
    counts = read_workload(path, sizes={"time": 50, "batch": 3}).counts
    assert counts == {Conv2d((3, 4, 1, 50), (8, 4, 1, 3), dilation=(1, 2)): 1}
    with pytest.raises(
        DataError, match="no input has a size named tim; the names are: batch, time"
    ):
        read_workload(path, sizes={"tim": 50})


def test_onnx_shapes_that_the_graph_computes(onnx_file):
    body = """
        s = Shape(x)
        row = Constant<value=int64[1, 2] {1, 2}>()
        two = Squeeze<axes=[0]>(row)
        less = Div(s, two)
        more = Mul(less, two)
        same = Equal(less, s)
        kept = Where(same, more, less)
        a = ConstantOfShape(kept)
        y = MatMul(a, w)
    """
    path = onnx_file("float[tokens, 12] x", body, opset=11, w=(6, 200))
    assert read_workload(path, sizes={"tokens": 5}).counts == {
        Matmul(5, 200, 6, constant_b=True): 1
    }


def test_onnx_quantized_and_conditional_layers_are_named(onnx_file):
    body = """
        a = DequantizeLinear(x, s)
        b = MatMul(a, a)
        y = If<then_branch=t () => (p) { p = MatMul(b, b) },
               else_branch=e () => (q) { q = Abs(b) }>(c)
    """
    workload = read_workload(onnx_file("int8[4, 4] x, float s, bool c", body))
    assert (workload.counts, workload.skipped) == ({}, {"int8 product": 1, "layer inside If": 1})


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_that_is_not_onnx_is_refused(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(DataError, match="as an ONNX model"):
        read_workload(tmp_path / "m.onnx")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.line = nn.Conv2d(4, 4, 3, padding="same"), nn.Conv1d(4, 6, 5, 2, 1)
        self.volume, self.linear = nn.Conv3d(1, 1, 1), nn.Linear(31, 7)

    def forward(self, x):
        x = self.volume(self.image(self.image(x))[:, None])[:, 0]
        with torch.no_grad():
            x = self.linear(self.line(x.flatten(2)))
        return x @ x.transpose(1, 2)


MIXED = {
    Conv3d((2, 1, 4, 8, 8), (1, 1, 1, 1, 1)): 1,
    Conv2d((2, 4, 8, 8), (4, 4, 3, 3), padding=1): 2,
    Conv2d((2, 4, 1, 64), (6, 4, 1, 5), (1, 2), (0, 1)): 1,
    Matmul(12, 7, 31, trans_b=True, constant_b=True): 1,
    Matmul(6, 6, 7, 2, trans_b=True): 1,
}


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program(tmp_path, decomposed):
    dynamic = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(Mixed(), (torch.ones(2, 4, 8, 8),), dynamic_shapes=dynamic)
    torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "m.pt2")
    workload = read_workload(tmp_path / "m.pt2")
    assert (workload.counts, workload.skipped) == (MIXED, {})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_recording_sees_what_an_export_does(mode):
    model = Mixed()
    with mode(), record() as workload:
        model(torch.ones(2, 4, 8, 8))
    model(torch.ones(2, 4, 8, 8))
    assert (workload.counts, workload.skipped) == (MIXED, {})


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(5, 4))
        self.filters = nn.Parameter(torch.ones(6, 2, 1))

    def forward(self, x):
        return self.function(self, x)


def exported(model, x, folder):
    torch.export.save(torch.export.export(model, (x,)), folder / "m.pt2")
    return read_workload(folder / "m.pt2")


def recorded(model, x):
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode(), record() as workload:
            model(x)
        yield workload


def spellings(model, x):
    rows, row, weight = x[0], x[0, 0], model.weight
    return (
        torch.linalg.matmul(x, weight.T),
        torch.inner(x, weight),
        torch.inner(rows, rows),
        torch.inner(rows, row.sum()),
        (torch.inner(row, row), torch.dot(row, row), torch.vdot(row, row), row @ row),
        torch.zeros(3, 5).addmm_(rows, weight.T),
        torch._addmm_activation(torch.zeros(5), rows, weight.T),
    )


def autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        lower = nn.functional.linear(x, model.weight), nn.functional.conv1d(x[:, :2], model.filters)
        with torch.autocast("cpu", enabled=False):
            return lower, nn.functional.linear(x, model.weight)


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (
            spellings,
            {
                Matmul(6, 5, 4, trans_b=True, constant_b=True): 2,
                Matmul(3, 3, 4, trans_b=True): 1,
                Matmul(1, 1, 4): 4,
                Matmul(3, 5, 4, trans_b=True, constant_b=True): 2,
            },
        ),
        (
            autocast,
            {
                Matmul(6, 5, 4, trans_b=True, dtype="bfloat16", constant_b=True): 1,
                Conv2d((2, 2, 1, 4), (6, 2, 1, 1), dtype="bfloat16"): 1,
                Matmul(6, 5, 4, trans_b=True, constant_b=True): 1,
            },
        ),
    ],
)
def test_every_spelling_and_type_is_read(tmp_path, function, counts):
    model, x = Calling(function), torch.ones(2, 3, 4)
    for workload in (exported(model, x, tmp_path), *recorded(model, x)):
        assert (workload.counts, workload.skipped) == (counts, {})


def test_contractions_are_recorded_as_their_products_and_skipped_in_an_export(tmp_path):
    def contractions(_, x):
        return (
            torch.linalg.multi_dot([x, x, x]),
            torch.linalg.matrix_power(x, 2),
            torch.tensordot(x, x, 1),
            torch.einsum("ij,jk->ik", x, x),
        )

    model, x = Calling(contractions), torch.ones(4, 4)
    assert exported(model, x, tmp_path).skipped == {"tensor contraction": 4}
    for workload in recorded(model, x):
        assert (workload.counts, workload.skipped) == ({Matmul(4, 4, 4): 5}, {})


@pytest.mark.parametrize(
    ("operator", "reason"),
    [
        ("aten::lstm_cell", "recurrent layer"),
        ("aten::mkldnn_convolution", "aten::mkldnn_convolution"),
        ("aten::_weight_int8pack_mm", "aten::_weight_int8pack_mm"),
        ("mkldnn::_linear_pointwise", "mkldnn::_linear_pointwise"),
        ("custom::matmul", "custom::matmul"),
        ("quantized::matmul", "quantized layer"),
        ("quantized::conv2d_relu", "quantized layer"),
        ("quantized::linear_prepack", None),
        ("aten::upsample_linear1d", None),
        ("aten::cummax", None),
    ],
)
def test_other_layers_are_named(operator, reason):
    assert not is_read(*operator.split("::"))
    assert skip_reason(*operator.split("::")) == reason


def test_recording_names_the_backward_pass():
    layer = nn.Linear(3, 4)
    with record() as workload:
        layer(torch.ones(2, 3, requires_grad=True)).sum().backward()
    assert workload.counts == {Matmul(2, 4, 3, trans_b=True, constant_b=True): 1}
    assert workload.skipped == {"backward pass": 2}


def test_recording_counts_each_of_our_calls_once():
    a, problem = np.ones((8, 8), np.float32), Matmul(8, 8, 8)
    kernels = api.candidates(problem)
    with record() as workload:
        for kernel in kernels:
            api.matmul(a, a, kernel=kernel)
    assert workload.counts == {problem: len(kernels)}


class Attends(nn.Module):
    def forward(self, x, mask):
        attend = nn.functional.scaled_dot_product_attention
        q = x.transpose(1, 2)
        k = q[:, :2].contiguous()
        return attend(q, k, k, is_causal=True, enable_gqa=True), attend(k, k, k, mask, scale=0.5)


def test_attention_in_a_program_and_in_running_code(tmp_path):
    example = torch.ones(3, 5, 4, 8), torch.ones(5, 5, dtype=torch.bool)
    expected = {
        Attention((3, 4, 5, 8), (3, 2, 5, 8), causal=True, layout="blhd"): 1,
        Attention((3, 2, 5, 8), (3, 2, 5, 8), mask=True, scale=0.5): 1,
    }
    torch.export.save(torch.export.export(Attends(), example), tmp_path / "m.pt2")
    assert read_workload(tmp_path / "m.pt2").counts == expected
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), record() as workload:
            Attends()(*example)
        assert (workload.counts, workload.skipped) == (expected, {})
