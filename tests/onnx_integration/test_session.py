"""`kernelpick.onnx.InferenceSession` is ONNX Runtime's, in all but its kernels."""

import gc
import json
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import IMAGE, assert_alike, convolutions, normal

import kernelpick as kp
from kernelpick.kernels.errors import KernelpickWarning, ProblemError
from kernelpick.onnx import InferenceSession, _files, library_path

SMALL = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}


@pytest.fixture
def path(tmp_path):
    onnx.save(convolutions(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def traced(tmp_path):
    """Options that trace, and the function that reads the calls that the kernels have had."""
    options, trace = onnxruntime.SessionOptions(), tmp_path / "trace"
    options.add_session_config_entry("kernelpick.trace", str(trace))
    return options, lambda: list(map(json.loads, trace.read_text().splitlines()))


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_paths_and_bytes(form, path, traced):
    options, calls = traced
    session = InferenceSession(form(path), options, providers=["CPUExecutionProvider"])
    assert isinstance(session, onnxruntime.InferenceSession)
    assert_alike(session, onnxruntime.InferenceSession(path), IMAGE)
    assert len(calls()) == 2


def test_options_keep_their_settings_and_serve_again(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    theirs = onnxruntime.InferenceSession(path, options)
    options.register_custom_ops_library(library_path())
    for _ in range(2):
        session = InferenceSession(path, sess_options=options)
        session.set_providers(["CPUExecutionProvider"])
        assert session.get_session_options().intra_op_num_threads == 3
        assert_alike(session, theirs, IMAGE)


def test_an_initializer_that_the_options_replace(tmp_path):
    model = convolutions("c = Conv(x, w) m = Mul(c, s) y = Conv(m, w)", s=(16, 1, 1))
    options, scale = onnxruntime.SessionOptions(), normal(16, 1, 1, seed=9)
    options.add_initializer("s", value := onnxruntime.OrtValue.ortvalue_from_numpy(scale))
    ours = InferenceSession(model.SerializeToString(), options)
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(value.numpy(), "s"))
    assert_alike(ours, onnxruntime.InferenceSession(model.SerializeToString()), IMAGE)


def test_it_uses_the_users_tune(path, traced):
    problem = kp.Conv2d((1, 16, 20, 20), (16, 16, 3, 3), layout="nhwc")
    kernel = next(n for n in kp.select(problem).alternatives if ".vendor." not in n.kernel).kernel
    kp.pin(problem, kernel)
    options, calls = traced
    InferenceSession(path, options).run(None, IMAGE)
    assert (calls()[0]["kernel"], calls()[0]["source"]) == (kernel, "pinned")


@pytest.mark.parametrize("is_linked", [False, True])
def test_external_data_and_its_temporary_copy(is_linked, tmp_path, traced, monkeypatch):
    for name in ("blobs", "links", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    onnx.save(convolutions(), tmp_path / "blobs/model.onnx", **SMALL)
    for name in ("model.onnx", "weights"):
        (tmp_path / "links" / name).symlink_to(tmp_path / "blobs" / name)
    options, calls = traced
    session = InferenceSession(
        tmp_path / ("links" if is_linked else "blobs") / "model.onnx", options
    )
    assert_alike(session, onnxruntime.InferenceSession(convolutions().SerializeToString()), IMAGE)
    assert len(calls()) == 2
    del session
    gc.collect()
    assert not list((tmp_path / "temporary").iterdir())


def test_a_model_that_outgrows_one_file(path, monkeypatch):
    monkeypatch.setattr(_files, "_MOST_BYTES_IN_ONE_FILE", 100)
    assert_alike(InferenceSession(path), onnxruntime.InferenceSession(path), IMAGE)


def test_the_ort_format_runs_with_a_warning(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path.with_suffix(".ort"))
    theirs = onnxruntime.InferenceSession(path, options)
    with pytest.warns(KernelpickWarning, match="ORT format"):
        ours = InferenceSession(path.with_suffix(".ort"))
    np.testing.assert_array_equal(ours.run(None, IMAGE), theirs.run(None, IMAGE))


def test_another_provider_keeps_the_whole_model(path, traced, monkeypatch):
    names = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)
    options, _ = traced
    with pytest.warns(UserWarning) as caught:
        InferenceSession(path, options, names).run(None, IMAGE)
    assert "CUDAExecutionProvider comes first" in str(caught[-1].message)
    assert not (path.parent / "trace").exists()


@pytest.mark.parametrize("source", [b"\xff\xff\xff", b"", "absent.onnx", 7])
def test_a_bad_model_gets_onnx_runtimes_own_error(source):
    with pytest.raises(Exception) as theirs:
        onnxruntime.InferenceSession(source)
    with pytest.raises(theirs.type):
        InferenceSession(source)


@pytest.mark.parametrize("budget", [-1, 0, float("nan"), "small"])
def test_a_bad_error_budget(budget, path):
    with pytest.raises(ProblemError, match="max_error"):
        InferenceSession(path, max_error=budget)
