"""What cuDNN's own choice of algorithm can do to its error and its speed.

torch cannot keep it from Winograd, which it has for undilated 3x3 and 5x5 filters of stride 1, in
float32 and float16. It transforms both in float32.
"""

from collections.abc import Sequence

from ..winograd import transform
from .cublas import vendor_error

# What is allowed for its FFT algorithms, and its Winograd on 3x3 filters, in float32 arithmetic.
_FAST_ALGORITHM_ERROR = 1.5e-5
# Its Winograd on 5x5 filters has been reported to err by 4e-3, with or without TF32.
_WINOGRAD_5X5_ERROR = 1e-2
_WINOGRAD_SAVING = 2.25  # In multiplications, by F(2x2, 3x3).


def winograd_size(
    dtype: str, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> int:
    """3 or 5 where it may choose Winograd, and else 0. A volume's filter may be one plane thick."""
    sides = [size for size in taps if size > 1]
    plain = all(step == 1 for step in (*stride[-2:], *dilation[-2:]))
    takes = plain and dtype in ("float32", "float16") and sides in ([3, 3], [5, 5])
    return sides[0] if takes else 0


def error(dtype: str, terms: int, tf32: bool, winograd: int) -> float:
    """A bound for every algorithm that it may choose. `winograd` is the `winograd_size`."""
    direct = vendor_error(dtype, terms, tf32)
    if dtype == "float64":
        return 10 * direct
    if winograd == 5:
        return max(direct, _WINOGRAD_5X5_ERROR)
    if winograd == 3 and tf32:  # F(4x4, 3x3) amplifies what TF32 rounds away.
        return direct * transform(4, 3).amplification ** 2
    return max(direct, _FAST_ALGORITHM_ERROR)


def flops(direct: float, unit: str, winograd: int) -> float:
    """Without tensor cores it is taken to use Winograd, so that ours gets no lead for that."""
    return direct / _WINOGRAD_SAVING if winograd == 3 and unit == "float32" else direct
