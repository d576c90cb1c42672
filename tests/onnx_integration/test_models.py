"""Any model that ONNX Runtime runs still runs, and gives the same."""

import numpy as np
import onnx
import pytest
from onnx_models import FILTERS, IMAGE, checked, convolutions, normal, parsed, programs, rewritten
from onnxruntime import quantization


def operators(graph):
    return [node.op_type for node in graph.node if node.op_type != "Constant"]


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 18, 21])
def test_opsets_and_metadata(opset):
    model = convolutions(opset=opset, ir_version=10)
    model.producer_name, model.doc_string, model.model_version = "someone", "It sees.", 7
    onnx.helper.set_model_props(model, {"labels": "café, 猫"})
    ours = checked(model, IMAGE, take_all=False)
    assert operators(ours.graph) == ["Graph"]
    assert not any(node.metadata_props for node in ours.graph.node)


def test_a_foreign_node_between_two_layers_and_beside_them():
    model = convolutions("c = Conv(x, w) f = Floor(c) a = Add(f, c) y = Conv(a, w)")
    assert operators(checked(model, IMAGE, take_all=False).graph) == ["Graph", "Floor", "Graph"]


def test_an_inner_shape_is_read_without_the_tensor():
    text = """g (float[n,16,h,v] x) => (float[?,?,?,?] y, int64[2] s, int64 count, int64 fixed) {
        c = Conv(x, w) y = Conv(c, w) s = Shape<start=2>(c) count = Size(c)
        whole = Shape(c) fixed = Gather(whole, one) }"""
    ours = checked(parsed(text, w=FILTERS, one=np.int64(1)), IMAGE, take_all=False)
    assert [len(lines) for lines in programs(ours)] == [2]
    assert "c" not in ours.graph.node[0].output


def test_sizes_that_depend_on_data():
    text = """g (float[n,64] x, float[n] score, int64[1] most) => (float[?,?] y) {
        good = Greater(score, zero) rows = Compress<axis=0>(x, good) p = MatMul(rows, w)
        first = Slice(p, start, most) y = MatMul(first, w) }"""
    model = parsed(text, w=(64, 64), zero=np.float32(0), start=np.array([0]))
    feeds = [
        {"x": normal(9, 64), "score": normal(9) + shift, "most": np.array([most])}
        for shift, most in ((0, 2), (0, 3), (9, -1), (-9, 4))
    ]
    assert operators(checked(model, *feeds).graph) == ["Greater", "Compress", "Graph"]


def test_inputs_that_share_a_size_only_by_name():
    text = """g (float[n,8] a, float[n,8] b) => (float[?,8] y) {
        s = Shape(a) ones = ConstantOfShape<value=float[1]{1}>(s)
        p = MatMul(b, w) y = Add(ones, p) }"""
    checked(parsed(text, w=(8, 8)), {"a": normal(3, 8), "b": normal(1, 8)})


def test_branches_and_loops_that_read_outer_values():
    text = """g (float[1,16,20,20] x, bool which, int64 turns) => (float[1,16,20,20] y) {
        c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c)
        b = If(which) <
            then_branch = t () => (float[1,16,20,20] o) { o = Conv<pads=[1,1,1,1]>(c, w) },
            else_branch = e () => (float[1,16,20,20] o) { o = Floor(r) }>
        y = Loop(turns, , b) <body = l (int64 i, bool go, float[1,16,20,20] s)
            => (bool on, float[1,16,20,20] next) {
            on = Identity(go) d = Conv<pads=[1,1,1,1]>(s, w) next = Add(d, r) }> }"""
    feeds = [IMAGE | {"which": np.array(way), "turns": np.array(2)} for way in (True, False)]
    graph = checked(parsed(text, w=FILTERS), *feeds, take_all=False).graph
    assert operators(graph) == ["Graph", "If", "Loop"]
    for body in (graph.node[1].attribute[0].g, graph.node[2].attribute[0].g):
        assert "Graph" in operators(body)
        assert len(body.initializer) == 1  # An outer weight would be prepared in every run.


def test_functions_with_default_attributes():
    text = """g (float[n,16,h,v] x) => (float[n,16,?,?] y) { a = local.Block(x, w)
        y = local.Block<slope=0.5>(a, w) }
        <domain: "local", opset_import: ["": 17]>
        Block <slope: float = 0.25> (i, k) => (o) {
            c = Conv(i, k) o = LeakyRelu<alpha: float = @slope>(c) }"""
    [lines] = programs(checked(parsed(text, ir_version=9, w=FILTERS), IMAGE, take_all=False))
    assert [line.rpartition("=")[2] for line in lines] == ["0.25", "0.5"]


def test_a_weight_that_can_be_overridden_stays_so():
    model = convolutions("c = Conv(x, k) y = Conv(c, w)", k=FILTERS)
    model.graph.input.append(onnx.helper.make_tensor_value_info("k", 1, FILTERS))
    ours = checked(model, IMAGE, IMAGE | {"k": normal(*FILTERS, seed=5)}, take_all=False)
    assert operators(ours.graph) == ["Conv", "Graph"]


def test_before_version_4_a_listed_initializer_is_a_constant():
    model = convolutions(opset=8, ir_version=3)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, FILTERS))
    assert operators(checked(model, IMAGE, take_all=False).graph) == ["Graph"]


def test_weights_that_are_computed_from_constants():
    body = "wide = Cast<to=1>(half) k = Transpose<perm=[1,0,2,3]>(wide) y = Conv(x, k)"
    ours = checked(convolutions(body, half=normal(*FILTERS).astype(np.float16)), IMAGE)
    assert operators(ours.graph) == ["Graph"]
    assert len(ours.graph.initializer) == 1


def test_layers_of_constants_are_left_for_onnx_runtime_to_compute_once():
    body = "n = LayerNormalization(table, scale) p = MatMul(n, w) q = MatMul(x, w) y = Add(p, q)"
    weights = {"table": (128, 256), "scale": (256,), "w": (256, 256)}
    model = parsed(f"g (float[128,256] x) => (float[128,256] y) {{ {body} }}", **weights)
    ours = checked(model, {"x": normal(128, 256)}, take_all=False)
    assert operators(ours.graph) == ["LayerNormalization", "MatMul", "Graph"]
    assert "100.0% of the work: 1 of 1 layers" in str(rewritten(model)[1])


def test_a_layer_of_noise_is_no_constant():
    body = "noise = RandomNormal<shape=[128,256]>() y = MatMul(noise, w)"
    ours, _ = rewritten(parsed(f"g () => (float[128,256] y) {{ {body} }}", w=(256, 256)))
    assert operators(ours.graph) == ["RandomNormal", "Graph"]


def test_casts_that_change_nothing_and_single_indices():
    body = """c = Conv(x, w) a = Cast<to=1>(c) b = CastLike(a, x) last = Gather<axis=2>(b, back)
        row = Gather<axis=2>(b, second) column = Unsqueeze(last, axes) y = Add(row, column)"""
    model = convolutions(body, back=np.int64(-1), second=np.array([1]), axes=np.array([2]))
    assert operators(checked(model, IMAGE).graph) == ["Graph"]


def test_contributed_operators():
    text = """g (float[b,t,64] x) => (float[b,t,64] y) {
        a = com.microsoft.Attention<num_heads=4>(x, qkv, bias3) p = MatMul(a, w)
        n, , , total = com.microsoft.SkipLayerNormalization(p, x, g, b, c) q = MatMul(n, w)
        e = com.microsoft.BiasGelu(q, b) f = com.microsoft.FastGelu(e)
        r = com.microsoft.QuickGelu(f)
        s = com.microsoft.SkipSimplifiedLayerNormalization(r, total, g, c)
        y = com.microsoft.Gelu(s) }"""
    model = parsed(text, qkv=(64, 192), bias3=(192,), w=(64, 64), g=(64,), b=(64,), c=(64,))
    assert operators(checked(model, {"x": normal(2, 7, 64)}).graph) == ["Attention", "Graph"]


@pytest.mark.parametrize("static", [False, True])
def test_quantized_parts_are_left_whole(static, tmp_path):
    onnx.save(convolutions(), tmp_path / "float.onnx")
    paths = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    if static:
        feeds = iter([IMAGE])
        reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
        quantization.quantize_static(*paths, reader)
    else:
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    model = onnx.load(paths[1])
    ours, account = rewritten(model)
    assert ours.graph == model.graph
    assert "Took 0.0% of the work" in str(account)
    assert "in a quantized part (2)" in str(account)


@pytest.mark.parametrize(
    ("text", "weights", "reason"),
    [
        ("(double[99,64] x) => (double[99,64] y) { y = MatMul(x, w) }", np.eye(64), "in double"),
        ("(float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }", (8, 8), "too little work"),
        ("(float[64,64] x) => (float[64,64] y) { y = MatMul(x, w) }", (64, 64), "too little work"),
        (
            "(float[1,64,32,32] x) => (float[?,?,?,?] y) { y = Conv<group=64>(x, w) }",
            (64, 1, 5, 5),
            "too few channels",
        ),
        ("(float[99,99] x) => (float[99,99] y) { y = MatMul(x, x) }", (1,), "no constant weights"),
        (
            "(float[1,16,20,20] x) => (float[?,?,?,?] y) { y = Conv<novel=1>(x, w) }",
            FILTERS,
            "Conv with the attribute novel",
        ),
    ],
)
def test_what_is_left_has_its_reason(text, weights, reason):
    model = parsed(f"g {text}", w=weights)
    ours, account = rewritten(model)
    assert ours == model
    assert reason in str(account)


def test_rewriting_twice_changes_only_the_error_budget():
    once, _ = rewritten(convolutions())
    assert rewritten(once)[0] == once
    twice, account = rewritten(once, max_error=0.25)
    assert (account.stretches, account.earlier) == (0, 1)
    assert onnx.helper.get_node_attr_value(twice.graph.node[0], "max_error") == 0.25


def test_what_is_rounded_gets_no_error_budget():
    model = convolutions("c = Conv(x, w) f = Ceil(c) y = Conv(f, w)")
    first, _, last = rewritten(model, max_error=0.25)[0].graph.node
    assert ["max_error" in (a.name for a in node.attribute) for node in (first, last)] == [0, 1]


def test_nodes_out_of_order_and_a_chain_of_thousands():
    steps = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(1500))
    model = convolutions(f"y = Conv(v1500, w) v0 = Conv(x, w) {steps}")
    assert [len(lines) for lines in programs(checked(model, IMAGE))] == [2]
