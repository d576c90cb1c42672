"""Inputs of the kinds that have broken other libraries, on every kernel that takes them."""

import threading

import cases
import numpy as np
import pytest
import zoo

from kernelpick.kernels import dtypes
from kernelpick.kernels.constraints import DEFAULT
from kernelpick.kernels.cuda import BACKEND, arrays, driver
from kernelpick.kernels.operations import Matmul, make_plan

# The kernels whose results are sums of inputs times weights.
_WEIGHTED = [name for name, kernel in zoo.KERNELS.items() if kernel.op != "attention"]


def result_of(plan, *operands):
    return dtypes.widen(BACKEND.download(plan(*map(BACKEND.upload, operands))))


def shifted(array):
    """The same values and strides, one element past an aligned address."""
    moved = arrays.empty((array.size + 1,), array.dtype).view(array.axes(), array.itemsize)
    BACKEND.copy(moved, array)
    return moved


def backwards(array):
    """The same values, with every stride negative and doubled."""
    spaced = arrays.empty(tuple(2 * size for size in array.shape), array.dtype)
    view = spaced[(slice(None, None, -2),) * array.ndim]
    BACKEND.copy(view, array)
    return view


@pytest.mark.parametrize("name", zoo.KERNELS)
@pytest.mark.parametrize("disguise", [shifted, backwards])
def test_awkward_operands_give_what_plain_ones_do(name, disguise, gpu):
    kernel, problem = zoo.smallest(name, gpu)
    awkward = zoo.Call(kernel, problem, gpu, disguise)
    awkward.check(awkward())


@pytest.mark.parametrize("name", zoo.KERNELS)
def test_the_stride_of_an_axis_of_size_one_means_nothing(name, gpu):
    def idle(array):
        return array.view([(size, -48 if size == 1 else stride) for size, stride in array.axes()])

    kernel, problem = zoo.smallest(name, gpu)
    if name in zoo.MATMUL:
        sides = ({"m": 1, "k": 1}, {"n": 1}, {})
        thinner = [zoo.changed(problem, batch=batch, **side) for batch in (1, 2) for side in sides]
        problems = [each for each in thinner if zoo.accepts(kernel, each, gpu)][:2]
    else:
        problems = [problem]
    assert problems
    for thin in problems:
        call = zoo.Call(kernel, thin, gpu, idle)
        call.check(call())


@pytest.mark.parametrize("name", _WEIGHTED)
def test_a_plan_keeps_a_snapshot_of_its_weights(name, gpu):
    kernel, problem = zoo.smallest(name, gpu)
    call = zoo.Call(
        kernel, zoo.changed(problem, constant_b=True) if name in zoo.MATMUL else problem, gpu
    )
    for constant in (call.weight, call.bias):
        driver.clear(constant.address, constant.nbytes)
    call.check(call())


@pytest.mark.parametrize("name", zoo.KERNELS)
def test_threads_share_a_plan(name, gpu):
    kernel, problem = zoo.smallest(name, gpu)
    call, results = zoo.Call(kernel, problem, gpu), {}
    values = dtypes.widen(call.hosts[0])

    def compute(scale):
        with driver.cupy().cuda.Stream(non_blocking=True):
            first = BACKEND.upload(dtypes.narrow(values * scale, problem.dtype))
            results[scale] = BACKEND.download(call.plan(first, *call.operands[1:]))

    threads = [threading.Thread(target=compute, args=(scale,)) for scale in (1, -1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for scale in (1, -1, 2):
        call.check(results[scale], scale)


@pytest.mark.parametrize("name", zoo.MATMUL)
def test_gaps_and_broadcast_batches(name, gpu):
    kernel, problem = zoo.smallest(name, gpu)
    _, m, n = problem.output
    problem = zoo.changed(problem, batch=2, trans_a=False, trans_b=True, constant_b=False)
    rng = np.random.default_rng(0)
    a = cases.random_array(rng, (4, m + 1, problem.k + 8), problem.dtype)
    b = cases.random_array(rng, (n, problem.k), problem.dtype)
    window = (slice(None, None, 2), slice(1, None), slice(8, None))
    plan = make_plan(kernel, problem, gpu)
    c = BACKEND.download(plan(BACKEND.upload(a)[window], BACKEND.upload(b).transpose()))
    expected = dtypes.widen(a[window]) @ dtypes.widen(b).T
    cases.assert_close(c, expected, kernel.error(problem), np.sqrt(problem.k))


@pytest.mark.parametrize("size", [8, 64])
def test_out_may_be_an_operand(size, gpu):
    problem = Matmul(size, size, size, 2)
    values = np.random.default_rng(0).integers(-3, 4, (2, size, size)).astype(np.float32)
    for kernel in zoo.takers(problem, gpu):
        a = BACKEND.upload(values)
        make_plan(kernel, problem, gpu)(a, a, out=a)
        np.testing.assert_array_equal(BACKEND.download(a), values @ values, kernel.name)


def test_tf32_is_never_silent(gpu):
    problem, row = Matmul(1, 8192, 1), np.arange(8192, dtype=np.float32)[None]
    for kernel in zoo.takers(problem, gpu):
        if DEFAULT.exclusion(kernel, problem, gpu) is None:
            c = result_of(make_plan(kernel, problem, gpu), np.ones((1, 1), np.float32), row)
            np.testing.assert_array_equal(c, row, kernel.name)


@pytest.mark.parametrize("name", [name for name in zoo.MATMUL if "strassen" in name])
def test_strassen_is_exact_on_small_integers_of_odd_size(name, gpu):
    a, b = np.random.default_rng(0).integers(-9, 10, (2, 513, 513)).astype(np.float64)
    plan = make_plan(zoo.KERNELS[name], Matmul(513, 513, 513, dtype="float64"), gpu)
    np.testing.assert_array_equal(result_of(plan, a, b), a @ b)


def test_more_products_than_a_grid_s_second_axis_holds(gpu, hardware):
    """The simulator runs two kernels only. The next test checks the launches of the rest."""
    problem = Matmul(8, 8, 8, 65536)
    for kernel in zoo.takers(problem, gpu):
        if hardware or kernel.name in ("cuda.batched.thread", "cuda.vendor.cublas"):
            cases.check(kernel, problem, gpu)


def test_launches_stay_within_the_grid_s_limits(world):
    world.dry, problem = True, Matmul(8, 8, 8, 65536)
    operand = arrays.empty(problem.output, "float32")
    for kernel in zoo.takers(problem, zoo.HOPPER):
        world.log.clear()
        make_plan(kernel, problem, zoo.HOPPER)(operand, operand)
        assert len(world.log) == 1


@pytest.mark.parametrize("name", [name for name in _WEIGHTED if zoo.KERNELS[name].exact])
@pytest.mark.parametrize("oddity", [np.nan, np.inf, 6e4])
def test_a_nan_an_infinity_or_an_outlier_stays_where_it_is(name, oddity, gpu):
    kernel, problem = zoo.smallest(name, gpu)
    call = zoo.Call(kernel, problem, gpu)
    values = np.zeros_like(dtypes.widen(call.hosts[0]))
    values[tuple(size // 2 for size in values.shape)] = oddity
    BACKEND.copy(call.operands[0], BACKEND.upload(dtypes.narrow(values, problem.dtype)))
    untouched = call.reference(values) == call.reference(np.zeros_like(values))
    result = call()
    assert 0 < untouched.sum() < untouched.size
    np.testing.assert_array_equal(result[untouched], call.reference(values)[untouched])
    assert np.isnan(result[~untouched]).all() == np.isnan(oddity)
    if np.isinf(oddity):
        np.testing.assert_array_equal(result[~untouched], call.reference(values)[~untouched])
