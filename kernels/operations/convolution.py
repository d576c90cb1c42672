"""What 2-D, 3-D and transposed convolutions have in common."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..activations import activate
from ..dtypes import ITEMSIZE, widen
from ..plans import Plan
from ..problems import Shape, Values
from .operation import shape_text
from .projection import Projection, random_signs

if TYPE_CHECKING:
    from .conv2d.problem import Conv2d
    from .conv3d.problem import Conv3d
    from .conv_transpose2d.problem import ConvTranspose2d

Convolution: TypeAlias = "Conv2d | Conv3d"
AnyConvolution: TypeAlias = "Convolution | ConvTranspose2d"


class ConvolutionPlan(Plan):
    """As for `conv2d`, a second positional argument is `out`."""

    def __call__(self, x: Any, out: Any = None, *, residual: Any = None) -> Any:  # type: ignore[override]
        return super().__call__(x, residual, out=out)


def is_channels_last(problem: Convolution) -> bool:
    return problem.result.order is not None


def convolved_shape(problem: Convolution) -> Shape:
    """Of the convolution itself, before any pooling. A residual has this shape."""
    return problem.operands[-1].shape


def convolution_reference(
    problem: Convolution,
    x: Values,
    weight: Values,
    bias: Values | None = None,
    activation: str | None = None,
    residual: Values | None = None,
) -> Values:
    """The convolution in float64, as one matrix product for each filter tap. It does not pool.

    `weight` may hold any number of filters for each group.
    """
    n, _, *extents = convolved_shape(problem)
    k, group_channels, *filter_shape = weight.shape
    groups, places = problem.groups, math.prod(extents)
    padded = np.pad(widen(np.ascontiguousarray(x)), ((0, 0), (0, 0), *problem.padding))
    filters = widen(weight).reshape(groups, k // groups, group_channels, *filter_shape)
    y = np.zeros((n, groups, k // groups, places))
    for tap in np.ndindex(*filter_shape):
        axes = zip(tap, problem.dilation, problem.stride, extents, strict=True)
        window: Any = (slice(i * gap, i * gap + size * step, step) for i, gap, step, size in axes)
        values = padded[..., *window].reshape(n, groups, group_channels, places)
        tap_weights = np.ascontiguousarray(filters[..., *tap])
        y += tap_weights * values if group_channels == 1 else tap_weights @ values
    if bias is not None:
        y += widen(bias).reshape(groups, -1, 1)
    result: Values = y.reshape(n, k, *extents)
    if residual is not None:
        result += widen(residual)
    return activate(result, activation)


def convolution_projection(
    problem: Convolution, x: Values, weight: Values, bias: Values
) -> Projection:
    groups, width = problem.groups, problem.weight[0] // problem.groups
    signs = random_signs(width).T
    filters, offsets = (
        (signs @ widen(array).reshape(groups, width, -1)).reshape(-1, *array.shape[1:])
        for array in (weight, bias)
    )
    project = functools.partial(project_channels, signs, groups)
    fewer = dataclasses.replace(problem, weight=filters.shape)
    return Projection(convolution_reference(fewer, x, filters, offsets), project, width)


def project_channels(signs: Values, groups: int, y: Values) -> Values:
    """For each row of `signs`, a signed sum of each group's channels."""
    n, _, *image = y.shape
    if (width := signs.shape[1]) == 1:
        return np.asarray(y * signs[0, 0])
    return np.asarray(signs @ y.reshape(n, groups, width, -1)).reshape(n, -1, *image)


def geometry_words(problem: AnyConvolution) -> list[str]:
    """The part of a label that gives the shapes, and whatever else is not at its default."""
    words = [shape_text(problem.input), "*", shape_text(problem.weight)]
    for name, values, default in (
        ("stride", problem.stride, 1),
        ("pad", [side for sides in problem.padding for side in sides], 0),
        ("dilation", problem.dilation, 1),
        ("groups", (problem.groups,), 1),
    ):
        if set(values) != {default}:
            words += [name, ",".join(map(str, values[:1] if len(set(values)) == 1 else values))]
    return words


def largest_bytes(problem: Convolution) -> int:
    """Some kernels make a padded copy of the input."""
    n, c, *extents = problem.input
    padded = (extent + sum(p) for extent, p in zip(extents, problem.padding, strict=True))
    return max(problem.nbytes, n * c * math.prod(padded) * ITEMSIZE[problem.dtype])


def layer(problem: AnyConvolution) -> str:
    geometry = (problem.stride, problem.padding, problem.dilation, problem.groups)
    return repr((problem.input[1:], problem.weight, *geometry))
