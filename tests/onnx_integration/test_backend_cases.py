"""The onnx package's own cases, for every operator that is taken."""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import node as node_cases
from onnx_models import rewritten, run

from kernelpick.onnx._lowering import _STANDARD

MODULES = {m.name.replace("_", ""): m.name for m in pkgutil.iter_modules(node_cases.__path__)}
OPERATORS = sorted(name for name in _STANDARD if onnx.defs.has(name))
# No case casts float32 to itself, or gathers one constant index. Whole models cover those.
OPERATORS = [name for name in OPERATORS if name not in ("Cast", "CastLike", "Gather")]
# The cases in float32 that stay with ONNX Runtime.
DECLINED = re.compile(
    r"""attention.*(past|softcap|qk_matmul|padded|nonpad|window|fp16|bf16)
    | batchnorm.*training | training_dropout(?!_zero_ratio$) | training_dropout_zero_ratio
    | dropout.*mask | maxpool_with_argmax | (layer|group)_normalization.*expanded
    | convtranspose_(3d|autopad|output_shape|kernel_shape) | gather_(0|1|2d|negative)
    | pow | resize.*(cubic|antialias|tf_crop|symmetric|axes|not_larger|not_smaller)
    | reduce.*(noop|empty_axes) | wrap | dilations_same
    """,
    re.VERBOSE,
)


def cases_of(operator):
    """Importing an operator's module makes its cases. Those of all operators take minutes."""
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node_cases.__name__}.{MODULES[operator.lower()]}")
    for case in node_cases._NodeTestCases:
        graph = case.model.graph
        ends = [each.type.tensor_type.elem_type for each in graph.output]
        firsts = [each.type.tensor_type.elem_type for each in graph.input[:1]]
        in_float32 = ends[0] == TensorProto.FLOAT and (
            firsts == ends[:1] or operator in ("Where", "ConstantOfShape")
        )
        if [node.op_type for node in graph.node] == [operator] and in_float32:
            yield case


def arrays(values):
    return [
        numpy_helper.to_array(v) if isinstance(v, TensorProto) else np.asarray(v) for v in values
    ]


def prepared(case, operator):
    """The case's model, with constants for all inputs but the first, and its sizes left open."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, [(inputs, outputs)] = model.graph, case.data_sets
    first, *rest = arrays(inputs)
    for value, array in zip(graph.input[1:], rest, strict=True):
        graph.initializer.append(numpy_helper.from_array(array, value.name))
    del graph.input[1:]
    if operator not in ("ConstantOfShape", "Resize", "Squeeze", "Attention"):
        for axis, dim in enumerate(graph.input[0].type.tensor_type.shape.dim):
            dim.dim_param = f"axis{axis}"
    if operator == "LayerNormalization":  # Its mean and deviation are for training.
        del graph.output[1:], graph.node[0].output[1:]
    return model, {graph.input[0].name: first}, arrays(outputs)


@pytest.mark.parametrize("operator", OPERATORS)
def test_backend_cases(operator):
    taken, left = [], []
    for case in cases_of(operator):
        model, feed, wanted = prepared(case, operator)
        ours, _ = rewritten(model, take_all=True)
        if [node.op_type for node in ours.graph.node] != ["Graph"]:
            left.append(case.name)
            continue
        taken.append(case.name)
        if case.name.endswith("large_count_include_pad_is_1_ceil_mode_is_True"):
            wanted = run(model, feed)  # Here ONNX Runtime and the case count the padding otherwise.
        for each in ours.opset_import:  # The onnx package may be ahead of ONNX Runtime.
            each.version = min(each.version, 20)
        ours.ir_version = 9
        for found, expected in zip(run(ours, feed), wanted, strict=False):
            np.testing.assert_allclose(found, expected, 1e-3, 1e-5, err_msg=case.name, strict=True)
    assert taken
    assert [name for name in left if not DECLINED.search(name)] == []
