"""ONNX files, torch.export archives and running code."""

import numpy as np
import pytest

from kernelpick import api
from kernelpick.kernels.errors import DataError
from kernelpick.kernels.operations import Conv2d, Matmul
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
    assert workload.skipped == {"transposed convolution": 1}
    assert list(workload.counts) == [
        Conv2d((1, 4, 10, 10), (32, 2, 3, 3), (2, 1), ((0, 2), (1, 3)), groups=2),
        Conv2d((1, 32, 5, 12), (32, 32, 2, 2), padding=((1, 0), (1, 0))),
        Conv2d((1, 32, 5, 12), (32, 32, 2, 2), padding=((0, 1), (0, 1))),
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
    assert (workload.counts, workload.skipped) == (MIXED, {"3-D convolution": 1})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_recording_sees_what_an_export_does(mode):
    model = Mixed()
    with mode(), record() as workload:
        model(torch.ones(2, 4, 8, 8))
    model(torch.ones(2, 4, 8, 8))
    assert (workload.counts, workload.skipped) == (MIXED, {"3-D convolution": 1})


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
