"""Builds small ONNX models, and runs them with and without the kernels."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import kernelpick.onnx
from kernelpick.onnx._files import ModelFile
from kernelpick.onnx._rewriting import rewrite


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


IMAGE = {"x": normal(1, 16, 20, 20)}
FILTERS = (16, 16, 3, 3)


def parsed(text, opset=17, ir_version=8, **weights):
    """A model in ONNX's text form. A weight is an array, or the shape of a random one."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    for seed, (name, array) in enumerate(weights.items()):
        if isinstance(array, tuple):
            depth = array[0] if len(array) == 2 else np.prod(array[1:])
            array = normal(*array, seed=seed) / np.float32(np.sqrt(depth))
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def convolutions(body="c = Conv(x, w) r = Relu(c) y = Conv(r, w)", **settings):
    return parsed(
        f"g (float[n,16,h,v] x) => (float[n,16,?,?] y) {{ {body} }}", w=FILTERS, **settings
    )


def rewritten(model, **settings):
    file = ModelFile(model.SerializeToString())
    account = rewrite(file, **settings)
    return onnx.ModelProto.FromString(file.as_bytes()), account


def programs(model):
    """The lines of each of the operator's nodes, without those that only name an end or a size."""
    texts = (a.s.decode() for n in model.graph.node for a in n.attribute if a.name == "program")
    plumbing = "input", "output", "constant", "dim", "element", "size_"
    return [[line for line in text.split("\n") if not line.startswith(plumbing)] for text in texts]


def session_of(model):
    """A stock session that knows the operator."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(kernelpick.onnx.library_path())
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def run(model, feed):
    return session_of(model).run(None, feed)


def interface(session):
    ends = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    facts = meta.producer_name, meta.graph_name, meta.description, meta.version, meta.domain
    return (
        [[(v.name, v.type, v.shape) for v in each] for each in ends],
        facts,
        meta.custom_metadata_map,
    )


def assert_alike(ours, theirs, *feeds):
    """Two sessions have the same interface and give the same results."""
    assert interface(ours) == interface(theirs)
    for feed in feeds:
        for found, wanted in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(found, wanted, 0, 1e-4 * np.abs(wanted).max(initial=0))


def checked(model, *feeds, take_all=True):
    """The rewritten model, which is seen to be like the original."""
    ours, _ = rewritten(model, take_all=take_all)
    onnx.checker.check_model(ours)
    assert_alike(session_of(ours), session_of(model), *feeds)
    return ours
