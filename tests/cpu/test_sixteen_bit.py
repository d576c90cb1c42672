"""The int16 kernels on data that would break a plainer quantisation, and how they are chosen."""

import dataclasses

import numpy as np
import pytest
from cases import planned

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR, constraints_of
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.kernels.operations.operation import widened

HOST = registry.backend("cpu").device()
BUDGET = 2e-3
WIDER = constraints_of(None, BUDGET, False)
INT16 = [
    kernel
    for kernel in registry.backend("cpu").kernels()
    # test_attention.py has attention's, and a block's are those of its layers.
    if kernel.name.endswith(".int16") and kernel.op not in ("attention", "mobile_block")
]
FILTERS = [(3, 3), (5, 5), (1, 7), (7, 1), (1, 3), (3, 1), (2, 2), (1, 2)]


def problems_of(kernel):
    if kernel.op == "matmul":
        return [kp.Matmul(13, 40, 700, constant_b=constant) for constant in (True, False)]
    if kernel.op == "conv3d":
        volumes = (
            kp.Conv3d((13, channels, 6, 6, 6), (24, channels, 3, 3, 3), stride)
            for channels in (100, 30)
            for stride in (1, 2)
        )
        return [next(each for each in volumes if not WIDER.exclusion(kernel, each, HOST))]
    if kernel.op == "conv_transpose2d":
        upsamplings = (
            kp.ConvTranspose2d((13, 30, 6, 6), (30, 6, *taps), stride)
            for taps, stride in (((4, 4), 2), ((6, 6), 2), ((1, 4), (1, 2)))
        )
        return [
            next(layer for layer in upsamplings if not ANY_ERROR.exclusion(kernel, layer, HOST))
        ]
    layers = (
        kp.Conv2d((13, channels, 12, 12), (24, channels, *taps), stride)
        for channels in (300, 30)
        for stride in (1, 2)
        for taps in FILTERS
    )
    return [next(layer for layer in layers if not ANY_ERROR.exclusion(kernel, layer, HOST))]


@dataclasses.dataclass
class Data:
    """The first axis of x is a product's rows or a convolution's images, and the second is summed,
    as it is in w."""

    kernel: object
    problem: object
    x: np.ndarray
    w: np.ndarray

    def arrays(self):
        if self.problem.op == "matmul":
            return {"a": self.x[None], "b": self.w.T[None]}
        transposed = self.problem.op == "conv_transpose2d"
        return {"x": self.x, "weight": self.w.swapaxes(0, 1) if transposed else self.w}

    def results(self):
        """Ours and the reference, each with a row for each of x."""
        arrays = self.arrays()
        plan, given = planned(self.kernel, self.problem, HOST, arrays)
        with np.errstate(all="ignore"):
            expected = OPERATIONS[self.problem.op].reference(self.problem, widened(arrays))
        return (each.reshape(len(self.x), -1) for each in (plan(**given), expected))

    def assert_each_row_is_within_the_bound(self):
        actual, expected = self.results()
        bound = self.kernel.error(self.problem)
        assert bound <= BUDGET
        errors = np.linalg.norm(actual - expected, axis=1)
        np.testing.assert_array_less(errors, bound * np.linalg.norm(expected, axis=1) + 1e-300)


@pytest.fixture(
    params=[(kernel, problem) for kernel in INT16 for problem in problems_of(kernel)],
    ids=lambda pair: pair[0].name,
)
def data(request):
    kernel, p = request.param
    shapes = ((p.m, p.k), (p.n, p.k)) if p.op == "matmul" else (p.input, p.weight)
    if p.op == "conv_transpose2d":
        shapes = p.input, (p.weight[1], p.weight[0], *p.weight[2:])
    rng = np.random.default_rng(0)
    return Data(kernel, p, *(rng.standard_normal(shape, np.float32) for shape in shapes))


@pytest.mark.parametrize("value", [1, -1])
def test_all_ones_do_not_overflow(data, value):
    data.x[:], data.w[:] = 1, value
    data.assert_each_row_is_within_the_bound()


def test_one_term_may_hold_a_whole_norm(data):
    data.x[:, 1:], data.w[:, 1:] = 0, 0
    data.assert_each_row_is_within_the_bound()


def test_rows_of_any_size_and_of_zeros(data):
    data.x.T[...] *= np.logspace(-30, 30, len(data.x), dtype=np.float32)
    data.x[5] = 0
    data.assert_each_row_is_within_the_bound()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_weights_of_any_size(data, size):
    data.w *= size
    data.w[3] = data.w[:, 2] = 0
    data.assert_each_row_is_within_the_bound()


def test_a_few_channels_a_thousand_times_larger(data):
    data.x[:, ::29] *= 1000
    data.w[:, ::29] /= 1000
    data.assert_each_row_is_within_the_bound()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", ["x", "w"])
def test_what_is_not_finite_stays_so(data, operand, value):
    array = getattr(data, operand)
    array[4, 7, *(size // 2 for size in array.shape[2:])] = value
    actual, expected = data.results()
    assert not np.isfinite(expected).all()
    assert not np.isfinite(actual[~np.isfinite(expected)]).any()
    if operand == "x":
        assert np.isfinite(np.delete(actual, 4, axis=0)).all()


@pytest.mark.parametrize("depth", [1, 2, 447, 448, 449, 100_000])
def test_all_ones_at_any_depth(depth):
    a, b = np.ones((7, depth), np.float32), np.ones((depth, 9), np.float32)
    c = kp.matmul(a, b, kernel="cpu.gemm.packed.int16", max_error=BUDGET)
    np.testing.assert_allclose(c, depth, rtol=5e-4)


def test_threads_do_not_change_the_result(data):
    arrays, results = data.arrays(), []
    for threads in (1, 3):
        device = dataclasses.replace(HOST, threads=threads)
        plan, given = planned(data.kernel, data.problem, device, arrays)
        results.append(plan(**given))
    np.testing.assert_array_equal(*results)


LAYER = kp.Conv2d((1, 256, 28, 28), (256, 256, 3, 3), padding=1, layout="nhwc")
LINEAR = kp.Matmul(128, 3072, 768, trans_b=True, constant_b=True)
ZEN_4 = dataclasses.replace(HOST, name="vnni", isa="avx512", capabilities=("avx512_vnni",))
SKYLAKE = dataclasses.replace(ZEN_4, name="plain", capabilities=())


def arithmetic(problem, *arguments, **limits):
    return registry.kernel(kp.select(problem, *arguments, **limits).kernel).arithmetic(problem)


@pytest.mark.parametrize("problem", [LAYER, LINEAR])
def test_only_a_wider_budget_admits_them_and_exact_never_does(problem):
    assert arithmetic(problem, ZEN_4) == "float32"
    assert arithmetic(problem, ZEN_4, max_error=BUDGET) == "int16"
    assert arithmetic(problem, ZEN_4, max_error=BUDGET, exact=True) == "float32"


@pytest.mark.parametrize("device", [SKYLAKE, dataclasses.replace(SKYLAKE, isa="neon")])
def test_where_they_gain_nothing_they_are_left(device):
    assert arithmetic(LINEAR, device, max_error=BUDGET) == "float32"
