"""Brings queries, keys, values and masks of any rank to the four axes that a problem has."""

import importlib
import math
from typing import Any, NamedTuple

import numpy as np

from ...backend import Backend
from ...dtypes import STORAGE, narrow
from ...errors import OperandError
from ...kernel import Array
from ...problems import Shape


class Stacking(NamedTuple):
    """PyTorch's rules: the axis before the tokens is the heads', and those before it broadcast."""

    leading: Shape
    heads: int
    key_heads: int

    @classmethod
    def of(cls, q: Shape, k: Shape, v: Shape) -> "Stacking":
        failed = f"cannot run attention with q, k and v of shapes {q}, {k} and {v}"
        if min(map(len, (q, k, v))) < 2:
            raise OperandError(f"{failed}: each needs at least two axes")
        try:
            leading = np.broadcast_shapes(q[:-3], k[:-3], v[:-3])
            (key_heads,) = np.broadcast_shapes(k[-3:-2], v[-3:-2], (1,))
        except ValueError:
            raise OperandError(f"{failed}: their leading axes do not broadcast") from None
        heads = math.prod(q[-3:-2])
        return cls(leading, key_heads if heads == 1 else heads, key_heads)

    def four_axes(self, shape: Shape, heads: int) -> Shape:
        return math.prod(self.leading), heads, *shape[-2:]


def with_four_axes(
    backend: Backend, q: Array, k: Array, v: Array, mask: Any, dtype: str
) -> tuple[Shape, tuple[Array, ...]]:
    """The shape of the result that a caller expects, and the inputs of a plan."""
    if mask is not None:
        mask = backend.borrow(additive(mask, dtype), "mask")
    if q.ndim == k.ndim == v.ndim == 4:
        same_batch = q.shape[0] == k.shape[0] == v.shape[0]
        if same_batch and q.shape[1] >= k.shape[1] == v.shape[1]:
            return (*q.shape[:3], v.shape[3]), (q, k, v, mask)
    stacking = Stacking.of(q.shape, k.shape, v.shape)
    leading, heads, key_heads = stacking

    def stacked(array: Array, heads: int) -> Array:
        whole = backend.broadcast(array, (*leading, heads, *array.shape[-2:]))
        return whole.reshape(stacking.four_axes(array.shape, heads))

    rows = (*leading, heads, q.shape[-2])[1 - max(q.ndim, k.ndim, v.ndim) :]
    if mask is not None:
        check_mask(mask.shape, (*rows, k.shape[-2]))
        if mask.ndim > 3:
            mask = stacked(mask, mask.shape[-3])
    inputs = stacked(q, heads), stacked(k, key_heads), stacked(v, key_heads), mask
    return (*rows, v.shape[-1]), inputs


def layout_of(shape: Shape, strides: Shape) -> str:
    """Of queries with four axes."""
    return "blhd" if min(shape[1:3]) > 1 and 0 < strides[1] < strides[2] else "bhld"


def check_mask(shape: Shape, scores: Shape) -> None:
    trailing = zip(reversed(shape), reversed(scores), strict=False)
    if len(shape) > len(scores) or any(size not in (1, whole) for size, whole in trailing):
        rule = f"mask has shape {shape}, but must broadcast to {scores}"
        raise OperandError(f"cannot run attention: {rule}")


def additive(mask: Any, dtype: str) -> Any:
    """A boolean mask, true where a key is seen, as one that is added. Others stay as they are."""
    if not _is_boolean(getattr(mask, "dtype", None)):
        return mask
    if dtype not in STORAGE:  # The problem's own check names that cause.
        dtype = "float32"
    is_tensor = hasattr(mask, "masked_fill")
    # An axis that only repeats is not copied out.
    strides = mask.stride() if is_tensor else mask.strides
    mask = mask[(*(slice(None if stride else 1) for stride in strides), ...)]
    if is_tensor:
        wanted = getattr(importlib.import_module("torch"), dtype)
        return mask.new_full(mask.shape, -math.inf, dtype=wanted).masked_fill_(mask, 0)
    values = np.where(mask, np.float32(0), np.float32(-np.inf))  # CuPy answers for its own arrays.
    return narrow(values, dtype) if isinstance(values, np.ndarray) else values.astype(dtype)


def _is_boolean(dtype: Any) -> bool:
    return dtype.kind == "b" if isinstance(dtype, np.dtype) else str(dtype) == "torch.bool"
