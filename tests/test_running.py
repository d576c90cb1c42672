"""`conv2d`, `matmul` and `plan` as callers use them, on every kernel that accepts the input."""

import concurrent.futures
import dataclasses
import multiprocessing
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import CONVOLUTIONS, PRODUCTS, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR
from kernelpick.kernels.operations import make_plan
from kernelpick.kernels.operations.conv2d.reference import conv2d_reference
from kernelpick.kernels.operations.matmul.reference import matmul_reference

HOST = registry.backend("cpu").device()


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def close(actual, expected, error=2e-5):
    assert_close(np.asarray(actual), expected, error, 1.0)


def misaligned(array):
    memory = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


VIEWS = {
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "rows with gaps": lambda array: np.tile(array, 2)[..., : array.shape[-1]],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "column-major": np.asfortranarray,
    "read-only": read_only,
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "misaligned": misaligned,
}


def test_public_names():
    assert set(kp.__all__) == {
        *("Attention", "Conv2d", "Conv3d", "ConvTranspose2d", "Matmul"),
        *("attention", "conv2d", "conv3d", "conv_transpose2d", "matmul"),
        *("Plan", "Choice", "Alternative", "candidates", "plan", "select"),
        *("allow", "deny", "freeze", "pin", "register_kernel", "reload", "tune", "use_frozen"),
        *("DataError", "DeviceError", "KernelpickError", "KernelpickWarning"),
        *("NoKernelError", "OperandError", "ProblemError"),
        *("Client", "Workload", "read_workload", "record"),
    }


def test_selecting_and_running_import_no_heavy_library():
    code = """
import sys, numpy as np, kernelpick as kp
kp.select(kp.Conv2d((1, 64, 56, 56), (64, 64, 3, 3))), kp.select(kp.Matmul(8, 8, 8, 99))
x, w = np.ones((1, 64, 20, 20), "f"), np.ones((64, 64, 3, 3), "f")
kp.deny("cpu.vendor.onednn"), kp.deny("cpu.vendor.torch")  # Picking these would import torch.
assert np.allclose(kp.conv2d(x, w), 576) and np.allclose(kp.matmul(x, x), 20)
assert np.allclose(kp.plan(kp.Conv2d(x.shape, w.shape), w)(x), 576)
print(*{"xgboost", "sklearn", "fastapi", "torch", "cupy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "\n"


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("groups", [1, 4])
def test_convolution_of_views(view, groups):
    x, weight, bias = map(view, (normal(2, 4, 6, 6), normal(4, 4 // groups, 3, 3), normal(4)))
    problem = kp.Conv2d(x.shape, weight.shape, groups=groups)
    for kernel in kp.candidates(problem):
        y = kp.conv2d(x, weight, bias, groups=groups, kernel=kernel)
        close(y, conv2d_reference(problem, x, weight, bias))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("sizes", [(2, 2, 2), (4, 3, 4), (7, 5, 6), (13, 20, 21)])
def test_product_of_views(view, sizes):
    m, n, k = sizes
    for trans_a, trans_b in np.ndindex(2, 2):
        a = view(normal(37, k, m)).mT if trans_a else view(normal(37, m, k))
        b = view(normal(37, n, k)).mT if trans_b else view(normal(37, k, n))
        problem = kp.Matmul(m, n, k, 37, trans_a, trans_b)
        for kernel in kp.candidates(problem):
            close(kp.plan(problem, kernel=kernel)(a, b), matmul_reference(a, b))
        close(kp.matmul(a, b), matmul_reference(a, b))


@settings(max_examples=150)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=5),
    st.sampled_from([None, np.ascontiguousarray, VIEWS["strided"]]),
)
def test_matmul_broadcasts_as_numpy_does(shapes, form_of_out):
    a, b = (normal(*shape) for shape in shapes.input_shapes)
    expected = np.asarray(a.astype(float) @ b.astype(float))
    out = None
    if form_of_out and expected.ndim:
        out = form_of_out(np.full(expected.shape, np.nan, np.float32))
    result = kp.matmul(a, b, out)
    assert result.dtype == np.float32 and (out is None or result is out)
    close(result, expected)


def test_empty_operands():
    x, weight = normal(0, 3, 3, 3), normal(2, 3, 3, 3)
    for kernel in kp.candidates(kp.Conv2d(x.shape, weight.shape)):
        assert kp.conv2d(x, weight, kernel=kernel).shape == (0, 2, 1, 1)
    for kernel in [None, *kp.candidates(kp.Matmul(1, 7, 0, 10))]:
        out = np.full((10, 1, 7), np.nan, np.float32)
        assert not kp.matmul(normal(10, 1, 0), normal(10, 0, 7), out, kernel).any()


def test_out_may_overlap_an_input():
    for kernel in kp.candidates(kp.Matmul(24, 24, 24)):
        a = normal(24, 24)
        expected = matmul_reference(a, a)
        close(kp.matmul(a, a, out=a, kernel=kernel), expected)
    problem, weight = kp.Conv2d((1, 8, 9, 9), (8, 8, 3, 3), padding=1), normal(8, 8, 3, 3)
    for kernel in kp.candidates(problem):
        x = normal(1, 8, 9, 9)
        expected = conv2d_reference(problem, x, weight)
        close(kp.conv2d(x, weight, padding=1, kernel=kernel, out=x), expected)


@pytest.mark.parametrize("intruder", [np.nan, 1e10])
@pytest.mark.parametrize("groups", [1, 4, 16])
def test_exact_keeps_an_intruder_to_its_windows(intruder, groups):
    x, weight = np.zeros((16, 16, 8, 8), np.float32), normal(16, 16 // groups, 3, 3)
    x[3, 5, 4, 2] = intruder
    problem = kp.Conv2d(x.shape, weight.shape, padding=1, groups=groups)
    expected = conv2d_reference(problem, x, weight)
    for kernel in [None, *kp.candidates(problem, exact=True)]:
        y = kp.conv2d(x, weight, padding=1, groups=groups, kernel=kernel, exact=True)
        np.testing.assert_allclose(y, expected, rtol=1e-6)


@pytest.mark.parametrize("size", [2, 3, 7, 19])
def test_exact_keeps_a_nan_to_its_row_and_column(size):
    a, b = normal(40, size, size), normal(40, size, size)
    a[11, 1, 0] = b[23, 0, 1] = np.nan
    for kernel in kp.candidates(kp.Matmul(size, size, size, 40), exact=True):
        assert (np.isnan(kp.matmul(a, b, kernel=kernel)) == np.isnan(a @ b)).all(), kernel


@pytest.mark.parametrize(("dtype", "budget"), [(np.float16, 1e-3), (ml_dtypes.bfloat16, 8e-3)])
def test_half_types_stay_inside_their_budget(dtype, budget):
    x, weight = normal(1, 3, 16, 16, dtype=dtype), normal(8, 3, 3, 3, dtype=dtype)
    problem = kp.Conv2d(x.shape, weight.shape, padding=1, dtype=x.dtype)
    expected = conv2d_reference(problem, x.astype(float), weight.astype(float))
    for kernel in kp.candidates(problem):
        y = kp.conv2d(x, weight, padding=1, kernel=kernel)
        assert y.dtype == dtype
        assert np.linalg.norm(y.astype(float) - expected) < budget * np.linalg.norm(expected)


def test_float32_keeps_all_its_bits():
    row = np.arange(8192, dtype=np.float32)[None]
    for kernel in kp.candidates(kp.Matmul(1, 8192, 1)):
        assert (kp.matmul(np.ones((1, 1), np.float32), row, kernel=kernel) == row).all()


def test_odd_sizes_of_small_integers_are_exact():
    a, b = np.random.default_rng(0).integers(-9, 10, (2, 513, 513)).astype(float)
    kernels = kp.candidates(kp.Matmul(513, 513, 513, dtype="float64"))
    assert "strassen" in {registry.kernel(name).family for name in kernels}
    for kernel in kernels:
        assert (kp.matmul(a, b, kernel=kernel) == a @ b).all()


def test_a_batch_of_65536():
    a = normal(65536, 8, 8)
    expected = matmul_reference(a, a)
    for kernel in kp.candidates(kp.Matmul(8, 8, 8, 65536), exact=True):
        np.testing.assert_array_less(abs(kp.matmul(a, a, kernel=kernel) - expected), 1e-4)


def test_a_tensor_past_2_to_the_31_has_a_kernel():
    problem = kp.Conv2d((1, 514, 2048, 2048), (1, 514, 3, 3), dtype="float16")
    assert kp.select(problem).kernel in kp.candidates(problem)


def test_a_plan_is_a_snapshot_and_conv2d_is_not():
    x, problem = torch.randn(1, 8, 7, 7), kp.Conv2d((1, 8, 7, 7), (8, 8, 3, 3))
    for kernel in kp.candidates(problem):
        weight, bias = torch.nn.Parameter(torch.randn(8, 8, 3, 3)), torch.randn(8)
        plan, before = kp.plan(problem, weight, bias, kernel), kp.conv2d(x, weight, bias)
        weight.data *= 2
        bias *= 2
        close(plan(x), before.double().numpy())
        close(kp.conv2d(x, weight, bias, kernel=kernel), 2 * before.double().numpy())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_torch_tensors_come_out_as_they_went_in(dtype, order):
    x = torch.from_numpy(normal(2, 5, 9, 8)).to(dtype).contiguous(memory_format=order)
    weight = torch.from_numpy(normal(6, 5, 3, 3)).to(dtype)
    y = kp.conv2d(x, weight, padding="same", activation="relu")
    assert y.dtype == dtype and y.is_contiguous(memory_format=order)
    expected = torch.conv2d(x.double(), weight.double(), padding=1).relu()
    close(y.double(), expected.numpy(), max(2e-5, torch.finfo(dtype).eps))
    assert kp.matmul(x, x.mT).dtype == dtype


def _multiply_large():
    a = normal(300, 300)
    close(kp.matmul(a, a, kernel="cpu.gemm.packed"), matmul_reference(a, a))


def test_a_forked_child_runs_kernels():
    _multiply_large()
    child = multiprocessing.get_context("fork").Process(target=_multiply_large, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    _multiply_large()


def test_ten_threads_share_a_plan():
    problem, weight = kp.Conv2d((1, 24, 20, 20), (24, 24, 3, 3)), normal(24, 24, 3, 3)
    inputs = normal(10, *problem.input)
    expected = [conv2d_reference(problem, x, weight) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(10) as pool:
        for kernel in kp.candidates(problem):
            results = pool.map(kp.plan(problem, weight, kernel=kernel), inputs)
            for result, wanted in zip(results, expected, strict=True):
                close(result, wanted)


@pytest.mark.parametrize(
    "name", [*registry.kernels("cpu", "conv2d"), *registry.kernels("cpu", "matmul")]
)
def test_plans_for_other_sizes_share_their_weights(name):
    kernel, shared = registry.kernel(name), weakref.WeakValueDictionary()
    cases = [*CONVOLUTIONS.values()] if kernel.op == "conv2d" else [*PRODUCTS.values()]
    cases = [dataclasses.replace(c, constant_b=True) if c.op == "matmul" else c for c in cases]
    cases = [c for c in cases if c.flops and not ANY_ERROR.exclusion(kernel, c, HOST)]
    if not cases or kernel.family in ("vendor", "direct"):
        pytest.skip("it keeps no weights of ours")
    small = cases[-1]
    if kernel.op == "conv2d":
        large = dataclasses.replace(small, input=(3, small.input[1], 29, 41), layout="nhwc")
        weight, x = normal(*small.weight), normal(*large.input)
        expected = conv2d_reference(large, x, weight)
    else:
        large = dataclasses.replace(small, batch=small.batch + 3)
        if kernel.declines(large, HOST):
            large = dataclasses.replace(small, m=small.m + 3)
        weight, x = normal(small.k, small.n), normal(large.batch, large.m, large.k)
        expected = matmul_reference(x, weight)
    first = make_plan(kernel, small, HOST, weight, shared=shared)
    device = dataclasses.replace(HOST, threads=3)
    second = make_plan(kernel, large, device, weight, shared=shared)
    assert first.runner.spans == second.runner.spans
    close(second(x), expected, max(2e-5, kernel.error(large)))
    del first, second
    assert not shared


X, W = normal(1, 4, 8, 8), normal(4, 4, 3, 3)
P = kp.Conv2d(X.shape, W.shape)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: kp.conv2d(X, W, groups=3), kp.ProblemError, "groups must divide 4 input"),
        (lambda: kp.conv2d(X[0], W), kp.ProblemError, "input must be 4 integers"),
        (lambda: kp.conv2d(X.astype(int), W), kp.ProblemError, "dtype='int64'"),
        (lambda: kp.conv2d(X, W.astype(float)), kp.OperandError, "weight is float64"),
        (lambda: kp.conv2d(X.tolist(), W), kp.OperandError, "x, a list"),
        (lambda: kp.conv2d(X, W, normal(5)), kp.OperandError, "bias has shape"),
        (lambda: kp.conv2d(X, W, out=X), kp.OperandError, "out has shape"),
        (lambda: kp.conv2d(X, W, activation="tanh"), kp.ProblemError, "activation must be"),
        (lambda: kp.conv2d(X, W, max_error=-1), kp.ProblemError, "max_error must be"),
        (lambda: kp.conv2d(X, W, max_error=1e-12), kp.NoKernelError, "error"),
        (lambda: kp.conv2d(X, W, kernel="cpu.direc"), kp.NoKernelError, "did you mean cpu.direct"),
        (lambda: kp.conv2d(X, W, kernel="cpu.gemm.packed"), kp.NoKernelError, "computes matmul"),
        (
            lambda: kp.plan(P, W, None, "cpu.winograd.f4.streamed", exact=True),
            kp.NoKernelError,
            "exact",
        ),
        (lambda: kp.plan(P), kp.OperandError, "without weight"),
        (lambda: kp.plan(P, W)(X[:, :, 1:]), kp.OperandError, "x has shape"),
        (lambda: kp.plan("conv2d"), kp.ProblemError, "must be a Conv2d or a Matmul"),
        (lambda: kp.candidates(P, "tpu"), kp.ProblemError, "device must be one of"),
        (lambda: kp.matmul(X, W), kp.OperandError, "a has 8 columns, but b has 3 rows"),
        (lambda: kp.matmul(X[0], X[0, :3]), kp.OperandError, "do not broadcast"),
        (lambda: kp.matmul(X, X.astype(float)), kp.OperandError, "b is float64"),
        (lambda: kp.matmul(X, X, read_only(X)), kp.OperandError, "must be writable"),
    ],
)
def test_bad_input_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("into_out", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n", "posed"),
    [
        (40, 30, 1, kp.Matmul(6, 40, 30, trans_b=True)),
        (520, 512, 4, kp.Matmul(24, 520, 512, trans_b=True)),
        (40, 30, 4, kp.Matmul(40, 4, 30, 6)),
    ],
)
def test_a_stack_that_shares_a_is_one_product_where_that_pays(m, k, n, posed, into_out):
    rng = np.random.default_rng(0)
    a, b = rng.random((m, k), np.float32), rng.random((2, 3, k, n), np.float32)
    out = np.full((2, 3, m, n), np.nan, np.float32) if into_out else None
    with kp.record() as workload:
        c = kp.matmul(a, b, out)
    assert workload.counts == {posed: 1}
    assert c is out if into_out else c.flags.c_contiguous
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=1e-5)
