"""Models of one node, made without the rewriter: ours, or the ONNX operator that a line follows."""

from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from kernelpick import _native

LIBRARY = Path(_native.__file__).with_name("libkernelpick_onnxruntime.so")

onnxruntime.disable_telemetry_events()


class Fixed:
    """Marks an input as an initializer."""

    def __init__(self, array):
        self.array = np.asarray(array)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def model_of(op, inputs, outputs=1, domain="", **attributes):
    """Its inputs are x0, x1 and so on, of any shape. One that is None is left out."""
    names = ["" if each is None else f"x{place}" for place, each in enumerate(inputs)]
    results = [f"y{place}" for place in range(outputs)]
    fed = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in feeds(inputs).items()
    ]
    held = [
        numpy_helper.from_array(each.array, name)
        for name, each in zip(names, inputs, strict=True)
        if isinstance(each, Fixed)
    ]
    node = helper.make_node(op, names, results, "stretch", domain=domain, **attributes)
    given = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.kernelpick", 1)]
    graph = helper.make_graph([node], "one node", fed, given, held)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def feeds(inputs):
    return {f"x{i}": each for i, each in enumerate(inputs) if isinstance(each, np.ndarray)}


def node_model(lines, inputs, **attributes):
    """`lines` come after an `input` line for each input. Without an output, the last is it."""
    lines = ["input"] * len(inputs) + [line.strip() for line in lines.split(";")]
    if not (outputs := sum(line.startswith("output") for line in lines)):
        lines, outputs = [*lines, f"output %{len(lines) - 1}"], 1
    attributes = {"version": 1, "program": "\n".join(lines), **attributes}
    return model_of("Graph", inputs, outputs, "ai.kernelpick", **attributes)


def options_with(threads=2, log_level=4, library=LIBRARY, **entries):
    """The library is told the number of threads, unless `entries` has `told=False`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, log_level
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if entries.pop("told", True):
        entries["threads"] = threads
    for key, value in entries.items():
        options.add_session_config_entry(f"kernelpick.{key}", str(value))
    if library:
        options.register_custom_ops_library(str(library))
    return options


def session_of(model, options=None):
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options or options_with(), ["CPUExecutionProvider"]
    )


def ours(lines, *inputs, options=None, **attributes):
    results = session_of(node_model(lines, inputs, **attributes), options).run(None, feeds(inputs))
    return results[0] if len(results) == 1 else results


def theirs(op, *inputs, **attributes):
    model = model_of(op, inputs, **attributes)
    return session_of(model, options_with(1, library=None)).run(None, feeds(inputs))[0]


def spelled(**options):
    """As a line has them."""
    listed = {k: v if isinstance(v, list | tuple) else [v] for k, v in options.items()}
    return " ".join(f"{name}={','.join(map(str, value))}" for name, value in listed.items())


def assert_close(got, expected, tolerance=2e-5, note=""):
    assert got.shape == expected.shape, note
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, err_msg=str(note))
