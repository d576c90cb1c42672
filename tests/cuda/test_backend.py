"""Callers' arrays, streams, graphs, memory and failures."""

import itertools
import subprocess
import sys

import cases
import numpy as np
import pytest
import zoo

from kernelpick.kernels import dtypes
from kernelpick.kernels.constraints import DEFAULT, Constraints
from kernelpick.kernels.cuda import BACKEND, arrays, driver, programs, tiling
from kernelpick.kernels.devices import Device
from kernelpick.kernels.errors import DataError, DeviceError, OperandError
from kernelpick.kernels.operations import Matmul, make_plan
from kernelpick.kernels.operations.matmul.reference import matmul_reference

TILED = zoo.KERNELS["cuda.gemm.simt.64x64"]
PROBLEM = Matmul(24, 40, 16)
A, B = (
    np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)
    for seed, shape in enumerate([(24, 16), (16, 40)])
)


def on_torch(array):
    torch = driver.torch()
    return torch.as_tensor(torch.from_numpy(array), device="cuda")


def test_cupy_arrays_go_in_and_come_out(gpu):
    cupy = driver.cupy()
    a, b, out = cupy.asarray(A), cupy.asarray(B), cupy.asarray(np.zeros((24, 40), np.float32))
    plan = make_plan(TILED, PROBLEM, gpu)
    c = plan(a, b)
    assert isinstance(c, cupy.ndarray)
    np.testing.assert_array_equal(c.get(), A @ B)
    assert plan(a, b, out) is out
    np.testing.assert_array_equal(out.get(), A @ B)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_tensors_go_in_and_come_out(dtype, gpu):
    torch = driver.torch()
    kind = getattr(torch, dtype)
    a, b = (torch.as_tensor(torch.from_numpy(m).to(kind), device="cuda") for m in (A, B))
    c = make_plan(TILED, zoo.changed(PROBLEM, dtype=dtype), gpu)(a, b)
    assert (c.is_cuda, c.dtype) == (True, kind)
    np.testing.assert_array_equal(c.cpu().float().numpy(), A @ B)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_call_is_one_launch_on_the_caller_s_stream(library, world):
    """So nothing is copied, and nothing waits."""
    plan = make_plan(TILED, PROBLEM, BACKEND.device())
    if library == "cupy":
        a, b = map(driver.cupy().asarray, (A, B))
        current = stream = driver.cupy().cuda.Stream()
        handle = stream.ptr
    else:
        a, b = map(on_torch, (A, B))
        stream = driver.torch().cuda.Stream()
        current, handle = driver.torch().cuda.stream(stream), stream.cuda_stream
    world.log.clear()
    with current:
        plan(a, b)
    assert world.log == [("kernelpick_Gemm", handle)]
    assert driver.stream().ptr == 0


def test_a_call_with_tensors_leaves_cupy_s_stream_as_it_was(gpu):
    cupy, plan = driver.cupy(), make_plan(TILED, PROBLEM, gpu)
    default, stream = driver.stream(), cupy.cuda.Stream().use()
    try:
        plan(on_torch(A), on_torch(B))
        assert driver.stream() is stream
    finally:
        default.use()


def test_tensors_on_the_default_streams_of_two_gpus(world):
    for number in (80, 90, 80):
        with driver.OnGpu(number, torch_stream=True):
            assert (driver.ordinal(), driver.stream().ptr) == (number, 0)


def test_a_repeated_call_reuses_its_launch_and_no_other_call_does(gpu, monkeypatch):
    plan, multiply, worked_out = make_plan(TILED, PROBLEM, gpu), tiling.Tiling.multiply, []
    monkeypatch.setattr(
        tiling.Tiling, "multiply", lambda *arguments: worked_out.append(multiply(*arguments))
    )
    tall_a, tall_b = np.concatenate([A, -A]), np.concatenate([B, 2 * B])
    a, b = BACKEND.upload(tall_a), BACKEND.upload(tall_b)
    outs = arrays.empty((2, 24, 40), "float32")
    lefts, rights = np.s_[:24, 24:, ::2], np.s_[:16, 16:, ::2]
    for left, right, out in [*itertools.product(lefts, rights, (0, 1))] * 2:
        driver.clear(outs.address, outs.nbytes)
        c = BACKEND.download(plan(a[left], b[right], outs[out]))
        np.testing.assert_array_equal(c, tall_a[left] @ tall_b[right])
    assert len(worked_out) == 18


def test_a_repeated_call_follows_its_workspace(gpu):
    call = zoo.Call(*zoo.smallest("cuda.implicit_gemm.split_k.simt.64x64", gpu), gpu)
    first = call()
    other = arrays.zeros((call.kernel.workspace(call.problem, gpu) // 4,), "float32")
    np.testing.assert_array_equal(call(), first)
    assert not BACKEND.download(other).any()


def test_a_call_runs_on_the_gpu_of_its_operands(world):
    cupy, plan = driver.cupy(), make_plan(TILED, PROBLEM, BACKEND.device())
    with cupy.cuda.Device(80):
        a, b = cupy.asarray(A), cupy.asarray(B)
    c = plan(a, b)
    assert (c.data.device_id, world.kernels[-1].gpu, driver.ordinal()) == (80, 80, 90)
    with pytest.raises(OperandError, match="it is on GPU 90, and the call is on GPU 80"):
        plan(a, cupy.asarray(B))
    held = make_plan(
        TILED, zoo.changed(PROBLEM, constant_b=True), BACKEND.device(), cupy.asarray(B)
    )
    with pytest.raises(OperandError, match="the plan's weights on GPU 90"):
        held(a)


def test_other_operands_are_refused(gpu):
    cupy, plan = driver.cupy(), make_plan(TILED, PROBLEM, gpu)
    for wrong, message in (
        (B, "it is a ndarray, not a CuPy array or a CUDA tensor"),
        (driver.torch().from_numpy(B), "tensor that is not on a GPU"),
        (cupy.asarray(B.astype(np.int32)), "it is int32, not one of float32"),
    ):
        with pytest.raises(OperandError, match=message):
            plan(cupy.asarray(A), wrong)


@pytest.mark.parametrize("name", [n for n in zoo.KERNELS if "cudnn" not in n and "torch" not in n])
def test_a_graph_replays_a_call(name, gpu):
    """Capture also fails on any synchronisation. The replay must see the operands' new values."""
    kernel, problem = zoo.smallest(name, gpu)
    with driver.cupy().cuda.Stream(non_blocking=True) as stream:
        call = zoo.Call(kernel, problem, gpu)
        expected = call()
        first, values = call.operands[0], BACKEND.upload(call.hosts[0])
        driver.clear(first.address, first.nbytes)
        stream.begin_capture()
        call.plan(*call.operands, out=call.out)
        graph = stream.end_capture()
        BACKEND.copy(first, values)
        driver.clear(call.out.address, call.out.nbytes)
        graph.launch(stream)
        np.testing.assert_array_equal(dtypes.widen(BACKEND.download(call.out)), expected)


def test_torch_s_graphs_replay_a_call(gpu, hardware):
    if not hardware:
        pytest.skip("it needs torch's CUDA build")
    torch = driver.torch()
    a, b = on_torch(A), on_torch(B)
    for kernel in zoo.takers(PROBLEM, gpu):
        plan, graph = make_plan(kernel, PROBLEM, gpu), torch.cuda.CUDAGraph()
        plan(a, b)
        with torch.cuda.graph(graph):
            c = plan(a, b)
        graph.replay()
        np.testing.assert_array_equal(c.cpu().numpy(), A @ B, kernel.name)


@pytest.mark.parametrize("name", zoo.KERNELS)
def test_workspace_bounds_what_a_call_allocates(name, world):
    kernel, device, machine = zoo.KERNELS[name], BACKEND.device(), world.machine
    world.dry = True
    for _, problem, _ in zoo.enrolled(kernel, device):
        call = zoo.Call(kernel, problem, device)
        machine.peak = before = machine.allocated
        call.plan(*call.operands, out=call.out)
        assert machine.peak - before <= kernel.workspace(problem, device), problem
        assert machine.allocated <= before


def test_running_out_of_memory_is_a_device_error(gpu):
    with pytest.raises(DeviceError, match=f"cannot allocate {2**46} bytes"):
        arrays.empty((2**44,), "float32")
    assert BACKEND.healthy()


def test_views_follow_numpy(gpu):
    values = np.arange(2 * 3 * 4 * 8, dtype=np.float32).reshape(2, 3, 4, 8)
    array = BACKEND.upload(values)
    for view in (
        lambda x: x[1, :, None, ::-2],
        lambda x: x[..., 1:7:3].swapaxes(0, 2),
        lambda x: x[:, 1:].reshape(2, -1, 4),
        lambda x: x.transpose(3, 1, 0, 2).reshape(24, 8),
        lambda x: x[:, 3:].reshape(0, 5),
        lambda x: x[1, 2, 3, 4:5].reshape(()),
    ):
        np.testing.assert_array_equal(BACKEND.download(view(array)), view(values), strict=True)
    with pytest.raises(OperandError, match="the sizes differ"):
        array.reshape(5, 5)


def test_copies_take_any_number_of_axes(gpu):
    values = np.arange(2**8, dtype=np.float32).reshape((2,) * 8)
    target = BACKEND.upload(np.zeros_like(values))
    BACKEND.copy(target, BACKEND.upload(values).transpose())
    np.testing.assert_array_equal(BACKEND.download(target), values.T)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 224, 2**16 + 1, 2**30, 2**31 - 1])
def test_divisors_are_exact_below_two_to_the_31(value):
    _, multiplier, shift = programs.divisor(value)
    last = (2**31 - 1) // value * value
    for n in (0, value - 1, value, last - 1, last, 2**31 - 1):
        assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // value


def test_the_driver_s_description_is_usable(gpu):
    BACKEND.check(gpu)
    assert Device.from_dict(gpu.to_dict()) == gpu
    known = {device.name: device for device in BACKEND.described()}
    for limit in ("shared_bytes", "blocks"):
        assert known.get(gpu.name, gpu).limits[limit] == gpu.limits[limit]


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"isa": "sm_70"}, "not sm_75 or later"), ({"limits": {}}, "positive shared_bytes")],
)
def test_an_incomplete_description_is_refused(fields, message):
    with pytest.raises(DataError, match=message):
        BACKEND.check(Device.from_dict(zoo.HOPPER.to_dict() | fields))


def test_applicability_follows_from_the_description():
    def reason(name, device, constraints=DEFAULT, **fields):
        problem = zoo.changed(Matmul(4096, 4096, 4096), **fields)
        return constraints.exclusion(zoo.KERNELS[f"cuda.{name}"], problem, device)

    assert reason("gemm.tf32x3.128x128", zoo.HOPPER) is None
    assert "from sm_80 on" in reason("gemm.tf32x3.128x128", zoo.TURING)
    assert "shared memory" in reason("gemm.mma.128x256", zoo.TURING, dtype="float16")
    assert "blocks" in reason("gemm.simt.64x64", zoo.HOPPER, m=2**22, n=2**22, k=1)
    assert "max_workspace" in reason("strassen.classic.l1", zoo.HOPPER, Constraints(1 << 20))
    for name in ("gemm.tf32.128x128", "vendor.cublas.tf32"):
        assert "max_error" in reason(name, zoo.HOPPER)
        assert reason(name, zoo.HOPPER, Constraints(max_error=2e-3)) is None


@pytest.mark.parametrize("dtype", dtypes.STORAGE)
@pytest.mark.parametrize("device", BACKEND.described(), ids=lambda device: device.isa)
def test_every_product_has_a_kernel_of_ours_in_the_default_budget(dtype, device):
    extremes = [Matmul(64, 64, 2**24), Matmul(16384, 16384, 16384), Matmul(2, 2, 2, 2**30)]
    for problem in [*zoo.PRODUCTS.values(), *extremes]:
        problem = zoo.changed(problem, dtype=dtype)
        allowed = [
            k for k in zoo.takers(problem, device) if not DEFAULT.exclusion(k, problem, device)
        ]
        assert any(k.exact and k.family != "vendor" for k in allowed), problem
        assert all(0 < k.estimate_ms(problem, device) < np.inf for k in allowed)


@pytest.mark.parametrize("form", ["64x64", "cublas"])
def test_split_precision_stays_in_the_default_budget_on_a_long_sum_of_one_sign(form, gpu):
    """Truncation in the tensor cores does most harm where nothing cancels."""
    kernel, problem = zoo.taken_by(f"cuda.gemm.tf32x3.{form}", Matmul(32, 32, 16385), gpu)
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(1, 2, shape).astype(np.float32) for shape in [(32, 16385), (16385, 32)])
    c = BACKEND.download(make_plan(kernel, problem, gpu)(BACKEND.upload(a), BACKEND.upload(b)))
    assert kernel.error(problem) < dtypes.DEFAULT_MAX_ERROR["float32"]
    cases.assert_close(c, matmul_reference(a, b), kernel.error(problem), 0)


def last_line(code):
    prelude = "import sys; from kernelpick.kernels.cuda import BACKEND\n"
    done = subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)
    return (done.stdout + done.stderr).splitlines()[-1]


def test_answering_for_a_described_gpu_imports_neither_cupy_nor_torch():
    code = """
from kernelpick.kernels.operations import OPERATIONS
for kernel in BACKEND.kernels():
    question = OPERATIONS[kernel.op].example, BACKEND.described()[-1]
    kernel.missing()
    kernel.declines(*question) or (kernel.estimate_ms(*question), kernel.workspace(*question))
print({"cupy", "torch"} & set(sys.modules))"""
    assert last_line(code) == "set()"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sys.modules['cupy'] = None", "CuPy is not installed"),
        ("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''", "no NVIDIA GPU is usable"),
    ],
)
def test_without_cupy_or_a_gpu_there_is_one_clear_message(setting, message):
    assert f"DeviceError: cannot run on cuda: {message}" in last_line(
        f"{setting}; BACKEND.device()"
    )
