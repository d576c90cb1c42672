"""The activations, as references written for clarity."""

import math
from collections.abc import Callable
from typing import Any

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


class GraphActivation(str):
    """One that only a graph's float32 layers on the CPU fuse: `gelu_tanh`, `sigmoid`, or
    `leaky_relu` and its slope, as in `leaky_relu 0.1`."""


def activate(values: Values, activation: str | None) -> Values:
    return _FUNCTIONS[activation](values)


def activate_tensor(tensor: Any, activation: str) -> Any:
    """With PyTorch's own function, which may overwrite the tensor."""
    from torch.nn import functional

    name, *slope = activation.split()
    if name.startswith("gelu"):
        return functional.gelu(tensor, approximate="none" if name == "gelu" else "tanh")
    if name == "sigmoid":
        return tensor.sigmoid_()
    return getattr(functional, name)(tensor, *map(float, slope), inplace=True)
