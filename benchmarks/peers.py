"""Other libraries' convolutions, each with prepared weights and in its own best layout.

Every function returns calls by name. A call returns a function that gives its (N, K, H, W) result,
so that a peer is checked but never pays for a conversion that it does not need.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from kernelpick.kernels import dtypes
from kernelpick.kernels.operations import Conv2d

sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its silent stub.
import openvino  # noqa: E402

onnxruntime.disable_telemetry_events()

Array = np.ndarray
Calls = dict[str, Callable[[], Callable[[], Array]]]


def pytorch(
    p: Conv2d, x: Array, weight: Array, bias: Array, threads: int, dtype: Any = torch.float32
) -> Calls:
    """Its input and its result have the dtype too, as they would inside a network."""
    torch.set_num_threads(threads)
    geometry = ([sides[0] for sides in p.padding], p.stride, p.dilation, p.groups)
    images, filters, offsets = (torch.from_numpy(each).to(dtype) for each in (x, weight, bias))
    images = images.contiguous(memory_format=torch.channels_last)
    packed = torch.ops.mkldnn._reorder_convolution_weight(filters, *geometry, p.input)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return {"PyTorch": lambda: _later(convolve(images, packed, offsets, *geometry, "none", [], ""))}


def pytorch_linear(a: Array, weight: Array, bias: Array, threads: int, dtype: Any) -> Calls:
    """oneDNN's product by a packed (n, k) weight."""
    torch.set_num_threads(threads)
    rows, matrix, offsets = (torch.from_numpy(each).to(dtype) for each in (a, weight, bias))
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix, len(a))
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return {"PyTorch": lambda: _later(multiply(rows, packed, offsets, "none", [], ""))}


def _later(result: torch.Tensor) -> Callable[[], Array]:
    return lambda: result.float().numpy()


def conv_model(p: Conv2d, weight: Array, bias: Array, channels_last: bool) -> bytes:
    (top, bottom), (left, right) = p.padding
    ends = ("images", "maps") if channels_last else ("x", "y")
    nodes = [
        helper.make_node(
            "Conv",
            [ends[0], "weight", "bias"],
            [ends[1]],
            strides=p.stride,
            pads=[top, left, bottom, right],
            dilations=p.dilation,
            group=p.groups,
        )
    ]
    if channels_last:
        nodes.insert(0, helper.make_node("Transpose", ["x"], ["images"], perm=[0, 3, 1, 2]))
        nodes.append(helper.make_node("Transpose", ["maps"], ["y"], perm=[0, 2, 3, 1]))
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    return _serialized(
        nodes, *([shape[i] for i in order] for shape in (p.input, p.output)), weight, bias
    )


def linear_model(rows: int, weight: Array, bias: Array) -> bytes:
    product = helper.make_node("Gemm", ["x", "weight", "bias"], ["y"], transB=1)
    return _serialized([product], [rows, weight.shape[1]], [rows, len(weight)], weight, bias)


def _serialized(nodes: list[Any], x: list[int], y: list[int], weight: Array, bias: Array) -> bytes:
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("x", x), ("y", y))
    )
    constants = [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")]
    graph = helper.make_graph(nodes, "layer", *ends, constants)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def _in_both_layouts(
    name: str, prepare: Callable[..., Callable[[], Array]]
) -> Callable[..., Calls]:
    def peer(p: Conv2d, x: Array, weight: Array, bias: Array, threads: int) -> Calls:
        def call(channels_last: bool) -> Callable[[], Callable[[], Array]]:
            images = np.ascontiguousarray(x.transpose(0, 2, 3, 1) if channels_last else x)
            run = prepare(conv_model(p, weight, bias, channels_last), images, threads)

            def timed() -> Callable[[], Array]:
                y = run()
                return lambda: y.transpose(0, 3, 1, 2) if channels_last else y

            return timed

        return {f"{name}/nchw": call(False), f"{name}/nhwc": call(True)}

    return peer


def onnx_runtime_session(model: bytes, x: Array, threads: int) -> Callable[[], Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)[0]


class OpenVino:
    """A compiled model with its input in place. Calling it infers, and gives what `Calls` do."""

    def __init__(
        self, model: bytes, x: Array, threads: int, hint: str | None, narrow_ends: bool = False
    ) -> None:
        """With no `hint` of the precision it chooses, as it does for users: bfloat16 where the
        processor has it. With `narrow_ends`, its input and its result are bfloat16."""
        core, self._narrow = openvino.Core(), narrow_ends
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # It would outlast the call, and bind the other peers.
        } | ({"INFERENCE_PRECISION_HINT": hint} if hint else {})
        graph = core.read_model(model)
        if narrow_ends:
            ends = openvino.preprocess.PrePostProcessor(graph)
            for end in (ends.input(), ends.output()):
                end.tensor().set_element_type(openvino.Type.bf16)
            graph, x = ends.build(), dtypes.narrow(x, "bfloat16")
        self._compiled = core.compile_model(graph, "CPU", settings)
        self._request = self._compiled.create_infer_request()
        self._request.get_input_tensor().data.view(x.dtype)[...] = x
        self._y = self._request.get_output_tensor().data

    def __call__(self) -> Callable[[], Array]:
        openvino._pyopenvino.InferRequest.infer(self._request, {}, True, True)
        return self._result

    def _result(self) -> Array:
        return dtypes.widen(self._y.view(dtypes.BFLOAT16), "float32") if self._narrow else self._y

    @property
    def precision(self) -> str:
        """What its convolutions and products really run in, by its own account."""
        layers = (op.get_rt_info() for op in self._compiled.get_runtime_model().get_ops())
        found = {
            layer["runtimePrecision"].astype(str)
            for layer in layers
            if layer["layerType"].astype(str) in ("Convolution", "FullyConnected")
        }
        names = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
        return " and ".join(sorted(names.get(each, each) for each in found))


def openvino_request(model: bytes, x: Array, threads: int) -> Callable[[], Array]:
    request = OpenVino(model, x, threads, "f32")
    return lambda: request()()


onnx_runtime = _in_both_layouts("ONNX Runtime", onnx_runtime_session)
open_vino = _in_both_layouts("OpenVINO", openvino_request)


def ncnn_net(p: Conv2d, x: Array, weight: Array, bias: Array, threads: int) -> Calls:
    """ncnn has no batch axis, so it takes one image after another, in its packed layout."""
    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    (top, bottom), (left, right) = p.padding
    fields = {0: p.weight[0], 1: p.weight[3], 11: p.weight[2], 2: p.dilation[1], 12: p.dilation[0]}
    fields |= {3: p.stride[1], 13: p.stride[0], 4: left, 15: right, 14: top, 16: bottom}
    fields |= {5: 1, 6: weight.size} | ({7: p.groups} if p.groups > 1 else {})
    kind = "ConvolutionDepthWise" if p.groups > 1 else "Convolution"
    layer = f"{kind} conv 1 1 x y " + " ".join(f"{key}={value}" for key, value in fields.items())
    with tempfile.TemporaryDirectory() as folder:
        graph, values = Path(folder, "conv.param"), Path(folder, "conv.bin")
        graph.write_text(f"7767517\n2 2\nInput input 0 1 x\n{layer}\n")
        values.write_bytes(bytes(4) + weight.tobytes() + bias.tobytes())  # Tag 0 means float32.
        net.load_param(str(graph))
        net.load_model(str(values))

    def repacked(mat: Any, lanes: int) -> Any:
        result = ncnn.Mat()
        ncnn.convert_packing(mat, result, lanes, net.opt)
        return result

    widest = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
    lanes = next(n for n in (16, 8, 4, 1) if n <= widest and p.input[1] % n == 0)
    planar = np.ascontiguousarray(x)
    images = [repacked(ncnn.Mat(image).clone(), lanes) for image in planar]

    def run() -> Callable[[], Array]:
        results = []
        for image in images:
            extractor = net.create_extractor()
            extractor.input("x", image)
            results.append(extractor.extract("y", 1)[1])
        return lambda: np.stack([np.array(repacked(result, 1)) for result in results])

    return {"ncnn": run}
