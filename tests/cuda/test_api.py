"""The public functions on GPU arrays."""

import numpy as np
import pytest
import zoo

from kernelpick.kernels.cuda import driver
from kernelpick.kernels.errors import NoKernelError
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.kernels.operations.conv2d.reference import conv2d_reference

TILED = "cuda.gemm.simt.64x64"


@pytest.fixture
def api(gpu, tmp_path, monkeypatch):
    """With no stored state. The GPU check runs where the selector cannot be imported."""
    monkeypatch.setenv("KERNELPICK_HOME", str(tmp_path))
    monkeypatch.delenv("KERNELPICK_DB", raising=False)
    try:
        from kernelpick import api
    except ImportError as error:
        pytest.skip(f"it needs an installed package: {error}")
    api.default_selector.cache_clear()
    yield api
    api.default_selector.cache_clear()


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
    if not hardware:
        pytest.skip("it needs torch's CUDA build")
    from kernelpick.torch import optimize

    torch = driver.torch()
    layers = torch.nn.Conv2d(32, 32, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(32, 8, 1)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 32, 12, 12)
    with torch.no_grad():
        expected, model, x = model(x), model.cuda(), x.cuda()
        y = optimize(model, x, max_workspace=0, max_error=2e-5)(x)  # These rule cuDNN out.
    torch.testing.assert_close(y.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_a_described_gpu_is_answered_for_by_name(api):
    choice = api.default_selector().select(Matmul(4096, 4096, 4096), zoo.TURING.name)
    assert (choice.kernel in zoo.KERNELS, choice.source) == (True, "heuristic")
