"""Views between NumPy, torch and the storage dtypes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dtypes import BFLOAT16
from ..kernel import Runner


def with_spans(run: Runner, *spans: tuple[int, int]) -> Runner:
    """Gives the stopwatch the addresses and sizes of a runner's weights, as native runners do."""
    run.spans = spans  # type: ignore[attr-defined]
    return run


def from_torch(tensor: Any) -> NDArray[Any]:
    import torch

    tensor = tensor.detach().resolve_neg()
    brain = tensor.dtype == torch.bfloat16
    array: NDArray[Any] = (tensor.view(torch.int16) if brain else tensor).numpy()
    return array.view(BFLOAT16) if brain else array


def to_torch(array: NDArray[Any]) -> Any:
    """A view, or a copy of an array that torch cannot share: a read-only or reversed one."""
    import torch

    if min(array.strides, default=0) < 0 or math.gcd(*array.strides) % array.itemsize:
        # torch refuses such a stride even on an axis of size 1, where NumPy then picks a new one.
        array = array.squeeze().reshape(array.shape)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy(order="K")
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
