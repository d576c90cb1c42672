"""The convolution in float64, written for clarity."""

import dataclasses

import numpy as np

from ...activations import activate
from ...dtypes import widen
from ...problems import Values
from ..projection import Projection, random_signs
from .problem import Conv2d


def conv2d_reference(
    problem: Conv2d,
    x: Values,
    weight: Values,
    bias: Values | None = None,
    activation: str | None = None,
    residual: Values | None = None,
) -> Values:
    """The convolution as one matrix product for each filter tap.

    `weight` may hold any number of filters for each group.
    """
    n, _, height, width = problem.unpooled
    k, group_channels, r, s = weight.shape
    groups = problem.groups
    (stride_h, stride_w), (dilation_h, dilation_w) = problem.stride, problem.dilation
    padded = np.pad(widen(np.ascontiguousarray(x)), ((0, 0), (0, 0), *problem.padding))
    filters = widen(weight).reshape(groups, k // groups, group_channels, r, s)
    y = np.zeros((n, groups, k // groups, height * width))
    for i, j in np.ndindex(r, s):
        taps = padded[:, :, i * dilation_h :: stride_h, j * dilation_w :: stride_w]
        taps = taps[:, :, :height, :width].reshape(n, groups, group_channels, height * width)
        tap_weights = np.ascontiguousarray(filters[..., i, j])
        y += tap_weights * taps if group_channels == 1 else tap_weights @ taps
    result: Values = y.reshape(n, k, height, width)
    if bias is not None:
        result += widen(bias)[:, None, None]
    if residual is not None:
        result += widen(residual)
    result = activate(result, activation)
    return max_pool(result) if problem.max_pool else result


def max_pool(y: Values) -> Values:
    n, k, height, width = y.shape
    whole = y[:, :, : height // 2 * 2, : width // 2 * 2]
    pooled: Values = whole.reshape(n, k, height // 2, 2, width // 2, 2).max(axis=(3, 5))
    return pooled


def conv2d_projection(problem: Conv2d, x: Values, weight: Values, bias: Values) -> Projection:
    if problem.max_pool:  # Not linear, so there is no short cut.
        return Projection(conv2d_reference(problem, x, weight, bias))
    groups, width = problem.groups, problem.weight[0] // problem.groups
    signs = random_signs(width).T
    filters, offsets = (
        (signs @ widen(array).reshape(groups, width, -1)).reshape(-1, *array.shape[1:])
        for array in (weight, bias)
    )

    def project(y: Values) -> Values:
        if width == 1:
            return np.asarray(y * signs[0, 0])
        n, _, *image = y.shape
        return np.asarray(signs @ y.reshape(n, groups, width, -1)).reshape(n, -1, *image)

    fewer = dataclasses.replace(problem, weight=filters.shape)
    return Projection(conv2d_reference(fewer, x, filters, offsets), project, width)
