"""The matrix product in float64, written for clarity."""

from ...activations import activate
from ...dtypes import widen
from ...problems import Values


def matmul_reference(
    a: Values, b: Values, bias: Values | None = None, activation: str | None = None
) -> Values:
    c = widen(a) @ widen(b)
    return activate(c if bias is None else c + widen(bias), activation)
