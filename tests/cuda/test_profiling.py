"""What the stopwatch queues, and how profiling meets failures. No test here takes a time."""

import functools
import pickle

import pytest
import zoo
from simulator import fake_cupy

from kernelpick.kernels.cuda import BACKEND, arrays, programs
from kernelpick.kernels.errors import DeviceError
from kernelpick.kernels.operations import Conv2d, Matmul, make_plan
from kernelpick.selector.profiling.measure import measure

PROBLEM = Matmul(64, 64, 64)
TILED, CUBLAS = zoo.KERNELS["cuda.gemm.simt.64x64"], zoo.KERNELS["cuda.vendor.cublas"]


@pytest.fixture
def intervals(world, monkeypatch):
    """Every pair of events is said to be one unit apart."""
    monkeypatch.setattr(fake_cupy.cupy.cuda, "get_elapsed_time", lambda start, stop: 1.0)
    world.dry = True


def test_the_simulator_gives_no_timings(world):
    (timing,) = measure(PROBLEM, BACKEND.device(), [TILED])
    assert timing.time_ms is None
    assert "no timings" in timing.failure


def test_calls_are_queued_behind_a_wait_and_between_events(world, intervals):
    stopwatch = BACKEND.stopwatch(
        lambda x: world.log.append(("call", 0)), [arrays.empty((4,), "float32")]
    )
    world.log.clear()
    assert stopwatch(2) == 0.5
    order = ["clear", "kernelpick_Wait", "record", "call", "call", "record", "synchronize"]
    assert [what for what, _ in world.log] == order


def test_a_burst_is_repeated_if_the_gpu_caught_up_with_the_host(world, intervals, monkeypatch):
    late, calls = iter([True, False]), []
    monkeypatch.setattr(fake_cupy.Event, "done", property(lambda event: next(late)))
    assert BACKEND.stopwatch(calls.append, [arrays.empty((4,), "float32")])(4) == 0.25
    assert len(calls) == 8


def test_operands_rotate_through_twice_the_l2_cache(turing, intervals):
    operand, seen = arrays.empty((1 << 18,), "float32"), []
    BACKEND.stopwatch(lambda x: seen.append(x.address), [operand])(100)
    copies = 2 * turing.limits["l2_bytes"] // operand.nbytes
    assert len(seen) == 100
    assert all(len(set(seen[start : start + copies])) == copies for start in range(100 - copies))


@pytest.mark.parametrize(
    "problem", [PROBLEM, Conv2d((1, 8, 6, 8), (8, 8, 3, 3))], ids=["mm", "conv"]
)
def test_precompiling_launches_nothing_and_leaves_nothing_for_planning(problem, world, monkeypatch):
    device, compiled, world.dry = BACKEND.device(), [], True
    kernels = zoo.takers(problem, device)
    monkeypatch.setattr(programs, "_function", functools.cache(programs._function.__wrapped__))
    monkeypatch.setattr(fake_cupy.RawKernel, "compile", lambda kernel: compiled.append(kernel))
    BACKEND.precompile(problem, device, kernels)
    assert compiled
    assert not world.kernels
    compiled.clear()
    weight = arrays.empty(problem.weight, "float32") if problem.op == "conv2d" else None
    for kernel in kernels:
        make_plan(kernel, problem, device, weight)
    assert not compiled


def test_running_out_of_memory_costs_one_kernel(world, monkeypatch):
    monkeypatch.setattr(BACKEND, "stopwatch", lambda plan, operands: lambda calls: 1.0)
    world.free_bytes = 1 << 20
    starved, spared = measure(PROBLEM, BACKEND.device(), [CUBLAS, TILED])
    assert "cannot allocate" in starved.failure
    assert spared.failure is None


def test_a_poisoned_context_ends_the_measurement_at_its_kernel(world):
    """The profiler then blames the kernel last announced, and goes on in a new process."""
    announced = []

    def announce(index):
        announced.append(index)
        world.poisoned = index == 1

    with pytest.raises(DeviceError, match="illegal memory access"):
        measure(PROBLEM, BACKEND.device(), [CUBLAS, TILED, CUBLAS], announce)
    assert announced == [0, 1]
    assert not BACKEND.healthy()


@pytest.mark.parametrize("name", zoo.KERNELS)
def test_a_kernel_survives_the_trip_to_the_profiler_s_process(name):
    kernel, problem = zoo.smallest(name, zoo.HOPPER)
    copy = pickle.loads(pickle.dumps(kernel))
    assert zoo.forms(copy, problem, zoo.HOPPER) == zoo.forms(kernel, problem, zoo.HOPPER)
    assert copy.estimate_ms(problem, zoo.HOPPER) == kernel.estimate_ms(problem, zoo.HOPPER)


def test_on_hardware_a_larger_product_takes_longer(gpu, hardware):
    if not hardware:
        pytest.skip("it needs a GPU")
    small, large = (measure(Matmul(n, n, n), gpu, [TILED])[0] for n in (64, 2048))
    assert (small.failure, large.failure) == (None, None)
    assert 0 < 4 * small.time_ms < large.time_ms
