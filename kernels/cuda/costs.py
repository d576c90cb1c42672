"""The analytic estimates that rank kernels on a GPU for which no model has been trained.

They are rooflines over published peaks. The shares below are assumptions, not measurements, and
favour the vendor's libraries wherever ours do the same arithmetic.
"""

from ..devices import Device
from . import gpus

LAUNCH_MS = 0.003
MEMORY_SHARE = 0.8
VENDOR_SHARE = 0.85


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def pass_ms(device: Device, nbytes: float) -> float:
    """One launch that is bound by the bytes it reads and writes."""
    return LAUNCH_MS + 1000 * nbytes / (MEMORY_SHARE * device.limits["bytes_per_second"])


def roofline_ms(device: Device, flops: float, unit: str, share: float, nbytes: float) -> float:
    """One launch of ours that attains `share` of what its instructions can on `unit`."""
    return _launch_ms(device, flops, unit, share * gpus.within_reach(device, unit), nbytes)


def vendor_ms(device: Device, flops: float, unit: str, nbytes: float) -> float:
    """One launch of a vendor's library, which has every instruction of the GPU."""
    return _launch_ms(device, flops, unit, VENDOR_SHARE, nbytes)


def _launch_ms(device: Device, flops: float, unit: str, share: float, nbytes: float) -> float:
    """It attains `share` of the peak of `unit`, unless memory holds it back."""
    arithmetic = LAUNCH_MS + flops / (share * gpus.flops_per_ms(device, unit))
    return max(arithmetic, pass_ms(device, nbytes))


def whole_waves(device: Device, blocks: int) -> int:
    """The blocks that are paid for: a last wave costs the same however few it holds."""
    return round_up(blocks, device.threads)
