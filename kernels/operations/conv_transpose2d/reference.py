"""The transposed convolution in float64."""

import dataclasses
import functools

import numpy as np

from ...activations import activate
from ...dtypes import widen
from ...problems import Values
from ..convolution import project_channels
from ..projection import Projection, random_signs
from .problem import ConvTranspose2d


def transposed_reference(
    problem: ConvTranspose2d,
    x: Values,
    weight: Values,
    bias: Values | None = None,
    activation: str | None = None,
    residual: Values | None = None,
) -> Values:
    """Each tap's matrix product is added into the uncropped result."""
    (n, c, *extents), (_, k, *outputs), groups = problem.input, problem.output, problem.groups
    values = widen(np.ascontiguousarray(x)).reshape(n, groups, c // groups, extents[0] * extents[1])
    filters = widen(weight).reshape(groups, c // groups, *problem.weight[1:]).swapaxes(1, 2)
    uncropped = [size + sum(sides) for size, sides in zip(outputs, problem.padding, strict=True)]
    whole = np.zeros((n, k, *uncropped))
    for tap in np.ndindex(*problem.weight[2:]):
        axes = zip(tap, problem.dilation, problem.stride, extents, strict=True)
        rows, columns = (slice(i * gap, i * gap + size * step, step) for i, gap, step, size in axes)
        products = np.ascontiguousarray(filters[..., *tap]) @ values
        whole[..., rows, columns] += products.reshape(n, k, *extents)
    (top, _), (left, _) = problem.padding
    result: Values = np.ascontiguousarray(whole[..., top:, left:][..., : outputs[0], : outputs[1]])
    if bias is not None:
        result += widen(bias).reshape(k, 1, 1)
    if residual is not None:
        result += widen(residual)
    return activate(result, activation)


def transposed_projection(
    problem: ConvTranspose2d, x: Values, weight: Values, bias: Values
) -> Projection:
    """A few signed sums of each group's output channels."""
    (c, width, r, s), groups = problem.weight, problem.groups
    signs = random_signs(width).T
    filters = (signs @ widen(weight).reshape(c, width, -1)).reshape(c, -1, r, s)
    offsets = (signs @ widen(bias).reshape(groups, width, 1)).reshape(-1)
    project = functools.partial(project_channels, signs, groups)
    fewer = dataclasses.replace(problem, weight=filters.shape)
    return Projection(transposed_reference(fewer, x, filters, offsets), project, width)
