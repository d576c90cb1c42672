import json
import os
import subprocess
import sys

import numpy as np
import pytest

import kernelpick as kp
from kernelpick.kernels.operations.conv2d.reference import conv2d_reference
from kernelpick.selector.store.records import Timing, Timings

PLUGIN = """
import numpy as np
import kernelpick as kp

@kp.register_kernel("einsum", "matmul")
def einsum(problem):
    return lambda a, b: np.einsum("bij,bjk->bik", a, b)
"""


def register_pointwise():
    @kp.register_kernel(
        "pointwise", "conv2d", declines=lambda p: p.weight[2:] != (1, 1) and "it needs 1x1"
    )
    def prepare(problem, weight):
        return lambda x: np.einsum("nchw,kc->nkhw", x, weight[:, :, 0, 0])

    return "cpu.custom.pointwise"


@pytest.mark.parametrize(("dtype", "layout"), [("float32", "nhwc"), ("float16", "nchw")])
def test_a_users_convolution_gets_the_epilogue_and_a_snapshot(dtype, layout):
    problem = kp.Conv2d((2, 3, 4, 5), (6, 3, 1, 1), dtype=dtype, layout=layout)
    rng, shapes = np.random.default_rng(0), (problem.input, problem.weight, 6, problem.output)
    x, weight, bias, residual = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    expected = conv2d_reference(problem, x, weight, bias, "silu", residual)
    plan = kp.plan(problem, weight, bias, register_pointwise(), activation="silu")
    weight[...] = bias[...] = 0
    np.testing.assert_allclose(plan(x, residual=residual), expected, atol=20 * np.finfo(dtype).eps)


def test_a_users_product_with_a_weight():
    kp.register_kernel("plain", "matmul")(lambda problem: np.matmul)
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(20.0).reshape(4, 5)
    plan = kp.plan(kp.Matmul(3, 5, 4, 2, dtype="float64"), b, np.ones(5), "cpu.custom.plain")
    np.testing.assert_array_equal(plan(a), a @ b + 1)


def test_it_is_a_candidate_at_once_but_is_chosen_only_on_evidence(store, here, layer):
    problem = kp.Conv2d((1, 8, 8, 8), (8, 8, 1, 1))
    before = kp.select(problem).kernel
    name = register_pointwise()
    assert kp.select(problem).kernel == before
    assert name in [other.kernel for other in kp.select(problem).alternatives]
    assert kp.select(layer, explain=True).excluded[name] == "it needs 1x1"
    store.add([Timings(here, {problem: [Timing(name, 1, 0.001)]})])
    kp.reload()
    assert kp.select(problem).kernel == name


@pytest.mark.parametrize(
    "bad",
    [{"name": "Two words"}, {"op": "softmax"}, {"backend": "tpu"}, {"version": 0}, {"error": 1e-3}],
)
def test_bad_registrations(bad):
    with pytest.raises(kp.ProblemError, match=f"cannot register a kernel with {next(iter(bad))}="):
        kp.register_kernel(**{"name": "mine", "op": "matmul"} | bad)


def test_an_entry_point_is_profiled_and_a_broken_one_passed_over(store, here, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kernelpick.kernels]\nbroken = absent\nmine = plugin\n")
    problem = kp.Matmul(8, 8, 8)
    command = [sys.executable, "-m", "kernelpick", "profile", json.dumps(problem.to_dict())]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "passing over the kernels of absent" in done.stderr
    rows = {row.kernel: row for row in store.timings(here.name).rows[problem]}
    assert rows["cpu.custom.einsum"].time_ms > 0
