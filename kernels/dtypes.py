"""The four element types, and their values on the host."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
UNIT_ROUNDOFF = {"float32": 2**-24, "float64": 2**-53, "float16": 2**-11, "bfloat16": 2**-8}
DEFAULT_MAX_ERROR = {"float32": 2e-5, "float64": 1e-12, "float16": 1e-3, "bfloat16": 8e-3}


def spelled(dtype: Any) -> str:
    """The name of a dtype given as a string, or as NumPy's, CuPy's or torch's object."""
    if isinstance(dtype, type):
        return dtype.__name__
    return str(dtype).removeprefix("torch.")


def accumulator(dtype: str) -> str:
    """The type in which sums of `dtype` are kept."""
    return "float64" if dtype == "float64" else "float32"


def sum_error(dtype: str, terms: float, amplification: float = 1.0) -> float:
    """Relative L2 error of a running sum of `terms` products, rounded to `dtype` at the end.

    Rounding errors add as a random walk. The factors leave a margin over random data.
    """
    walk = 0.45 * math.sqrt(terms + 16) * amplification
    return UNIT_ROUNDOFF[accumulator(dtype)] * walk + 0.6 * UNIT_ROUNDOFF[dtype]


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
