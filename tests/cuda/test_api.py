"""The public functions on GPU arrays."""

import contextlib

import numpy as np
import pytest
import zoo

import kernelpick as kp
from kernelpick.kernels import plans, registry
from kernelpick.kernels.cuda import driver
from kernelpick.kernels.errors import NoKernelError, OperandError
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.kernels.operations.conv2d.reference import conv2d_reference

TILED = "cuda.gemm.simt.64x64"


def integers(*shape):
    return np.random.default_rng(len(shape)).integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 1, 5, 8), (3, 8, 4)),
        ((2, 5, 8), (8, 4)),
        ((8,), (8, 4)),
        ((8,), (8,)),
        ((5, 0), (0, 4)),
    ],
)
def test_matmul_broadcasts_as_numpy_does(left, right, api):
    a, b = integers(*left), integers(*right)
    c = api.matmul(*map(driver.cupy().asarray, (a, b)), kernel=TILED)
    np.testing.assert_array_equal(c.get(), a @ b, strict=True)


def test_the_selector_s_choice_runs_within_the_workspace_asked_for(api):
    a = integers(64, 8, 8)
    on_gpu = driver.cupy().asarray(a)
    np.testing.assert_array_equal(api.matmul(on_gpu, on_gpu, max_workspace=0).get(), a @ a)
    with pytest.raises(NoKernelError, match="exceeds max_workspace=0"):
        api.matmul(on_gpu, on_gpu, kernel="cuda.vendor.cublas", max_workspace=0)
    assert TILED in api.candidates(Matmul(8, 8, 8), "cuda")


def test_conv2d_keeps_the_layout_and_sees_new_weights(api):
    cupy, problem = driver.cupy(), Conv2d((1, 8, 6, 8), (8, 8, 3, 3), padding=1)
    pixels, weight = integers(1, 6, 8, 8), integers(*problem.weight)
    x, filters = cupy.asarray(pixels).transpose(0, 3, 1, 2), cupy.asarray(weight)
    for values in (weight, -weight):
        filters.set(values)
        y = api.conv2d(x, filters, padding=1, kernel="cuda.implicit_gemm.simt.128x64")
        assert y.strides[1] == 4
        expected = conv2d_reference(problem, pixels.transpose(0, 3, 1, 2), values)
        np.testing.assert_array_equal(y.get(), expected)


def test_writing_to_a_tensor_changes_its_version(api):
    torch, product = driver.torch(), Matmul(8, 8, 8)
    a, x, weight, c, y = (
        torch.as_tensor(torch.ones(shape), device="cuda")
        for shape in [(8, 8), (1, 8, 4, 4), (8, 8, 1, 1), (8, 8), (1, 8, 4, 4)]
    )
    kernel, conv = "cuda.implicit_gemm.simt.128x64", Conv2d(x.shape, weight.shape)
    for out, write in [
        (c, lambda: api.matmul(a, a, c, TILED)),
        (c, lambda: api.plan(product, kernel=TILED)(a, a, c)),
        (y, lambda: api.conv2d(x, weight, kernel=kernel, out=y)),
        (y, lambda: api.plan(conv, weight, kernel=kernel)(x, y)),
    ]:
        before = out._version
        write()
        assert out._version > before and (out.cpu() == 8).all()


def test_a_pytorch_model_runs_on_the_gpu(api, hardware):
    from kernelpick.torch import optimize

    torch, kernels = driver.torch(), []
    layers = torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 1)
    model = torch.nn.Sequential(*layers).eval()
    inputs = torch.randn(1, 8, 6, 8), torch.randn(2, 8, 6, 8)
    with torch.no_grad(), contextlib.ExitStack() as stack:
        expected = [model(x) for x in inputs]
        if hardware:
            model, inputs = model.cuda(), [x.cuda() for x in inputs]
        else:
            from simulator.fake_torch import plain_tensors_on_the_gpu

            stack.enter_context(plain_tensors_on_the_gpu())
        fast = optimize(model, inputs[0], max_workspace=0, max_error=2e-5)  # No cuDNN is left.
        plans.OBSERVERS.append(lambda plan: kernels.append(plan.kernel))
        stack.callback(plans.OBSERVERS.pop)
        results = [fast(x).cpu() for x in inputs]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    assert [name.partition(".")[0] for name in kernels] == ["cuda"] * 4


def test_a_described_gpu_is_answered_for_by_name(api):
    choice = api.default_selector().select(Matmul(4096, 4096, 4096), zoo.TURING.name)
    assert (choice.kernel in zoo.KERNELS, choice.source) == (True, "heuristic")


@pytest.fixture
def register(api, monkeypatch):
    monkeypatch.setattr(registry, "_added", {})
    yield lambda op: kp.register_kernel("mine", op, backend="cuda")
    for cache in (registry.kernels, registry.all_kernels):
        cache.cache_clear()


def on_gpu(library, values):
    if library == "cupy":
        return driver.cupy().asarray(values)
    return driver.torch().as_tensor(driver.torch().from_numpy(values), device="cuda")


def on_host(array):
    return array.get() if hasattr(array, "get") else array.cpu().numpy()


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_user_s_convolution_gets_cupy_arrays_and_our_epilogue(library, register):
    cupy, problem = driver.cupy(), Conv2d((1, 4, 5, 6), (8, 4, 3, 3), padding=1)

    @register("conv2d")
    def prepare(problem, weight):
        def run(x):
            assert isinstance(x, cupy.ndarray) and isinstance(weight, cupy.ndarray)
            return cupy.asarray(conv2d_reference(problem, x.get(), weight.get()).astype(np.float32))

        return run

    values = [integers(*shape) for shape in (problem.input, problem.weight, (8,), problem.output)]
    x, weight, bias, residual = (on_gpu(library, array) for array in values)
    plan = kp.plan(problem, weight, bias, "cuda.custom.mine", activation="relu")
    weight.set(0 * values[1]) if library == "cupy" else weight.zero_()
    y = plan(x, residual=residual)
    assert type(y) is type(x)
    expected = np.maximum(conv2d_reference(problem, *values[:3]) + values[3], 0)
    np.testing.assert_array_equal(on_host(y), expected)


def test_a_user_s_product_gets_cupy_arrays_and_its_result_is_checked(register):
    cupy, kinds = driver.cupy(), [np.float32, np.float64]

    @register("matmul")
    def prepare(problem):
        return lambda a, b: cupy.asarray((a.get() @ b.get()).astype(kinds.pop(0)))

    a, b, bias = integers(2, 5, 8), integers(8, 4), integers(4)
    plan = kp.plan(Matmul(5, 4, 8, 2), cupy.asarray(b), cupy.asarray(bias), "cuda.custom.mine")
    np.testing.assert_array_equal(plan(cupy.asarray(a)).get(), a @ b + bias)
    with pytest.raises(OperandError, match=r"returned float64 of shape \(2, 5, 4\), not float32"):
        plan(cupy.asarray(a))
