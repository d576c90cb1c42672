"""The element types that native/numbers.h lists, and their values on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native

# NumPy has no bfloat16. A one-field record holds its bits, and cannot pass for integers.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)], align=True)

STORAGE: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}
NAMES = {storage: name for name, storage in STORAGE.items()}
ITEMSIZE = {name: storage.itemsize for name, storage in STORAGE.items()}
_TRAITS = {dtype.name: dtype for dtype in _native.dtypes()}
UNIT_ROUNDOFF = {name: dtype.unit_roundoff for name, dtype in _TRAITS.items()}
DEFAULT_MAX_ERROR = {name: dtype.default_max_error for name, dtype in _TRAITS.items()}


def spelled(dtype: Any) -> str:
    """The name of a dtype given as a string, or as NumPy's, CuPy's or torch's object."""
    if isinstance(dtype, type):
        return dtype.__name__
    return str(dtype).removeprefix("torch.")


def accumulator(dtype: str) -> str:
    """The type in which sums of `dtype` are kept."""
    return _TRAITS[dtype].accumulator


def varied_sum_error(dtype: str, terms: float, amplification: float = 1.0) -> float:
    """Relative L2 error of a running sum of `terms` products whose roundings are independent."""
    return _native.varied_sum_error(dtype, terms, amplification)


def widen(array: NDArray[Any], dtype: str = "float64") -> NDArray[Any]:
    """The values of `array` as float32 or float64, copied only if the type changes."""
    if array.dtype == BFLOAT16:
        array = (array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype(dtype, copy=False)


def narrow(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    """`array` rounded to nearest-even in `dtype`, in the same memory order."""
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return array.astype(dtype, copy=False)
        bits = array.astype(np.float32).view(np.uint32)
    nan = np.isnan(array)
    bits += 0x7FFF + ((bits >> 16) & 1)
    bits >>= 16
    bits[nan] = 0x7FC0
    return bits.astype(np.uint16).view(BFLOAT16)
