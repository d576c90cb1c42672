"""The library as a server meets it: bad nodes, threads, caches and settings."""

import json
import random
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx_operator.hand_built import (
    LIBRARY,
    Fixed,
    assert_close,
    feeds,
    node_model,
    normal,
    options_with,
    ours,
    session_of,
    spelled,
    theirs,
)
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.operations.mobile_block.problem import MobileBlock
from kernelpick.selector.bundle.gathering import bundle_for_this_processor
from kernelpick.selector.choosing.dispatch import default_selector
from kernelpick.selector.store.records import Timing, Timings

REFUSED = (Fail, InvalidArgument, RuntimeException)
X, WEIGHT = normal(1, 8, 12, 12), Fixed(normal(16, 8, 3, 3))


def traced(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("lines", "attributes", "cause"),
    [
        ("abs %0", {"version": 2}, "its version is 2, and this kernelpick reads 1 to 1"),
        ("abs %0", {"version": "1"}, "it needs the integer attribute version"),
        ("abs %0", {"program": 3}, "it needs the string attribute program"),
        ("abs %0", {"program": "input\ninput"}, "its program has no output"),
        (
            "abs %0",
            {"program": "input\noutput %0"},
            "has 2 inputs and 1 outputs, but its program has 1",
        ),
        ("abs %0", {"program": b"\xff\0\xfe"}, r"no operation named '\?\?\?'"),
        ("abs %0", {"program": "\n" * (17 << 20)}, "at most 16 MiB"),
        ("abs %0", {"max_error": -1.0}, "its max_error must be positive"),
        ("tan %0", {}, "line 2 of its program: .* has no operation named 'tan'"),
        ("abs %2", {}, "'%2' is not an earlier line"),
        ("abs %-1", {}, "'%-1' is not an earlier line"),
        ("abs %0 %1", {}, "abs has too many operands"),
        ("add %0", {}, "add has too few operands"),
        ("dim %0 axis=0; abs %2", {}, "'%2' is not a tensor"),
        ("reshape %0 shape=%1", {}, "'%1' is not a size"),
        ("reshape %0 shape=99999999999999999999", {}, "is not a 64-bit integer"),
        ("reshape %0", {}, "reshape needs the option 'shape'"),
        ("softmax %0 axis=0 axis=1", {}, "softmax has 'axis' twice"),
        ("softmax %0 axes=0", {}, "softmax has no option 'axes'"),
        ("abs %1; conv %0 %2", {}, "'%2' is not an input"),
        ("conv %0 %1 activation=elu", {}, "activation cannot be 'elu'"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_malformed_node_is_refused_as_the_model_loads(lines, attributes, cause):
    with pytest.raises(REFUSED, match=f"kernelpick: cannot load the node 'stretch': .*{cause}"):
        session_of(node_model(lines, [X, WEIGHT], **attributes))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("conv %0 %1 group=2", r"line 2 \(conv\): a weight of shape \(16, 8, 3, 3\) in 2 groups"),
        ("conv %0 %1 strides=0,1", "strides must be 2 integers from 1"),
        ("conv %0 %1 %1", "the bias has the shape"),
        ("conv %0 %1 dilations=9,9", "leaves nothing of a tensor"),
        ("add %0 %1", "do not broadcast"),
        ("matmul %0 %1", "cannot multiply"),
        ("reshape %0 shape=7,-1", r"cannot reshape \(1, 8, 12, 12\)"),
        ("softmax %0 axis=4", "a tensor of 4 axes has no axis 4"),
        ("element %0 index=0; abs %0", "sizes must be int32 or int64"),
        ("size_divide 1 0; abs %0", "cannot divide by zero"),
        ("constant value=0 shape=4294967296,4294967296", r"would exceed 2\*\*48 elements"),
        ("resize %0 sizes=1,8,1,1000000000", r"more than 2\*\*27 positions"),
        ("constant value=1 shape=16777216,16777216; softmax %2; sum %3", "out of memory"),
    ],
)
def test_inputs_that_do_not_suit_the_program_fail_the_call(lines, cause):
    with pytest.raises(REFUSED, match=f"kernelpick: .*{cause}"):
        ours(lines, X, WEIGHT)


def test_an_input_of_another_type_fails_the_call():
    with pytest.raises(REFUSED, match="its input 0 is not float32, int32, int64 or bool"):
        ours("abs %0", X.astype(np.float16))


def test_a_damaged_program_runs_or_fails_with_a_status():
    folder = Path(__file__).parent
    stored = json.loads((folder / "program-1.json").read_text())["inputs"]
    inputs = [np.array(each["values"], each["dtype"]).reshape(each["shape"]) for each in stored]
    parts = re.split(r"(-?\d+)", (folder / "program-1.txt").read_text())
    draw, outputs, ran = random.Random(0), "".join(parts).count("output "), 0
    for _ in range(150):
        damaged = list(parts)
        damaged[draw.randrange(1, len(parts), 2)] = str(
            draw.choice([*range(-2, 12), 2**62, -(2**63)])
        )
        model = node_model("output;" * (outputs - 1) + "output", inputs, program="".join(damaged))
        try:
            ran += len(session_of(model).run(None, feeds(inputs))) == outputs
        except REFUSED as error:
            assert "kernelpick: " in str(error)
    assert 10 < ran < 140


def test_calls_of_many_sizes_run_at_once_and_a_failure_harms_no_other():
    session = session_of(
        node_model("conv %0 %1; softmax %2 axis=1", [X, WEIGHT]), options_with(3, told=False)
    )
    images = [normal(1, 8, 8 + i % 9, 20 + i) for i in range(80)]
    expected = [theirs("Softmax", theirs("Conv", x, WEIGHT), axis=1) for x in images]

    def call(seed):
        for i in random.Random(seed).choices(range(len(images)), k=60):
            assert_close(session.run(None, {"x0": images[i]})[0], expected[i], 1e-4)
            with pytest.raises(REFUSED, match="does not suit"):
                session.run(None, {"x0": images[i][:, :3].copy()})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))


@pytest.mark.parametrize("threads", [1, 3])
def test_it_counts_the_sessions_threads(capfd, threads):
    x, weight = normal(1, 64, 56, 56), Fixed(normal(64, 64, 3, 3))
    options = options_with(threads, log_level=1, told=False)
    session, counts = session_of(node_model("conv %0 %1", [x, weight]), options), []
    deadline = time.monotonic() + 120
    # On a busy machine a thread may come too late for the count, and be noticed in a later call.
    while threads not in counts and time.monotonic() < deadline:
        session.run(None, {"x0": x})
        counts += map(int, re.findall(r"for the device \S+-(\d+)t", capfd.readouterr().err))
    assert max(counts) == threads


def test_sizes_and_weights_that_are_inputs_are_read_in_every_call():
    lines = "conv %0 %1; element %2 index=0; reshape %3 shape=%4,-1"
    session = session_of(node_model(lines, [X, WEIGHT.array, np.int64([1])]))
    for seed, rows in enumerate([2, 2, 4]):
        weight = normal(16, 8, 3, 3, seed=seed)
        [got] = session.run(None, feeds([X, weight, np.int64([rows])]))
        assert_close(got, theirs("Conv", X, weight).reshape(rows, -1))


@pytest.mark.parametrize(("steps", "most"), [(1, 512), (1024, 16)])
def test_it_keeps_the_plans_of_the_latest_sizes(capfd, steps, most):
    lines = ";".join(f"softmax %{line}" for line in range(steps))
    session = session_of(node_model(lines, [X]), options_with(log_level=1))

    def planned(*sizes):
        for size in sizes:
            session.run(None, {"x0": normal(size)})
        return list(map(int, re.findall(r"planned stretch for \((\d+)\)", capfd.readouterr().err)))

    sizes = list(range(1, most + 1))
    assert planned(*sizes, *sizes) == sizes
    assert planned(1, most + 1, 1, 3, 2) == [most + 1, 2]


def test_the_verbose_log_times_each_step(capfd):
    ours("conv %0 %1; softmax %2 axis=1", X, WEIGHT, options=options_with(log_level=0))
    steps = re.findall(r"ran line (\d) of stretch in \d+ us: (.*)", capfd.readouterr().err)
    assert {("2", "layer (1, 16, 10, 10)"), ("3", "softmax (1, 16, 10, 10)")} <= set(steps)


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def test_sizes_share_their_weights():
    weight = Fixed(normal(1024, 1024))  # 4 MB
    session = session_of(node_model("matmul %0 %1", [normal(1, 1024), weight]))
    before = resident_mb()
    for rows in range(1, 61):
        session.run(None, {"x0": normal(rows, 1024)})
    assert resident_mb() - before < 48


def test_the_memory_of_one_large_call_is_given_back():
    lines = "element %0 index=0; constant value=1 shape=%1,1024; softmax %2; sum %3"
    session = session_of(node_model(lines, [np.int64([1])]))
    session.run(None, {"x0": np.int64([25_000])})  # 100 MB
    after_large = resident_mb()
    for _ in range(130):
        session.run(None, {"x0": np.int64([2])})
    assert resident_mb() < after_large - 80


@pytest.mark.parametrize("max_error", [None, 2e-3])
def test_the_trace_names_each_layers_problem_and_the_kernel_that_python_picks(
    tmp_path, monkeypatch, max_error
):
    monkeypatch.setenv("KERNELPICK_THREADS", "2")
    x, weight = normal(1, 64, 28, 28), Fixed(normal(96, 64, 3, 3))
    limits = {"max_error": max_error} if max_error else {}
    model = node_model("conv %0 %1 pads=1,0,1,2", [x, weight], **limits)
    session = session_of(model, options_with(trace=tmp_path / "trace"))
    start = time.perf_counter()
    for _ in range(2):
        [got] = session.run(None, {"x0": x})
    elapsed_ms = (time.perf_counter() - start) * 1e3
    assert_close(got, theirs("Conv", x, weight, pads=[1, 0, 1, 2]), max_error or 2e-5)
    first, second = traced(tmp_path / "trace")
    problem = kp.Conv2d(x.shape, weight.array.shape, padding=((1, 1), (0, 2)), layout="nhwc")
    assert 0.01 < first.pop("ms") + second.pop("ms") < elapsed_ms
    assert first == second
    assert (first["node"], first["line"], first["op"]) == ("stretch", 2, "conv2d")
    assert kp.Conv2d(**first["problem"]) == problem
    choice = kp.select(problem, **limits)
    ranked = [choice.kernel, *(other.kernel for other in choice.alternatives)]
    assert first["kernel"] == next(name for name in ranked if ".vendor." not in name)


@pytest.fixture
def pinning(tmp_path, monkeypatch):
    """Pins a problem's last candidate that has a word, and gives its name and a bundle."""
    monkeypatch.setenv("KERNELPICK_THREADS", "2")

    def pin(problem, wanted=lambda name: ".vendor." not in name):
        name = [name for name in kp.candidates(problem) if wanted(name)][-1]
        kp.pin(problem, name)
        (tmp_path / "bundle").write_bytes(bundle_for_this_processor())
        return name, tmp_path / "bundle"

    return pin


@pytest.mark.parametrize("by_entry", [False, True])
def test_a_bundle_applies_and_is_read_as_the_library_is_registered(
    tmp_path, monkeypatch, pinning, by_entry
):
    name, bundle = pinning(kp.Conv2d(X.shape, WEIGHT.array.shape, layout="nhwc"))
    monkeypatch.setenv("KERNELPICK_BUNDLE", "overridden" if by_entry else str(bundle))
    options = options_with(trace=tmp_path / "trace", **({"bundle": bundle} if by_entry else {}))
    bundle.unlink()
    assert_close(ours("conv %0 %1", X, WEIGHT, options=options), theirs("Conv", X, WEIGHT))
    assert [(c["kernel"], c["source"]) for c in traced(tmp_path / "trace")] == [(name, "pinned")]


@pytest.mark.parametrize(("expands", "projects"), [(True, True), (False, True), (True, False)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_mobile_block_is_one_kernel_if_the_selector_prefers_that(
    tmp_path, pinning, expands, projects, fused
):
    channels = 16 if expands and projects else 48
    x, window = normal(2, channels, 20, 21), {"pads": [1] * 4, "group": 48}
    held = [
        normal(48, channels, 1, 1) / 4,
        normal(48, 1, 3, 3),
        normal(channels, 48, 1, 1),
        normal(48),
    ]
    problem = MobileBlock(x.shape, 48 * expands, channels * projects)
    _, bundle = pinning(problem, lambda name: (".unfused" not in name) == fused)
    y = np.clip(theirs("Conv", x, held[0]), 0, 6) if expands else x
    y = np.clip(theirs("Conv", y, held[1], held[3], **window), 0, 6)
    lines = [
        "conv %0 %1 activation=relu6" if expands else "reshape %0 shape=0,0,0,0",
        f"conv %5 %2 %4 activation=relu6 {spelled(**window)}",
        *["conv %6 %3 residual=%0"] * projects,
    ]
    options = options_with(trace=tmp_path / "trace", bundle=bundle)
    got = ours(";".join(lines), x, *map(Fixed, held), options=options)
    assert_close(got, theirs("Conv", y, held[2]) + x if projects else y)
    ran = [choice["op"] for choice in traced(tmp_path / "trace")]
    assert ran == ["mobile_block"] if fused else ran[0] == "conv2d"


def test_an_image_filter_stays_planar(tmp_path):
    x, weight = normal(1, 3, 256, 256), Fixed(normal(3, 1, 3, 3))
    got = ours("conv %0 %1 group=3", x, weight, options=options_with(trace=tmp_path / "trace"))
    assert_close(got, theirs("Conv", x, weight, group=3))
    assert traced(tmp_path / "trace")[0]["problem"]["layout"] == "nchw"


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"nhwc": 9.0}, "nhwc"),
        ({"nchw": 9.0}, "nchw"),
        ({"nhwc": 1.0, "nchw": 9.0}, "nhwc"),
        ({"nhwc": 9.0, "nchw": 1.0}, "nchw"),
    ],
)
def test_measurements_decide_the_layout_before_estimates(tmp_path, monkeypatch, times, expected):
    monkeypatch.setenv("KERNELPICK_THREADS", "2")
    x, weight = normal(1, 3, 64, 64), Fixed(normal(3, 1, 3, 3))
    timings = {}
    for layout, ms in times.items():
        problem = kp.Conv2d(x.shape, weight.array.shape, groups=3, layout=layout)
        name = next(name for name in kp.candidates(problem) if ".vendor." not in name)
        timings[problem] = [Timing(name, registry.kernel(name).version, ms)]
    default_selector().store().add([Timings(registry.backend("cpu").device(), timings)])
    kp.reload()
    (tmp_path / "bundle").write_bytes(bundle_for_this_processor())
    options = options_with(trace=tmp_path / "trace", bundle=tmp_path / "bundle")
    ours("conv %0 %1 group=3", x, weight, options=options)
    [layer] = traced(tmp_path / "trace")
    assert (layer["problem"]["layout"], layer["source"]) == (expected, "measured")


def test_registering_twice_is_harmless_unless_the_settings_differ():
    options = options_with()
    options.register_custom_ops_library(str(LIBRARY))
    assert_close(ours("abs %0", X, options=options), np.abs(X))
    options.add_session_config_entry("kernelpick.threads", "1")
    with pytest.raises(REFUSED, match=r"already have the library, with other settings"):
        options.register_custom_ops_library(str(LIBRARY))


def test_bad_settings_are_refused(tmp_path, monkeypatch):
    with pytest.raises(REFUSED, match=r"kernelpick\.threads must be an integer from 0 to 1024"):
        options_with(2000)
    with pytest.raises(REFUSED, match="cannot open the trace"):
        ours("abs %0", X, options=options_with(trace=tmp_path))
    (damaged := tmp_path / "damaged").write_bytes(b"no bundle" * 9)
    with pytest.raises(REFUSED, match=f"cannot read the bundle {damaged}"):
        options_with(bundle=damaged)
    monkeypatch.setenv("KERNELPICK_BUNDLE", str(damaged))
    with pytest.raises(REFUSED, match=f"cannot read the bundle {damaged}"):
        options_with()
