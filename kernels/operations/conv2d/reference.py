"""The convolution in float64, with its pooling."""

from ...problems import Values
from ..convolution import convolution_projection, convolution_reference
from ..projection import Projection
from .problem import Conv2d


def conv2d_reference(
    problem: Conv2d,
    x: Values,
    weight: Values,
    bias: Values | None = None,
    activation: str | None = None,
    residual: Values | None = None,
) -> Values:
    result = convolution_reference(problem, x, weight, bias, activation, residual)
    return max_pool(result) if problem.max_pool else result


def max_pool(y: Values) -> Values:
    n, k, height, width = y.shape
    whole = y[:, :, : height // 2 * 2, : width // 2 * 2]
    pooled: Values = whole.reshape(n, k, height // 2, 2, width // 2, 2).max(axis=(3, 5))
    return pooled


def conv2d_projection(problem: Conv2d, x: Values, weight: Values, bias: Values) -> Projection:
    if problem.max_pool:  # Not linear, so there is no short cut.
        return Projection(conv2d_reference(problem, x, weight, bias))
    return convolution_projection(problem, x, weight, bias)
