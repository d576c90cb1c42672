"""A result reaches `out` whatever its strides, and PyTorch learns that it was written."""

import cases
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import kernelpick as kp
from kernelpick.kernels import registry

# Between them they have every axis of every operand at size 1.
THIN = [
    *(kp.Matmul(*sizes) for sizes in [(5, 6, 7), (1, 6, 7), (5, 1, 7), (5, 6, 1, 3), (1, 1, 1)]),
    kp.Matmul(1, 6, 7, 3, trans_a=True, trans_b=True),
    kp.Matmul(5, 1, 7, trans_b=True, constant_b=True),
    kp.Matmul(5, 6, 1, trans_a=True, trans_b=True, constant_b=True),
    *cases.layouts(kp.Conv2d((1, 1, 6, 6), (1, 1, 3, 3), padding=1)),
    *cases.layouts(kp.Conv2d((1, 8, 1, 6), (8, 8, 1, 1))),
    *cases.layouts(kp.Conv2d((1, 8, 6, 1), (8, 1, 3, 3), padding=1, groups=8)),
]


def with_idle_strides(array, stride):
    pairs = zip(array.shape, array.strides, strict=True)
    return as_strided(array, strides=[stride if size == 1 else own for size, own in pairs])


@pytest.mark.parametrize("stride", [-120, -1, 0, 3, 4, 1 << 40])
@pytest.mark.parametrize("problem", THIN, ids=str)
def test_the_stride_of_an_axis_of_size_one_means_nothing(problem, stride):
    rng = np.random.default_rng(0)
    arrays = cases.random_operands(rng, problem, ["bias", "residual"])
    odd = {name: with_idle_strides(array, stride) for name, array in arrays.items()}
    for kernel in map(registry.kernel, kp.candidates(problem)):
        out = with_idle_strides(np.nan * cases.random_operand(rng, problem.result), stride)
        plan, given = cases.planned(kernel, problem, registry.backend("cpu").device(), odd)
        assert plan(**given, out=out) is out
        cases.assert_right(out, kernel, problem, arrays)


def test_a_reversed_batch_of_one_is_written():
    a = np.arange(9, dtype=np.float32).reshape(1, 3, 3)
    for kernel in kp.candidates(kp.Matmul(3, 3, 3)):
        out = np.zeros_like(a)
        kp.matmul(a[::-1], a[::-1], out=out[::-1], kernel=kernel)
        np.testing.assert_array_equal(out, a @ a, kernel)


X, W = torch.ones(1, 4, 4, 4), torch.ones(4, 4, 1, 1)
CONV, PRODUCT = kp.Conv2d(X.shape, W.shape), kp.Matmul(4, 4, 4, 4)
WRITERS = {
    "conv2d": (CONV, lambda kernel, out: kp.conv2d(X, W, kernel=kernel, out=out)),
    "matmul": (PRODUCT, lambda kernel, out: kp.matmul(X, X, out, kernel)),
    "conv2d plan": (CONV, lambda kernel, out: kp.plan(CONV, W, kernel=kernel)(X, out)),
    "matmul plan": (PRODUCT, lambda k, out: kp.plan(PRODUCT, kernel=k)(X[0], X[0], out[0])),
}


@pytest.mark.parametrize(("problem", "write"), WRITERS.values(), ids=WRITERS)
def test_autograd_refuses_a_saved_tensor_that_was_overwritten(problem, write):
    for kernel in kp.candidates(problem):
        for saved in (torch.zeros_like(X), torch.zeros_like(X).mT):
            loss = (torch.ones_like(X, requires_grad=True) * saved).sum()
            write(kernel, saved)
            assert (saved == 4).all()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@pytest.mark.parametrize("write", [write for _, write in WRITERS.values()], ids=WRITERS)
def test_an_inference_tensor_is_written_and_a_view_that_cannot_be_is_refused(write):
    with torch.inference_mode():
        write(None, out := torch.zeros_like(X))
    assert (out == 4).all()
    for view in (torch.zeros(1).expand_as(X), torch.zeros_like(X, dtype=torch.cfloat).conj().imag):
        with pytest.raises(kp.OperandError, match="out must be writable"):
            write(None, view)
