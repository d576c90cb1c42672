"""The library against ONNX Runtime's real headers, and in a program that has no Python."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx_operator.hand_built import LIBRARY, Fixed, assert_close, node_model, normal, theirs
from postgres import unavailable

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def compiler():
    """With the headers of conda-forge's onnxruntime-cpp, where .ci/run installs it."""
    prefix = Path(os.environ.get("ONNXRUNTIME_CPP", ROOT / "build/onnxruntime-cpp"))
    if not (header := next(prefix.rglob("onnxruntime_c_api.h"), None)):
        unavailable("onnxruntime-cpp")
    return ["g++", "-std=c++17", f"-I{header.parent}"]


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("", "", None),
        ("X(274,", "X(273,", "place of KernelContext_ParallelFor"),
        ("const char*, float*", "const char*, double*", "type of KernelInfoGetAttribute_float"),
        ("boolean = 9", "boolean = 8", "value of ElementType::boolean"),
    ],
)
def test_our_declarations_are_checked_against_the_real_header(
    compiler, tmp_path, right, wrong, complaint
):
    name = "src/onnxruntime/abi.h"
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text((ROOT / name).read_text().replace(right, wrong))
    done = run(
        *compiler, f"-I{tmp_path}", "-fsyntax-only", Path(__file__).with_name("abi_check.cpp")
    )
    assert complaint in done.stderr if complaint else done.returncode == 0, done.stderr


def test_it_exports_one_function_and_needs_neither_python_nor_openmp():
    assert run("nm", "-D", "--defined-only", "-j", LIBRARY).stdout.split() == ["RegisterCustomOps"]
    needed = [
        line for line in run("objdump", "-p", LIBRARY).stdout.splitlines() if "NEEDED" in line
    ]
    assert needed and not any(word in str(needed) for word in ("python", "omp", "onnxruntime"))


def test_a_server_without_python_runs_it_and_gets_failures_as_statuses(compiler, tmp_path):
    # The wheel's own library, which is as new as the headers or newer.
    runtime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    server, source = tmp_path / "server", Path(__file__).with_name("server.cpp")
    linking = runtime, f"-Wl,-rpath,{tmp_path}", "-pthread", "-ldl"
    built = run(*compiler, source, *linking, "-o", server)
    assert built.returncode == 0, built.stderr

    x, weight = normal(2, 16, 30, 30), Fixed(normal(32, 16, 3, 3))
    model, given, result = (tmp_path / name for name in ("model.onnx", "x", "y"))
    model.write_bytes(node_model("conv %0 %1 activation=relu", [x, weight]).SerializeToString())
    x.tofile(given)
    done = run(server, LIBRARY, model, given, result, *x.shape)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "new threads: 0\nPython: no\n"
    assert '"op": "conv2d"' in done.stderr
    expected = np.maximum(theirs("Conv", x, weight), 0)
    for got in np.fromfile(result, np.float32).reshape(6, *expected.shape):
        assert_close(got, expected)

    done = run(server, LIBRARY, model, given, result, 2, 8, 30, 30)
    assert done.returncode == 3 and "status 2:" in done.stderr
    assert "does not suit a tensor of shape (2, 8, 30, 30)" in done.stderr


def test_threads_that_were_busy_during_the_count_are_noticed(tmp_path):
    source, program = Path(__file__).with_name("counting.cpp"), tmp_path / "counting"
    built = run("g++", "-std=c++17", f"-I{ROOT}", source, "-pthread", "-o", program)
    assert built.returncode == 0, built.stderr
    for free, later, seen in [(1, 1, 1), (5, 5, 5), (1, 4, 2), (2, 4, 3)]:
        done = run(program, free, later)
        assert (done.returncode, done.stdout) == (0, f"{free} {seen}\n")
