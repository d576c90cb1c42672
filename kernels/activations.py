"""The activations, as references written for clarity."""

import math
from collections.abc import Callable

import numpy as np

from .problems import Values

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_FUNCTIONS: dict[str | None, Callable[[Values], Values]] = {
    None: lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "relu6": lambda v: np.clip(v, 0, 6),
    "silu": lambda v: v * np.exp(-np.logaddexp(0, -v)),
    "gelu": lambda v: v * _erfc(-v / math.sqrt(2)) / 2,
    "hardswish": lambda v: v * np.clip(v + 3, 0, 6) / 6,
}


def activate(values: Values, activation: str | None) -> Values:
    return _FUNCTIONS[activation](values)
