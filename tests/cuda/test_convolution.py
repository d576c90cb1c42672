"""What the convolutions promise beyond a right result."""

import math

import cases
import numpy as np
import pytest
import zoo
from simulator import fake_cupy

from kernelpick.kernels import dtypes
from kernelpick.kernels.constraints import DEFAULT, Constraints
from kernelpick.kernels.cuda import BACKEND, convolution, driver
from kernelpick.kernels.errors import DeviceError
from kernelpick.kernels.operations import Conv2d, make_plan
from kernelpick.kernels.problems import LAYOUTS
from kernelpick.training_data.networks import NETWORKS, im2win_layers

FUSED = [name for name in zoo.CONV if ".fused." in name]
OVER_2_TO_THE_31 = Conv2d((1, 514, 2048, 2048), (1, 514, 3, 3), dtype="float16")


def traffic(name, problem, world):
    """What one call does with memory."""
    call = zoo.Call(*zoo.taken_by(name, problem, BACKEND.device()), BACKEND.device())
    return world.machine.count(lambda: call.check(call()))


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("patch", [(1, 4, 8), (2, 4, 4), (8, 2, 2)], ids=str)
def test_fused_winograd_has_no_bank_conflicts(name, patch, world):
    """In each shape of a block's tiles, and with the layouts in turn."""
    size, (images, down, across) = 4 if ".f4." in name else 2, patch
    shapes = (images, 16, size * down, size * across), (64, 16, 3, 3)
    dtype, layout = "float16" if "mma" in name else "float32", LAYOUTS[images != 2]
    counts = traffic(name, Conv2d(*shapes, padding=1, dtype=dtype, layout=layout), world)
    assert f"Patch<{size}, {images}, {down}, {across}>" in world.kernels[-1].code
    assert counts["shared_accesses"] > 0
    assert counts["bank_conflicts"] == 0


def test_fused_winograd_reads_overlapping_pixels_once(world):
    problem = Conv2d((1, 16, 10, 18), (32, 16, 3, 3), dtype="float16", layout="nhwc")
    counts = traffic("cuda.winograd.fused.f2.mma.32x32", problem, world)
    weights, biases = 16 * 32 * 16, 32 * 32
    assert counts["global_bytes_read"] == 2 * (math.prod(problem.input) + weights + biases)


def test_im2win_in_shared_memory_reads_less_than_implicit_gemm(world):
    problem = Conv2d((1, 32, 7, 64), (8, 32, 5, 5), dtype="float16", layout="nhwc")
    shared, implicit = (
        traffic(f"cuda.{name}.mma.128x64", problem, world)["global_bytes_read"]
        for name in ("im2win.shared", "implicit_gemm")
    )
    assert shared < implicit / 2


@pytest.mark.parametrize("problem", im2win_layers(128), ids=lambda p: str(p.weight))
def test_the_window_tensor_is_smaller_than_im2col_s_matrix(problem):
    ours, im2col = (
        zoo.KERNELS[f"cuda.{name}"].workspace(problem, zoo.HOPPER)
        for name in ("im2win.global.simt.128x64", "im2col.cublas")
    )
    assert 0 < ours < 0.5 * im2col <= 0.6 * 2**30


@pytest.mark.parametrize(
    "name", [name for name in FUSED if ".f2.simt" in name or ".f4.simt" in name]
)
def test_pooling_is_fused_into_winograd_s_one_launch(name, world):
    problem = zoo.CONVOLUTIONS["3x3 pooled"]
    call = zoo.Call(zoo.KERNELS[name], problem, BACKEND.device())
    world.log.clear()
    world.dry = True
    call.plan(*call.operands, out=call.out)
    assert world.log == [("kernelpick_Fused", 0)]
    assert call.kernel.workspace(problem, zoo.HOPPER) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "name", ["im2col.cublas", "im2win.global.simt.128x64", "winograd.staged.f4.cublas"]
)
def test_a_large_batch_goes_in_passes(name, layout, gpu, monkeypatch):
    kernel, problem = zoo.KERNELS[f"cuda.{name}"], Conv2d((5, 8, 7, 8), (8, 8, 3, 3), layout=layout)
    whole = kernel.workspace(problem, gpu)
    monkeypatch.setattr(convolution, "_PASS_BYTES", 20_000)
    assert kernel.workspace(problem, gpu) < whole
    cases.check(kernel, problem, gpu, activation="relu", residual=True)


@pytest.mark.parametrize(
    "name", [name for name in zoo.CONV if "winograd" in name and "mma" in name]
)
def test_half_precision_winograd_fits_the_budget_and_does_not_overflow(name, gpu):
    """Each transformed input is a sum of four, which here is past float16's range."""
    problem = Conv2d((1, 128, 6, 8), (8, 128, 3, 3), padding=1, dtype="float16", layout="nhwc")
    kernel, problem = zoo.taken_by(name, problem, gpu)
    assert DEFAULT.exclusion(kernel, problem, gpu) is None
    x, weight = np.full(problem.input, 2**15, np.float16), np.zeros(problem.weight, np.float16)
    weight[:, 0, 1, 1] = 2**-10
    y = make_plan(kernel, problem, gpu, BACKEND.upload(weight))(BACKEND.upload(x))
    np.testing.assert_array_equal(BACKEND.download(y), 32)


def test_an_empty_batch_gives_an_empty_result(gpu):
    problem = Conv2d((0, 3, 3, 3), (4, 3, 3, 3))
    weight, x = (BACKEND.upload(np.ones(s, np.float32)) for s in (problem.weight, problem.input))
    for kernel in zoo.takers(problem, gpu):
        assert kernel.estimate_ms(problem, gpu) > 0
        assert make_plan(kernel, problem, gpu, weight)(x).shape == (0, 4, 1, 1)


def test_past_32_bit_indices_only_the_direct_kernel_is_left():
    assert [kernel.name for kernel in zoo.takers(OVER_2_TO_THE_31, zoo.HOPPER)] == ["cuda.direct"]
    reason = zoo.KERNELS["cuda.implicit_gemm.mma.128x64"].declines(OVER_2_TO_THE_31, zoo.HOPPER)
    assert "32 bits" in reason


def test_the_direct_kernel_takes_coordinates_past_32_bits(gpu):
    far = 2**31 - 1
    problem = Conv2d((1, 1, 1, 1), (1, 1, 1, 1), far, far)
    (kernel,) = zoo.takers(problem, gpu)
    two, three = (BACKEND.upload(np.full((1, 1, 1, 1), value, np.float32)) for value in (2, 3))
    y = BACKEND.download(make_plan(kernel, problem, gpu, two)(three))
    np.testing.assert_array_equal(y[0, 0], [[0, 0, 0], [0, 6, 0], [0, 0, 0]])


@pytest.mark.parametrize("dtype", dtypes.STORAGE)
@pytest.mark.parametrize("device", [zoo.TURING, zoo.HOPPER], ids=lambda device: device.isa)
def test_every_convolution_has_an_exact_kernel_of_ours_with_no_workspace(dtype, device):
    extremes = [OVER_2_TO_THE_31, Conv2d((1, 2**20, 5, 5), (2, 2**20, 5, 5))]
    for problem in [*zoo.CONVOLUTIONS.values(), *extremes]:
        problem = zoo.changed(problem, dtype=dtype, max_pool=False)
        strict = Constraints(max_workspace=0, exact=True)
        takers = zoo.takers(problem, device)
        assert any(not strict.exclusion(kernel, problem, device) for kernel in takers), problem
        assert all(0 < kernel.estimate_ms(problem, device) < math.inf for kernel in takers)


@pytest.mark.parametrize("network", ["resnet50", "vgg16", "mobilenet-v2"])
def test_estimates_never_put_the_direct_kernel_first(network):
    for problem in NETWORKS[network].layers(32, 224):
        ours = [k for k in zoo.takers(problem, zoo.HOPPER) if k.family != "vendor"]
        first = min(ours, key=lambda kernel: kernel.estimate_ms(problem, zoo.HOPPER))
        assert first.name != "cuda.direct", problem


def cudnn_flags(torch):
    host = torch.backends.cudnn
    return host.benchmark, host.deterministic, host.enabled, host.conv.fp32_precision


def test_cudnn_s_precision_follows_the_kernel_and_leaves_the_host_s_flags(gpu):
    torch, problem = driver.torch(), Conv2d((2, 64, 16, 16), (64, 64, 1, 1), layout="nhwc")
    before = cudnn_flags(torch)
    assert before[-1] == "tf32"  # torch's default, which must not reach the strict kernel.
    x, weight = np.full(problem.input, 2049, np.float32), np.eye(64, dtype=np.float32)
    plan = make_plan(
        zoo.KERNELS["cuda.vendor.cudnn"], problem, gpu, BACKEND.upload(weight[:, :, None, None])
    )
    np.testing.assert_allclose(BACKEND.download(plan(BACKEND.upload(x))), 2049, rtol=1e-5)
    assert cudnn_flags(torch) == before
    assert "max_error" in DEFAULT.exclusion(
        zoo.KERNELS["cuda.vendor.cudnn.tf32"], problem, zoo.HOPPER
    )


def test_cudnn_runs_on_cupy_s_stream_in_the_host_s_mode(world, monkeypatch):
    monkeypatch.setattr(driver.torch().backends.cudnn, "benchmark", True)
    call = zoo.Call(*zoo.smallest("cuda.vendor.cudnn.tf32", zoo.HOPPER), zoo.HOPPER)
    with fake_cupy.Stream() as stream:
        call.check(call())
        assert (("cudnn", True, False, True), stream.ptr) in world.log
        stream.begin_capture()
        with pytest.raises(DeviceError, match="cannot capture cuDNN in a CuPy graph"):
            call()
