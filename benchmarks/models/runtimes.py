"""A whole model in each other runtime: from a float32 NCHW input to a float32 NCHW result."""

import copy
import logging
import subprocess
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import onnx
import peers
import pnnx
import torch
from onnxruntime import quantization
from torch import Tensor, nn

Call = Callable[[], Any]


def eager(model: nn.Module, x: Tensor) -> dict[str, Call]:
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    images = x.contiguous(memory_format=torch.channels_last)
    return {"eager/nchw": lambda: model(x), "eager/nhwc": lambda: twin(images)}


def inductor(model: nn.Module, x: Tensor) -> dict[str, Call]:
    compiled = torch.compile(copy.deepcopy(model), dynamic=False)
    with torch._inductor.config.patch(freezing=True, cpp_wrapper=True):
        compiled(x)
    return {"torch.compile": lambda: compiled(x)}


def exported(model: nn.Module, x: Tensor, stem: Path) -> Path:
    if not (path := stem.with_suffix(".onnx")).exists():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (x,), path, opset_version=20, dynamo=False)
    return path


def quantized(path: Path, calibration: Tensor | None) -> Path:
    """ONNX Runtime's int8, as its manual advises: calibrated for a convolutional network, and with
    scales found at run time for a transformer, which is given no `calibration`."""
    if (int8 := path.with_suffix(".int8.onnx")).exists():
        return int8
    logging.disable(logging.WARNING)  # It advises a step that folds what the export has folded.
    # Without VNNI, sums of full-range products saturate.
    settings = {"per_channel": True, "reduce_range": not torch.cpu._is_vnni_supported()}
    if calibration is None:
        quantization.quantize_dynamic(path, int8, ["MatMul", "Gemm"], **settings)
    else:
        feeds = iter([{onnx.load(path).graph.input[0].name: calibration.numpy()}])
        reader = types.SimpleNamespace(get_next=lambda: next(feeds, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(path, int8, reader, activation_type=unsigned, **settings)
    logging.disable(logging.NOTSET)
    return int8


def from_onnx(model: nn.Module, x: Tensor, stem: Path) -> dict[str, Call]:
    path, threads = exported(model, x, stem), torch.get_num_threads()
    return {
        "ONNX Runtime": peers.onnx_runtime_session(path.read_bytes(), x.numpy(), threads),
        "OpenVINO": peers.openvino_request(path.read_bytes(), x.numpy(), threads),
    }


def from_pnnx(model: nn.Module, x: Tensor, stem: Path) -> dict[str, Call]:
    """ncnn has no batch axis, so it takes one image after another."""
    graph, weights = stem.with_suffix(".ncnn.param"), stem.with_suffix(".ncnn.bin")
    if not graph.exists():
        torch.jit.trace(model, x[:1]).save(script := stem.with_suffix(".pt"))
        converter = Path(pnnx.__file__).with_name("pnnx")
        command = [converter, script.name, f"inputshape={[1, *x.shape[1:]]}", "fp16=0"]
        subprocess.run(command, cwd=stem.parent, capture_output=True, check=True)
    net = ncnn.Net()
    net.opt.num_threads = torch.get_num_threads()
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    if net.load_param(str(graph)) or net.load_model(str(weights)):
        return {}
    images = [ncnn.Mat(image).clone() for image in x.numpy()]

    def run() -> np.ndarray:
        results = []
        for image in images:
            extractor = net.create_extractor()
            extractor.input("in0", image)
            results.append(np.array(extractor.extract("out0")[1]))
        return np.stack(results)

    return {"ncnn": run}
