"""Transposed convolutions in ONNX files and in PyTorch programs."""

import numpy as np
import pytest

import kernelpick as kp

X, WEIGHT = (1, 4, 5, 6), (4, 3, 3, 4)


@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [1, 0, 2, 1], "output_padding": [1, 0], "group": 2, "dilations": [1, 2]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID"},
        {"output_shape": [10, 16]},
        {"output_shape": [12, 19], "output_padding": [1, 1]},
    ],
    ids=str,
)
def test_an_onnx_node_gives_the_problem_that_onnx_runtime_computes(tmp_path, attributes):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper, rng = onnx.helper, np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in (X, WEIGHT))
    graph = helper.make_graph(
        [helper.make_node("ConvTranspose", ["x", "w"], ["y"], strides=[2, 3], **attributes)],
        "layer",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, X)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(weight, "w")],
    )
    path = tmp_path / "layer.onnx"
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    [problem] = kp.read_workload(path).counts
    [expected] = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(kp.plan(problem, weight)(x), expected, atol=1e-4)


def test_recording_and_exporting_find_the_same_layers(tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    model = nn.Sequential(
        nn.ConvTranspose2d(4, 6, (3, 4), 2, (1, 0), (1, 0), groups=2, dilation=(1, 2)),
        nn.Flatten(2),
        nn.ConvTranspose1d(6, 2, 8, 4, 2),
        nn.Unflatten(2, (2, 2, -1)),
        nn.ConvTranspose3d(2, 2, 2, 2),
    )
    layers = {
        kp.ConvTranspose2d(X, WEIGHT, 2, (1, 0), (1, 0), 2, (1, 2)): 1,
        kp.ConvTranspose2d((1, 6, 1, 170), (6, 2, 1, 8), (1, 4), (0, 2)): 1,
    }
    with kp.record() as recorded:
        model(torch.ones(X))
    torch.export.save(torch.export.export(model, (torch.ones(X),)), tmp_path / "model.pt2")
    for workload in (recorded, kp.read_workload(tmp_path / "model.pt2")):
        assert (workload.counts, workload.skipped) == (layers, {"3-D transposed convolution": 1})
