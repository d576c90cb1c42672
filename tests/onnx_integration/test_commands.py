"""`kernelpick optimize`, and sample inputs in `workload` and `tune`."""

import contextlib
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import IMAGE, assert_alike, convolutions, normal, parsed, session_of

import kernelpick as kp
from kernelpick import cli
from kernelpick.cli import tune
from kernelpick.kernels.errors import KernelpickError
from kernelpick.onnx import InferenceSession
from kernelpick.selector.choosing.dispatch import default_selector


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.command()(list(arguments), standalone_mode=False)
    return printed.getvalue()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(convolutions(), "in.onnx")
    onnx.save(convolutions(), "apart.onnx", save_as_external_data=True, location="weights")
    return tmp_path


@pytest.fixture
def selecting():
    """A model whose product has a row for each positive score, and inputs with 100 of those."""
    text = """g (float[n,64] x, float[n] score) => (float[?,96] y) {
        good = Greater(score, zero) rows = Compress<axis=0>(x, good) y = MatMul(rows, w) }"""
    onnx.save(parsed(text, w=(64, 96), zero=np.float32(0)), "selecting.onnx")
    feed = {"x": normal(150, 64), "score": np.arange(150, dtype=np.float32) - 49}
    np.savez("sample.npz", **feed)
    return feed


def test_optimize_says_what_it_took_and_left():
    body = "c = Conv(x, w) f = Floor(c) wide = Cast<to=10>(f) d = Conv(wide, h) y = Cast<to=1>(d)"
    onnx.save(convolutions(body, h=np.ones((16, 16, 3, 3), np.float16)), "in.onnx")
    printed = command("optimize", "in.onnx", "-o", "out.onnx", "--max-error", "2e-3")
    assert "Took 50.5% of the work: 1 of 2 layers, in 1 stretch." in printed
    assert "49.5%  Conv in float16 (1)" in printed
    assert "Floor has no kernel (1)" in printed


def test_external_data_goes_beside_the_output(folder):
    (folder / "out").mkdir()
    command("optimize", "apart.onnx", "-o", "out/model.onnx")
    shutil.move("out", "moved")
    (folder / "weights").unlink()
    assert {path.name for path in (folder / "moved").iterdir()} == {"model.onnx", "model.onnx.data"}
    assert_alike(session_of("moved/model.onnx"), session_of("in.onnx"), IMAGE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.onnx -o ./in.onnx", "part of the model that is being read"),
        ("apart.onnx -o weights", "part of the model that is being read"),
        ("absent.onnx -o out.onnx", "cannot read absent.onnx: No such file"),
        ("weights -o out.onnx", "cannot read weights as an ONNX model"),
        ("in.onnx -o nowhere/out.onnx", "cannot write nowhere/out.onnx"),
        ("in.onnx -o out.onnx --max-error -1", "max_error"),
        ("in.onnx -o out.onnx --refine", "make up inputs for in.onnx: give --size h=N --size v=N"),
        ("in.onnx -o out.onnx --refine --size h=1 --size v=1", "cannot run in.onnx"),
    ],
)
def test_a_refusal_changes_no_file(arguments, message, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(KernelpickError, match=message):
        command("optimize", *arguments.split())
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("location", "../weights", "outside the model's folder"), ("offset", "8", "ends before")],
)
def test_external_data_out_of_bounds(key, value, message, folder):
    model = onnx.load("apart.onnx", load_external_data=False)
    next(each for each in model.graph.initializer[0].external_data if each.key == key).value = value
    (folder / "apart.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(KernelpickError, match=message):
        command("optimize", "apart.onnx", "-o", "out.onnx")
    assert not list(folder.glob("out*"))


def test_a_name_that_is_not_text(folder):
    damaged = convolutions().SerializeToString().replace(b"Relu", b"R\xffl\xfe")
    (folder / "in.onnx").write_bytes(damaged)
    with pytest.raises(KernelpickError, match=r"cannot read in\.onnx as an ONNX model"):
        command("optimize", "in.onnx", "-o", "out.onnx")


@pytest.fixture
def wide():
    """A model with so much work for each element that only one layout comes in question."""
    text = "g (float[1,64,h,v] x) => (float[1,64,?,?] y) { c = Conv(x, w) y = Conv(c, w) }"
    onnx.save(parsed(text, w=(64, 64, 3, 3)), "in.onnx")
    np.savez("image.npz", **(feed := {"x": normal(1, 64, 20, 20)}))
    return feed


def test_refining_stores_times_that_sessions_then_use(folder, wide):
    printed = command("optimize", "in.onnx", "-o", "out.onnx", "--refine", "--inputs", "image.npz")
    assert re.search(r"Refined: \d of 2 problems", printed)
    assert re.search(r"in.onnx takes [\d.]+ ms alone and [\d.]+ ms with the kernels", printed)
    command("optimize", "in.onnx", "-o", "plain.onnx")
    assert (folder / "out.onnx").read_bytes() == (folder / "plain.onnx").read_bytes()
    assert sources_in_a_session("out.onnx", wide) == {"measured"}


def sources_in_a_session(model, feed):
    default_selector().reload()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = default_selector().device().threads
    options.add_session_config_entry("kernelpick.threads", str(options.intra_op_num_threads))
    options.add_session_config_entry("kernelpick.trace", "trace")
    InferenceSession(model, options).run(None, feed)
    return {json.loads(line)["source"] for line in Path("trace").read_text().splitlines()}


def test_sample_inputs_settle_sizes_that_depend_on_data(selecting):
    assert not kp.read_workload("selecting.onnx").counts
    assert list(kp.read_workload("selecting.onnx", inputs=selecting).counts) == [
        kp.Matmul(100, 96, 64, constant_b=True)
    ]
    [row] = json.loads(
        command("workload", "selecting.onnx", "--json", *["--inputs", "sample.npz"] * 2)
    )
    assert (row["problem"]["m"], row["count"]) == (100, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.onnx --inputs sample.npz", "cannot run in.onnx on those inputs.*score"),
        ("selecting.onnx --inputs in.onnx", "numpy.savez"),
        ("selecting.onnx --inputs pickled.npz", "numpy.savez"),
        ("selecting.onnx --inputs absent.npz", "No such file"),
        ("selecting.onnx --inputs sample.npz --size n=1", "both sizes and sample inputs"),
    ],
)
def test_bad_sample_inputs(arguments, message, selecting):
    np.savez("pickled.npz", x=np.array([{}]))
    np.savez("sample.npz", **selecting | (IMAGE if arguments.startswith("in") else {}))
    with pytest.raises(KernelpickError, match=message):
        command("workload", *arguments.split())


def test_a_tune_times_the_operators_layers_and_ends_with_the_gain(wide, monkeypatch):
    asked = {}
    monkeypatch.setattr(tune, "_profile", lambda *given: asked.update(given[-1].calls) or {})
    *_, last = command("tune", "in.onnx", "--inputs", "image.npz", "--budget", "1").splitlines()
    found = re.match(r"In ONNX Runtime, in.onnx takes .*x .* The outputs differ by (.*)\.$", last)
    assert found
    assert float(found[1]) < 1e-4
    by_calls = sorted(asked, key=asked.get, reverse=True)
    assert [problem.layout for problem in by_calls] == ["nhwc", "nhwc", "nchw", "nchw"]


def test_a_tune_says_why_it_measured_no_gain(folder):
    (folder / "weights").unlink()
    printed = command("tune", "apart.onnx", "--size", "h=20", "--size", "v=20", "--budget", "0.1")
    assert re.search("No gain was measured in ONNX Runtime: .*apart.onnx.*No such file", printed)
