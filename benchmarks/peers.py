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

from kernelpick.kernels.operations import Conv2d

sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its silent stub.
import openvino  # noqa: E402

onnxruntime.disable_telemetry_events()

Array = np.ndarray
Calls = dict[str, Callable[[], Callable[[], Array]]]


def pytorch(p: Conv2d, x: Array, weight: Array, bias: Array, threads: int) -> Calls:
    torch.set_num_threads(threads)
    geometry = ([sides[0] for sides in p.padding], p.stride, p.dilation, p.groups)
    images = torch.from_numpy(x).contiguous(memory_format=torch.channels_last)
    packed = torch.ops.mkldnn._reorder_convolution_weight(
        torch.from_numpy(weight), *geometry, p.input
    )
    offsets, convolve = torch.from_numpy(bias), torch.ops.mkldnn._convolution_pointwise.default
    return {"PyTorch": lambda: convolve(images, packed, offsets, *geometry, "none", [], "").numpy}


def _model(p: Conv2d, weight: Array, bias: Array, channels_last: bool) -> bytes:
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
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [shape[i] for i in order])
        for name, shape in (("x", p.input), ("y", p.output))
    )
    constants = [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")]
    graph = helper.make_graph(nodes, "conv", [x], [y], constants)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def _in_both_layouts(
    name: str, prepare: Callable[..., Callable[[], Array]]
) -> Callable[..., Calls]:
    def peer(p: Conv2d, x: Array, weight: Array, bias: Array, threads: int) -> Calls:
        def call(channels_last: bool) -> Callable[[], Callable[[], Array]]:
            images = np.ascontiguousarray(x.transpose(0, 2, 3, 1) if channels_last else x)
            run = prepare(_model(p, weight, bias, channels_last), images, threads)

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


def openvino_request(model: bytes, x: Array, threads: int) -> Callable[[], Array]:
    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # Its default is bfloat16 where the processor has it.
        "ENABLE_CPU_PINNING": False,  # Pinning would outlast the call, and bind the other peers.
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    request.get_input_tensor().data[...] = x
    y = request.get_output_tensor().data

    def run() -> Array:
        openvino._pyopenvino.InferRequest.infer(request, {}, True, True)
        return y

    return run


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
