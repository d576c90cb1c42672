"""A plan's weights: shared between sizes, and kept for as long as any stream reads them."""

import weakref

import cases
import numpy as np
import pytest
import zoo
from simulator import fake_cupy

from kernelpick.kernels.cuda import BACKEND, driver
from kernelpick.kernels.operations import Conv2d, Matmul, make_plan

TILED, HELD = zoo.KERNELS["cuda.gemm.simt.64x64"], Matmul(24, 40, 16, constant_b=True)
A, B = np.ones((24, 16), np.float32), np.ones((16, 40), np.float32)
WEIGHTED = [name for name, kernel in zoo.KERNELS.items() if kernel.op != "attention"]


def held_plan(shared=None):
    return make_plan(TILED, HELD, BACKEND.device(), BACKEND.upload(B), shared=shared)


def test_a_call_on_another_stream_waits_for_the_snapshot(world):
    a, plan = BACKEND.upload(A), held_plan()
    world.log.clear()
    with driver.cupy().cuda.Stream() as stream:
        plan(a)
    steps = [("wait for", 0), "kernelpick_Gemm", "record"]
    assert world.log == [(step, stream.ptr) for step in steps]


def test_weights_outlast_their_plan_until_another_stream_is_done(world, monkeypatch):
    a, other = BACKEND.upload(A), held_plan()
    before = world.machine.allocated
    held_plan()(a)
    assert world.machine.allocated == before  # Their own stream orders their reuse.

    plan = held_plan()
    with driver.cupy().cuda.Stream():
        plan(a)
    del plan
    other(a)
    assert world.machine.allocated == before + B.nbytes
    monkeypatch.setattr(fake_cupy.Event, "done", True)
    other(a)
    assert world.machine.allocated == before


def weights_of(problem):
    (operand,) = (each for each in problem.operands if each.constant and each.name != "bias")
    return BACKEND.upload(cases.random_operand(np.random.default_rng(0), operand))


@pytest.mark.parametrize("name", WEIGHTED)
def test_plans_for_other_sizes_share_their_weights(name, world):
    device, world.dry = BACKEND.device(), True
    kernel, first = zoo.smallest(name, device)
    if name in zoo.MATMUL:
        first = zoo.changed(first, constant_b=True)
        second = zoo.changed(first, m=first.m - 1)
    else:
        second = zoo.changed(first, input=(first.input[0] + 1, *first.input[1:]))
    weight, shared = weights_of(first), weakref.WeakValueDictionary()
    before = world.machine.allocated
    plans = [make_plan(kernel, first, device, weight, shared=shared)]
    once = world.machine.allocated
    plans.append(make_plan(kernel, second, device, weight, shared=shared))
    assert before < once == world.machine.allocated
    del plans[0]
    assert world.machine.allocated == once
    plans.clear()
    assert (world.machine.allocated, len(shared)) == (before, 0)


def test_every_kernel_is_right_with_the_forms_that_the_others_left(gpu):
    problem, shared = Conv2d((1, 8, 6, 8), (8, 8, 3, 3), padding=1, layout="nhwc"), {}
    arrays = cases.random_operands(np.random.default_rng(0), problem)
    x, weight = map(BACKEND.upload, arrays.values())
    kernels = zoo.takers(problem, gpu)
    for kernel in kernels:
        y = BACKEND.download(make_plan(kernel, problem, gpu, weight, shared=shared)(x))
        cases.assert_right(y, kernel, problem, arrays)
    assert 1 < len(shared) < len(kernels)


def test_plans_made_on_two_streams_or_in_a_capture_share_nothing(world):
    held_plan(shared := {})
    with driver.cupy().cuda.Stream():
        held_plan(shared)
    assert len(shared) == 2
    weight = BACKEND.upload(B)
    with driver.cupy().cuda.Stream() as stream:
        stream.begin_capture()
        make_plan(TILED, HELD, BACKEND.device(), weight, shared=shared)
    assert len(shared) == 2
