"""Strassen's sums mix rows, columns and terms, and large data must not drown small data."""

import numpy as np
import pytest

import kernelpick as kp
from kernelpick.kernels import registry

KERNEL = "cpu.strassen.constant"
PROBLEM = kp.Matmul(301, 200, 900, constant_b=True)


@pytest.fixture
def operands():
    rng = np.random.default_rng(0)
    shapes = (PROBLEM.m, PROBLEM.k), (PROBLEM.k, PROBLEM.n)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def product(a, b):
    return kp.plan(PROBLEM, weight=b, kernel=KERNEL)(a).reshape(len(a), -1)


def assert_right_along(axis, a, b):
    expected = a.astype(np.float64) @ b
    errors = np.linalg.norm(product(a, b) - expected, axis=axis)
    bound = registry.kernel(KERNEL).error(PROBLEM)
    np.testing.assert_array_less(errors, bound * np.linalg.norm(expected, axis=axis) + 1e-300)


def unlike(count, most):
    return np.random.default_rng(1).permutation(np.logspace(-most, most, count, dtype=np.float32))


def test_rows_of_any_size_and_of_zeros(operands):
    a, b = operands
    a *= unlike(len(a), 30)[:, None]
    a[6] = 0
    assert_right_along(1, a, b)


def test_columns_of_any_size_and_of_zeros(operands):
    a, b = operands
    b *= unlike(b.shape[1], 12)
    b[:, 7] = 0
    assert_right_along(0, a, b)


def test_large_terms_with_small_weights(operands):
    a, b = operands
    sizes = unlike(len(b), 12)
    b /= sizes[:, None]
    b[3] = 0
    assert_right_along(1, a * sizes, b)


@pytest.mark.parametrize("value", [0.1, 0.7, 1.9])
def test_equal_terms(operands, value):
    a, b = operands
    a[:], b[:] = np.linspace(value, 2 * value, len(a))[:, None], np.linspace(1, 2, b.shape[1])
    assert_right_along(None, a, b)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_no_other(operands, value):
    a, b = operands
    clean = product(a, b)
    a[10, 500] = value
    spoilt = product(a, b)
    assert np.isnan(spoilt[10]).all()
    np.testing.assert_allclose(np.delete(spoilt, 10, 0), np.delete(clean, 10, 0), atol=1e-3)
