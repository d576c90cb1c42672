"""Models that ONNX Runtime runs are read as it runs them, or are counted as skipped."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from kernelpick.cli import command
from kernelpick.kernels.errors import DataError
from kernelpick.kernels.operations import Attention, Conv2d, Matmul
from kernelpick.selector.workloads.files import read_workload

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")
ort.disable_telemetry_events()

IMPORTS = '"": 17, "com.microsoft": 1, "com.microsoft.nchwc": 1, "local": 1'
NETWORK = """
    a = Conv<pads=[1, 1, 1, 1]>(x, w)
    b = Relu(a)
    c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
    d = Conv(c, v)
    e = Add(d, c)
    f = GlobalAveragePool(e)
    g = Flatten(f)
    h = Gemm<transB=1>(g, u)
    i = Relu(h)
    y = MatMul(i, t)
"""
WEIGHTS = {"w": (32, 3, 3, 3), "v": (32, 32, 1, 1), "u": (10, 32), "t": (10, 4)}


def layers(batch, edge=8):
    return {
        Conv2d((batch, 3, edge, edge), (32, 3, 3, 3), padding=1): 1,
        Conv2d((batch, 32, edge // 2, edge // 2), (32, 32, 1, 1)): 1,
        Matmul(batch, 10, 32, trans_b=True, constant_b=True): 1,
        Matmul(batch, 4, 10, constant_b=True): 1,
    }


def model_of(inputs, body, imports=IMPORTS, functions="", **weights):
    """A weight is an array, or the shape of a float32 one."""
    header = f"<ir_version: 9, opset_import: [{imports}]>"
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {body} }} {functions}")
    model.graph.output[0].ClearField("type")
    for name, weight in weights.items():
        array = np.ones(weight, np.float32) if isinstance(weight, tuple) else np.asarray(weight)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def session(model, level="ORT_DISABLE_ALL", save_as=""):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(save_as)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def ones(model, **sizes):
    return {
        value.name: np.ones(
            [sizes.get(dim.dim_param, dim.dim_value) for dim in value.type.tensor_type.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
        )
        for value in model.graph.input
    }


def output_shape(model, **sizes):
    return session(model).run(["y"], ones(model, **sizes))[0].shape


@pytest.fixture
def read(tmp_path):
    def saved(model, **sizes):
        onnx.save(model, tmp_path / "m.onnx")
        workload = read_workload(tmp_path / "m.onnx", sizes=sizes)
        return workload.counts, workload.skipped

    return saved


def with_inner_shapes(model):
    """Declares every value's shape but the output's, as exporters do."""
    model.graph.value_info.extend(onnx.shape_inference.infer_shapes(model).graph.value_info)
    return model, model.graph.input[0].type.tensor_type.shape.dim


def test_edited_inputs_outweigh_stale_inner_shapes(read):
    model, dims = with_inner_shapes(model_of("float[1, 3, 8, 8] x", NETWORK, **WEIGHTS))
    dims[0].dim_value = 32
    assert output_shape(model) == (32, 4)
    assert read(model) == (layers(32), {})
    dims[0].dim_param, dims[2].dim_param, dims[3].dim_param = "n", "the edge", "the edge"
    assert read(model, **{"n": 5, "the edge": 12}) == (layers(5, 12), {})
    assert read(model)[1] == {"layer of unknown size: give --size 'the edge=N'": 2}


def test_a_reshape_that_keeps_the_old_batch_is_not_believed(read):
    body = "a = Reshape(x, s)\n y = MatMul(a, w)"
    model = model_of("float[32, 2, 3] x", body, s=[1, 6], w=(6, 4))
    assert read(model) == ({}, {"layer of unknown size after Reshape": 1})


def test_shapes_after_an_unknown_operator_are_believed_only_while_current(read):
    body = "a = Relu(x)\n b = local.Mystery(a)\n y = MatMul(b, w)"
    model, dims = with_inner_shapes(model_of("float[1, 3] x", body, w=(6, 4)))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, (1, 6)))
    assert read(model) == ({Matmul(1, 4, 6, constant_b=True): 1}, {"ONNX Mystery": 1})
    dims[0].dim_value = 32
    assert read(model) == ({}, {"ONNX Mystery": 1, "layer of unknown size after Mystery": 1})


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
def test_a_model_that_onnx_runtime_optimized(tmp_path, level):
    session(model_of("float[n, 3, 8, 8] x", NETWORK, **WEIGHTS), level, tmp_path / "m.onnx")
    assert any(node.domain for node in onnx.load(tmp_path / "m.onnx").graph.node)
    workload = read_workload(tmp_path / "m.onnx", sizes={"n": 2})
    assert (workload.counts, workload.skipped) == (layers(2), {})


def bytes_of(*shape):
    return np.ones(shape, np.uint8)


SCALARS = {"s": np.float32(1), "z": np.uint8(0)}
IMAGE, TOKENS = "uint8[2, 6, 7, 4] x", "float[2, 5, 16] x"
POOL = "kernel_shape=[2, 2], strides=[2, 2]"
EXTENSIONS = [
    ("float[2, 4, 7, 9] x", 'FusedConv<activation="Relu", strides=[2, 1]>(x, w)', (6, 4, 3, 3)),
    ("float[5, 3] x", 'FusedGemm<activation="Relu", transA=1>(x, w)', (5, 7)),
    (TOKENS, "FusedMatMul<transA=1, transB=1>(x, w)", (7, 5)),
    (TOKENS, "FusedMatMul<transBatchA=1, transBatchB=1>(x, w)", (16, 5, 3)),
    (TOKENS, "BiasGelu(x, w)", (16,)),
    (TOKENS, "QuickGelu(x)", ()),
    (TOKENS, "SkipLayerNormalization(x, x, w)", (16,)),
    (TOKENS, "Attention<num_heads=2>(x, w, b)", {"w": (16, 24), "b": (24,)}),
    (
        TOKENS,
        "Attention<num_heads=2, qkv_hidden_sizes=[4, 4, 6]>(x, w, b)",
        {"w": (16, 14), "b": (14,)},
    ),
    (TOKENS, "QAttention<num_heads=2>(q, w, b, s, s)", {"w": bytes_of(16, 48), "b": (48,)}),
    (TOKENS, "MultiHeadAttention<num_heads=2>(x, k, w)", {"k": (2, 3, 16), "w": (2, 3, 8)}),
    (
        "float[1, 5, 64] x",
        "GroupQueryAttention<num_heads=2, kv_num_heads=1>(x, , , , , last, total)",
        {"last": np.int32([4]), "total": np.int32(5)},
    ),
    ("int32[2, 5] x", "EmbedLayerNormalization(x, , w, w, , b, b)", {"w": (9, 8), "b": (8,)}),
    (TOKENS, "DynamicQuantizeMatMul(x, w, s)", {"w": bytes_of(16, 3)}),
    (TOKENS, "MatMulIntegerToFloat(q, w, s, s)", {"w": bytes_of(16, 3)}),
    (
        TOKENS,
        "MatMulNBits<K=16, N=3, bits=4, block_size=16>(x, w, b)",
        {"w": bytes_of(3, 1, 8), "b": (3,)},
    ),
    (
        "int64[2, 5] x",
        "GatherBlockQuantized<block_size=16>(w, x, b)",
        {"w": bytes_of(9, 8), "b": (9, 1)},
    ),
    ("uint8[2, 4] x", "QGemm<transB=1>(x, s, z, w, s, z)", {"w": bytes_of(3, 4)}),
    (IMAGE, "QLinearConv<channels_last=1>(x, s, z, w, s, z, s, z)", {"w": bytes_of(5, 4, 3, 3)}),
    (IMAGE, f"NhwcMaxPool<{POOL}>(x)", ()),
    (IMAGE, f"QLinearAveragePool<{POOL}>(x, s, z, s, z)", ()),
    (IMAGE, "QLinearGlobalAveragePool<channels_last=1>(x, s, z, s, z)", ()),
    (IMAGE, "QLinearAdd(w, s, z, x, s, z, s, z)", {"w": bytes_of(4)}),
    (IMAGE, "QLinearConcat<axis=1>(s, z, x, s, z, x, s, z)", ()),
    (TOKENS, "QuantizeLinear(x, s, z)", ()),
    (IMAGE, "DequantizeLinear(x, s, z)", ()),
]


@pytest.mark.parametrize(
    ("inputs", "node", "weights"),
    [
        *((inputs, f"com.microsoft.{node}", weights) for inputs, node, weights in EXTENSIONS),
        (TOKENS, "SimplifiedLayerNormalization(x, w)", (16,)),
        (TOKENS, "MeanVarianceNormalization<axes=[0]>(x)", ()),
        ("float[1, 2, 5, 5] x", f"MaxPool<{POOL}, pads=[1, 1, 1, 1], ceil_mode=1>(x)", ()),
    ],
    ids=lambda value: value.rpartition("(")[0] if isinstance(value, str) else "",
)
def test_the_layer_after_an_operator_has_the_size_that_it_runs_at(read, inputs, node, weights):
    weights = SCALARS | (weights if isinstance(weights, dict) else {"w": weights})
    weights["q"] = bytes_of(2, 5, 16)
    node = f", mask = {node}" if "Embed" in node else f" = {node}"
    *stack, rows, columns = output_shape(model_of(inputs, f"y{node}", **weights))
    body = f"o{node}\n f = Cast<to=11>(o)\n y = MatMul(f, tail)"
    counts, _ = read(model_of(inputs, body, tail=np.ones((1, columns, 11)), **weights))
    assert (
        Matmul(rows, 11, columns, np.prod(stack, dtype=int), dtype="float64", constant_b=True)
        in counts
    )


def test_the_products_in_fused_operators_are_read(read):
    body = """
        a = com.microsoft.Attention<num_heads=2>(x, w, b)
        c = com.microsoft.FusedMatMul<transB=1>(a, a)
        y = com.microsoft.MatMulNBits<K=5, N=3, block_size=16>(c, w, b)
    """
    assert read(model_of(TOKENS, body, w=(16, 48), b=(48,))) == (
        {
            Matmul(10, 48, 16, constant_b=True): 1,
            Attention((2, 2, 5, 8), (2, 2, 5, 8), layout="blhd"): 1,
            Matmul(5, 5, 16, 2, trans_b=True): 1,
        },
        {"ONNX MatMulNBits": 1},
    )


def tokens_over(key, value=None, query=(2, 2, 5, 8), **options):
    return Attention(query, key, value, **{"layout": "blhd"} | options)


@pytest.mark.parametrize(
    ("node", "weights", "expected"),
    [
        (
            "Attention<q_num_heads=2, kv_num_heads=1, is_causal=1, scale=0.5>(x, k, k)",
            {"k": (2, 5, 8)},
            tokens_over((2, 1, 5, 8), causal=True, scale=0.5),
        ),
        (
            "Attention<scale=0.35355339>(q, k, v, m)",
            {"q": (2, 2, 5, 8), "k": (2, 2, 7, 8), "v": (2, 2, 7, 3), "m": (5, 7)},
            tokens_over((2, 2, 7, 8), (2, 2, 7, 3), mask=True, layout="bhld"),
        ),
        (
            "com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, , p)",
            {"w": (16, 48), "b": (48,), "p": (2, 2, 2, 6, 8)},
            tokens_over((2, 2, 11, 8), mask=True),
        ),
        (
            "com.microsoft.MultiHeadAttention<num_heads=2>(x, k, v)",
            {"k": (2, 3, 16), "v": (2, 3, 8)},
            tokens_over((2, 2, 3, 8), (2, 2, 3, 4)),
        ),
        (
            "com.microsoft.MultiHeadAttention<num_heads=2>(x, k)",
            {"k": (2, 3, 2, 2, 8)},
            tokens_over((2, 2, 3, 8)),
        ),
        (
            "com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, , , p, p, n, n)",
            {"q": (2, 1, 32), "p": (2, 1, 9, 8), "n": np.int32([9, 9])},
            Attention((2, 2, 1, 8), (2, 1, 10, 8)),
        ),
    ],
    ids=lambda value: value.partition("<")[0] if isinstance(value, str) else "",
)
def test_attention_is_read_with_its_cache(read, node, weights, expected):
    counts, skipped = read(model_of(TOKENS, f"y = {node}", IMPORTS.replace("17", "23"), **weights))
    assert [problem for problem in counts if problem.op == "attention"] == [expected]
    assert not skipped


def test_a_channels_last_convolution_keeps_its_layout(read):
    body = "a = com.microsoft.NhwcConv(x, w)\n y = com.microsoft.NhwcFusedConv(a, v)"
    counts, _ = read(model_of("float[1, 8, 9, 4] x", body, w=(6, 3, 3, 4), v=(2, 6, 1, 1)))
    assert list(counts) == [
        Conv2d((1, 4, 8, 9), (6, 4, 3, 3), layout="nhwc"),
        Conv2d((1, 6, 6, 7), (2, 6, 1, 1), layout="nhwc"),
    ]


@pytest.mark.parametrize("imports", ['"": 17', '"ai.onnx": 17', '"com.microsoft": 1'])
def test_an_operator_set_need_not_be_imported(read, imports):
    body = "a = com.microsoft.Gelu(x)\n y = MatMul(a, w)"
    model = model_of("float[2, 3] x", body, imports, w=(3, 4))
    assert read(model) == ({Matmul(2, 4, 3, constant_b=True): 1}, {})


def test_nodes_need_not_be_in_order(read):
    body = "\n".join(reversed(NETWORK.splitlines()))
    model = model_of("float[2, 3, 8, 8] x", body, **WEIGHTS)
    assert output_shape(model) == (2, 4)
    assert read(model) == (layers(2), {})


def test_functions_keep_their_own_operator_set_and_defaults(read):
    functions = """
        <domain: "local", opset_import: ["": 11, "local": 1]>
        Outer (p, q) => (r) { s = Unsqueeze<axes=[0]>(p)  r = local.Inner(s, q) }
        <domain: "local", opset_import: ["": 14]>
        Inner <step: ints = [2, 2]> (p, q) => (r) { r = Conv<strides: ints = @step>(p, q) }
    """
    body = "a = local.Outer(x, w)\n y = local.Inner<step=[1, 1]>(a, w)"
    counts, skipped = read(model_of("float[4, 9, 9] x", body, IMPORTS, functions, w=(4, 4, 3, 3)))
    assert not skipped
    assert list(counts) == [
        Conv2d((1, 4, 9, 9), (4, 4, 3, 3), stride=2),
        Conv2d((1, 4, 4, 4), (4, 4, 3, 3)),
    ]


def test_a_function_that_calls_itself_is_refused(read):
    function = '<domain: "local", opset_import: ["local": 1]> F (p) => (r) { r = local.F(p) }'
    with pytest.raises(DataError, match="cycle"):
        read(model_of("float[1] x", "y = local.F(x)", IMPORTS, function))


def test_a_branch_that_the_sizes_decide_is_read(read):
    body = """
        n = Shape<end=1>(x)
        single = Equal(n, one)
        a = If<then_branch=t () => (float[1, 4] p) { p = MatMul(x, w) },
               else_branch=e () => (float[1, 4] q) { q = Gemm<transB=1>(x, v) }>(single)
        y = MatMul(a, v)
    """
    model = model_of("float[n, 3] x", body, one=[1], w=(3, 4), v=(4, 3))
    assert list(read(model, n=[1, 6])[0]) == [
        Matmul(1, 4, 3, constant_b=True),
        Matmul(1, 3, 4, constant_b=True),
        Matmul(6, 4, 3, trans_b=True, constant_b=True),
        Matmul(6, 3, 4, constant_b=True),
    ]


def test_stale_shapes_in_a_branch_are_not_believed(read):
    body = """
        a = If<then_branch=t () => (float[1, 3] p) { p = Abs(x) },
               else_branch=e () => (float[1, 3] q) { q = Neg(x) }>(c)
        y = MatMul(a, w)
    """
    model = model_of("float[32, 3] x, bool c", body, w=(3, 4))
    assert read(model) == ({Matmul(32, 4, 3, constant_b=True): 1}, {})


def test_a_known_size_of_a_shape_that_depends_on_data(read):
    body = """
        found = NonZero(x)
        shape = Shape(found)
        rank = Gather(shape, first)
        a = ConstantOfShape(rank)
        b = MatMul(a, w)
        c = Cast<to=1>(found)
        y = MatMul(a, c)
    """
    assert read(model_of("float[5, 3] x", body, first=[0], w=(2, 4))) == (
        {Matmul(1, 4, 2, constant_b=True): 1},
        {"layer of unknown size after NonZero": 1},
    )


def test_sizes_are_known_again_after_a_masked_update(read):
    body = """
        found = NonZero(x)
        places = Transpose(found)
        picked = GatherND(x, places)
        large = GreaterOrEqual(picked, picked)
        flags = Cast<to=1>(large)
        total = ReduceSum(flags)
        changed = com.microsoft.Gelu(picked)
        updated = ScatterND(x, places, changed)
        scaled = Mul(updated, total)
        y = MatMul(scaled, w)
    """
    model = model_of("float[5, 3] x", body, '"": 15, "com.microsoft": 1', w=(3, 4))
    assert output_shape(model) == (5, 4)
    assert read(model) == ({Matmul(5, 4, 3, constant_b=True): 1}, {})


@pytest.fixture
def decoder(tmp_path):
    body = "old = MatMul(cache, w)\n all = Concat<axis=1>(old, x)\n y = MatMul(all, w)"
    model = model_of("float[n, 1, 4] x, float[n, past, 4] cache", body, w=(4, 4))
    onnx.save(model, tmp_path / "decoder.onnx")
    return tmp_path / "decoder.onnx"


def test_a_size_may_be_zero(decoder):
    workload = read_workload(decoder, sizes={"past": 0})
    assert workload.counts == {Matmul(1, 4, 4, constant_b=True): 1}
    assert workload.skipped == {"empty layer": 1}


def test_a_repeated_size_is_read_at_every_combination(decoder):
    sizes = [f"--size={size}" for size in ("n=1", "past=0", "n=10", "past=2", "n=1")]
    result = CliRunner().invoke(command(), ["workload", str(decoder), "--json", *sizes])
    rows = {row["problem"]["m"]: row["count"] for row in json.loads(result.stdout)}
    assert rows == {1: 1, 2: 1, 3: 1, 10: 1, 20: 1, 30: 1}


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"past": -1}, "past must be an integer from 0"),
        ({"past": []}, "at least one value"),
        ({"past": [*range(20)], "n": [*range(20)]}, "400 combinations, and the most is 256"),
    ],
)
def test_bad_sizes_are_refused(decoder, sizes, message):
    with pytest.raises(DataError, match=message):
        read_workload(decoder, sizes=sizes)
