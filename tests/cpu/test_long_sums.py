"""Sums of equal terms, whose rounding errors all point one way."""

import math

import numpy as np
import pytest

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.dtypes import DEFAULT_MAX_ERROR

VALUES = np.array([0.1, 0.3, 1 / 3, 0.9, 0.7, 0.37, 0.55, 1.0])


def product_error(problem, **options):
    """Each pair of a row and a column has a term of its own. Of a kernel whose outputs are
    independent, this is the worst error of any of them."""
    rows, columns = (np.resize(VALUES, size).astype(problem.dtype) for size in problem.output[1:])
    a = np.broadcast_to(rows[:, None], (problem.m, problem.k))
    b = np.broadcast_to(columns, (problem.k, problem.n))
    exact = np.outer(rows.astype(np.longdouble), columns) * problem.k
    plan = kp.plan(problem, **options)
    wrong = plan(a, b) - exact
    if registry.kernel(plan.kernel).exact:
        return np.abs(wrong / exact).max()
    return np.linalg.norm(wrong) / np.linalg.norm(exact)


def convolution_error(problem, **options):
    """The worst of any pair of an image and a filter."""
    n, k, *_ = problem.output
    images, filters = (np.resize(VALUES, size).astype(problem.dtype) for size in (n, k))
    x = np.broadcast_to(images, problem.input[::-1]).T
    weight = np.broadcast_to(filters, problem.weight[::-1]).T
    exact = np.outer(images.astype(np.longdouble), filters)[:, :, None] * problem.depth
    wrong = kp.plan(problem, weight, **options)(x).reshape(n, k, -1) / exact - 1
    return math.sqrt((wrong**2).mean(axis=2).max())


ERROR_OF = {"matmul": product_error, "conv2d": convolution_error, "conv3d": convolution_error}


@pytest.mark.parametrize(
    "problem",
    [
        kp.Matmul(4, 4, 65536),
        kp.Matmul(4, 4, 65536, dtype="float64"),
        kp.Matmul(1, 300, 11008),
        kp.Matmul(12, 300, 11008),
        kp.Matmul(2, 9, 30000, trans_b=True),
        kp.Matmul(8, 8, 512),
        kp.Conv2d((4, 2048, 8, 8), (8, 2048, 3, 3), layout="nhwc"),
        kp.Conv2d((4, 256, 8, 8), (8, 256, 5, 5)),
        kp.Conv2d((4, 256, 8, 8), (8, 256, 7, 1)),
        kp.Conv2d((4, 512, 9, 9), (8, 256, 3, 3), 2, groups=2),
        kp.Conv2d((4, 8192, 2, 2), (8, 8192, 1, 1)),
        kp.Conv2d((4, 8, 63, 63), (8, 1, 61, 61), groups=8),
        kp.Conv3d((4, 512, 6, 6, 6), (8, 512, 3, 3, 3)),
        kp.Conv3d((4, 40, 6, 8, 8), (8, 40, 3, 3, 3)),
        kp.Conv3d((4, 256, 9, 9, 9), (8, 256, 3, 3, 3), 2),
        kp.Conv3d((4, 128, 6, 8, 8), (8, 128, 5, 5, 5)),
    ],
    ids=repr,
)
def test_every_kernel_keeps_to_its_bound(problem):
    for name in kp.candidates(problem, max_error=1):
        bound = registry.kernel(name).error(problem)
        assert ERROR_OF[problem.op](problem, kernel=name, max_error=1) <= bound, name


def test_the_vendors_still_take_long_sums():
    assert {"cpu.vendor.torch", "cpu.vendor.numpy"} <= set(kp.candidates(kp.Matmul(4, 4, 65536)))
    assert "cpu.vendor.onednn" in kp.candidates(kp.Conv2d((1, 2048, 7, 7), (512, 2048, 3, 3)))


@pytest.mark.parametrize(
    "problem",
    [
        kp.Matmul(1, 1, 20_000_000),
        kp.Matmul(1, 1, 20_000_000, dtype="float64"),
        kp.Conv2d((1, 4_000_000, 1, 1), (1, 4_000_000, 1, 1)),
    ],
    ids=repr,
)
def test_any_depth_runs_within_the_default_budget(problem):
    assert ERROR_OF[problem.op](problem) <= DEFAULT_MAX_ERROR[problem.dtype]


def test_a_tight_budget_and_no_workspace_leave_a_kernel():
    assert product_error(kp.Matmul(40, 40, 5000), max_error=1e-7, max_workspace=0) <= 1e-7
