"""What the selector does on a GPU that has no timings. The few here are made up."""

import numpy as np
import pytest
import zoo

import kernelpick as kp
from kernelpick.kernels.constraints import DEFAULT, Constraints
from kernelpick.kernels.cuda import BACKEND, driver, gpus, tiling, versions
from kernelpick.kernels.errors import DeviceError, KernelpickWarning, NoKernelError
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.selector.choosing import first_use
from kernelpick.selector.choosing.dispatch import default_selector
from kernelpick.selector.choosing.frozen import Frozen
from kernelpick.selector.store.records import Timing
from kernelpick.training_data.networks import NETWORKS

CUDNN, TILED = "cuda.vendor.cudnn", "cuda.gemm.simt.64x64"
FIVE_BY_FIVE = Conv2d((32, 96, 24, 24), (256, 96, 5, 5))


@pytest.fixture(autouse=True)
def torch_for_cuda(monkeypatch):
    monkeypatch.setattr(versions, "torch_major", lambda: 12)


# Dense TFLOPS in NVIDIA's data sheets and white papers, with float32 sums on the tensor cores.
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("tesla-t4", {"float32": 8.1, "half": 65}),
        ("nvidia-a100-sxm4-80gb", {"float32": 19.5, "float64": 19.5, "half": 312, "tf32": 156}),
        ("nvidia-l4", {"float32": 30.3, "half": 121, "tf32": 60}),
        ("nvidia-geforce-rtx-4090", {"float32": 82.6, "half": 165.2, "tf32": 82.6}),
        ("nvidia-h100-80gb-hbm3", {"float32": 66.9, "float64": 66.9, "half": 989, "tf32": 495}),
        ("nvidia-b200", {"float32": 75, "float64": 37, "half": 2250, "tf32": 1100}),
        ("nvidia-geforce-rtx-5090", {"float32": 104.8, "half": 209.5, "tf32": 104.8}),
    ],
)
def test_peaks_are_nvidia_s(name, published):
    """The tensor cores of an H100 or a B200 have a lower top clock than the driver reports."""
    peaks = {unit: gpus.flops_per_ms(zoo.DESCRIBED[name], unit) / 1e9 for unit in published}
    assert peaks == pytest.approx(published, rel=0.09)


def test_split_precision_is_not_expected_to_pass_what_its_instructions_can():
    problem = Matmul(8448, 8192, 8192)  # Whole waves.
    ms = zoo.KERNELS["cuda.gemm.tf32x3.128x128"].estimate_ms(problem, zoo.HOPPER)
    assert 55 <= problem.flops / ms / 1e9 <= 70


@pytest.mark.parametrize("device", [zoo.HOPPER.name, "nvidia-geforce-rtx-4090"])
def test_the_vendor_s_kernel_is_picked_unless_ours_is_twice_as_fast(device):
    layers = NETWORKS["resnet50"].layers(32, 224)
    overruled, families = 0, set()
    for problem in (*layers, *(Matmul(size, size, size, 2**20) for size in (2, 4, 6, 8))):
        choice = kp.select(problem, device)
        times = {choice.kernel: choice.predicted_ms, **dict(choice.alternatives)}
        ours = min(ms for name, ms in times.items() if ".vendor." not in name)
        theirs = min(ms for name, ms in times.items() if ".vendor." in name)
        assert choice.predicted_ms == (ours if 2 * ours <= theirs else theirs), problem
        overruled += ours < choice.predicted_ms
        families.add(zoo.KERNELS[choice.kernel].family)
    assert overruled
    assert families == {"vendor", "batched"}


@pytest.mark.parametrize(
    ("fields", "bounded"),
    [
        ({}, False),
        ({"dtype": "float16"}, False),
        ({"layout": "nhwc"}, False),
        ({"dtype": "bfloat16"}, True),
        ({"stride": 2}, True),
        ({"dilation": 2}, True),
        ({"weight": (256, 96, 5, 3)}, True),
    ],
)
def test_cudnn_s_bound_covers_its_winograd_on_5x5_filters(fields, bounded):
    problem = zoo.changed(FIVE_BY_FIVE, **fields)
    assert (zoo.KERNELS[CUDNN].error(problem) < 4e-3) == bounded
    assert (CUDNN not in kp.select(problem, zoo.HOPPER.name, explain=True).excluded) == bounded


@pytest.mark.parametrize(
    ("name", "problem", "bounded"),
    [
        ("transposed", kp.ConvTranspose2d((1, 32, 9, 9), (32, 32, 5, 5)), False),
        ("transposed", kp.ConvTranspose2d((1, 32, 9, 9), (32, 32, 5, 5), stride=2), True),
        ("3d", kp.Conv3d((1, 32, 9, 9, 9), (32, 32, 1, 5, 5)), False),
        ("3d", kp.Conv3d((1, 32, 9, 9, 9), (32, 32, 5, 5, 5)), True),
    ],
)
def test_cudnn_s_other_convolutions_have_that_bound_too(name, problem, bounded):
    assert (zoo.KERNELS[f"{CUDNN}.{name}"].error(problem) < 4e-3) == bounded


def test_cudnn_s_bound_with_tf32_covers_its_winograd_on_3x3_filters():
    problem, kernel = Conv2d((1, 64, 8, 8), (64, 64, 3, 3)), zoo.KERNELS[f"{CUDNN}.tf32"]
    strided = kernel.error(zoo.changed(problem, stride=2))
    assert strided < 1e-3 < 4 * strided < kernel.error(problem)


@pytest.mark.parametrize(
    ("kernel", "error", "limits", "vouched"),
    [
        (CUDNN, 1e-6, {}, True),
        (CUDNN, 4e-3, {}, False),
        (CUDNN, None, {}, False),
        (CUDNN, 1e-6, {"max_workspace": 0}, False),
        (f"{CUDNN}.tf32", 1e-6, {}, False),
        (f"{CUDNN}.tf32", 3e-4, {"max_error": 1e-3}, True),
        ("cuda.implicit_gemm.tf32.128x128", 1e-6, {}, False),
    ],
)
def test_a_measured_error_vouches_for_cudnn_on_that_problem(kernel, error, limits, vouched):
    default_selector().remember(zoo.HOPPER, FIVE_BY_FIVE, [Timing(kernel, 1, 1.0, error=error)])
    assert (kp.select(FIVE_BY_FIVE, zoo.HOPPER.name, **limits).kernel == kernel) == vouched
    other = zoo.changed(FIVE_BY_FIVE, padding=1)
    assert CUDNN not in kp.select(other, zoo.HOPPER.name, **limits).kernel


def test_cudnn_is_passed_over_if_it_now_errs_more_than_when_it_was_timed(api, world, monkeypatch):
    problem, selector = Conv2d((1, 8, 6, 8), (8, 8, 5, 5), layout="nhwc"), default_selector()
    for each in (problem, other := zoo.changed(problem, padding=1)):
        selector.remember(zoo.HOPPER, each, [Timing(CUDNN, 1, 1.0, error=1e-7)])
    weight = driver.cupy().asarray(np.ones(problem.weight, np.float32))
    assert api.plan(other, weight).kernel == CUDNN
    exactly = driver.torch().conv2d  # The simulator's cuDNN calls it.
    monkeypatch.setattr("torch.conv2d", lambda *given: 1.004 * exactly(*given))
    with pytest.warns(KernelpickWarning, match=f"passing over {CUDNN} .* is now 4.0e-03"):
        assert api.plan(problem, weight).kernel != CUDNN
    assert api.plan(problem, weight, max_error=2e-2).kernel == CUDNN


def test_pytorch_keeps_a_layer_that_it_would_run_with_tf32(api, world):
    from kernelpick.torch._choosing import CONVOLUTIONS, choose

    problem = Conv2d((32, 256, 56, 56), (256, 256, 3, 3), padding=1, layout="nhwc")
    assert kp.select(problem, "cuda", max_error=1e-3).kernel != f"{CUDNN}.tf32"
    assert choose(problem, zoo.HOPPER, DEFAULT, (), CONVOLUTIONS) is None
    assert choose(problem, zoo.HOPPER, Constraints(max_error=2e-5), (), CONVOLUTIONS) is None


def test_a_select_under_a_cpu_s_plan_file_does_not_start_the_driver(monkeypatch):
    """The service selects on its event loop."""
    problem, selector = Matmul(8, 8, 8), default_selector()
    selector.use_frozen(Frozen(selector.device(), {problem: "cpu.gemm.packed"}))
    monkeypatch.setattr(BACKEND, "device", lambda: pytest.fail("it looked for the GPU"))
    assert selector.select(problem, zoo.HOPPER).source == "heuristic"


# The first check.

A = np.random.default_rng(0).integers(-4, 5, (24, 24)).astype(np.float32)
SQUARE = Matmul(24, 24, 24)


@pytest.fixture
def pinned(api, world):
    """Returns a function that multiplies on the selector's choice, which is at first TILED."""
    default_selector().use_frozen(Frozen(zoo.HOPPER, {SQUARE: TILED}))
    a = driver.cupy().asarray(A)
    world.log.clear()
    return lambda **options: api.matmul(a, a, **options).get()


def break_tiled(monkeypatch, fault):
    """Has `fault` run in place of that kernel's launch."""
    multiply = tiling.Tiling.multiply

    def broken(tile, *given):
        return fault() if tile is tiling.SIMT_64 else multiply(tile, *given)

    monkeypatch.setattr(tiling.Tiling, "multiply", broken)


def launches(world):
    return [what for what, _ in world.log].count("kernelpick_Gemm")


def test_a_kernel_is_checked_once_and_no_recording_sees_that(pinned, world):
    with kp.record() as workload:
        for expected in (2, 3):
            np.testing.assert_array_equal(pinned(), A @ A)
            assert launches(world) == expected
    assert dict(workload.counts) == {SQUARE: 2}


def test_a_kernel_that_was_timed_here_is_not_checked(pinned, world):
    default_selector().remember(zoo.HOPPER, Matmul(9, 9, 9), [Timing(TILED, 1, 1.0, error=1e-7)])
    pinned()
    assert launches(world) == 1


def does_not_compile():
    raise DeviceError("cannot compile Gemm: no such instruction")


@pytest.mark.parametrize(
    ("fault", "cause"), [(lambda: None, "wrong result"), (does_not_compile, "cannot compile")]
)
def test_a_kernel_that_fails_is_passed_over_with_a_warning(fault, cause, pinned, monkeypatch):
    break_tiled(monkeypatch, fault)
    with pytest.warns(KernelpickWarning, match=f"{TILED} .*failed its first check.*{cause}"):
        np.testing.assert_array_equal(pinned(), A @ A)
    np.testing.assert_array_equal(pinned(), A @ A)  # Another warning would be an error.
    assert cause in kp.select(SQUARE, "cuda", explain=True).excluded[TILED]
    assert TILED not in kp.candidates(SQUARE, "cuda")
    with pytest.raises(NoKernelError, match="failed its first check"):
        pinned(kernel=TILED)


def test_a_sticky_fault_names_the_kernel(pinned, world, monkeypatch):
    break_tiled(monkeypatch, lambda: setattr(world, "poisoned", True))
    with pytest.raises(DeviceError, match=f"faulted in its first check.*kernelpick deny {TILED}"):
        pinned()


def test_a_lack_of_memory_is_not_held_against_the_kernel(pinned, world, monkeypatch):
    def allocate():
        with driver.attempt("allocate"):
            driver.cupy().cuda.alloc(2**40)

    with monkeypatch.context() as patch:
        break_tiled(patch, allocate)
        with pytest.raises(DeviceError, match="cannot allocate"):
            pinned()
    pinned()
    assert launches(world) == 2


def test_a_capture_puts_the_check_off(pinned, world):
    with driver.cupy().cuda.Stream() as stream:
        stream.begin_capture()
        pinned()
        stream.end_capture()
    assert launches(world) == 1
    pinned()
    assert launches(world) == 3


OURS = [name for name, kernel in zoo.KERNELS.items() if kernel.family != "vendor"]
LARGE = [
    Matmul(8192, 8192, 8192),
    Matmul(64, 64, 2**22),
    Matmul(2, 8192, 8192, trans_b=True),
    *(Matmul(size, size, size, 2**20) for size in (8, 32)),
    *(Conv2d((64, c, 224, 224), (64, c, 3, 3), padding=1) for c in (3, 64)),
    Conv2d((1, 2048, 7, 7), (512, 2048, 3, 3), padding=1),
    Conv2d((64, 64, 112, 112), (64, 1, 3, 3), groups=64),
]


@pytest.mark.parametrize("name", OURS)
def test_a_large_problem_is_checked_on_a_small_one_that_the_kernel_takes(name):
    kernel = zoo.KERNELS[name]
    problems = [form for each in LARGE for form in zoo.forms(kernel, each, zoo.HOPPER)[:1]]
    assert problems
    for problem in problems:
        trial = kernel.first_trial(problem, zoo.HOPPER)
        assert zoo.accepts(kernel, trial, zoo.HOPPER) and trial.dtype == problem.dtype
        assert trial.nbytes < 64 << 20, problem


@pytest.mark.parametrize("name", OURS)
def test_every_kernel_passes_its_first_check(name, api, gpu):
    kernel, problem = zoo.smallest(name, gpu)
    assert first_use.failure(default_selector(), kernel, problem, gpu) is None
    assert (gpu.name, name, problem.dtype) in first_use._PASSED
