"""GPU descriptions, and the peak rates that follow from them."""

from collections.abc import Mapping

from ..devices import Device, device_name
from ..errors import DataError

OLDEST = 75
"""Turing, the first with ldmatrix."""

MAX_BLOCKS = 2**31 - 1

LIMITS = (
    "shared_bytes",  # The most that one block can ask for.
    "blocks",  # Along a grid's first axis.
    "l2_bytes",
    "memory_bytes",
    "clock_khz",
    "bytes_per_second",
)

# Dense multiply-adds of one multiprocessor in one cycle, with float32 sums on the tensor cores.
# float64 is on the tensor cores where they take it. A GPU that is not listed takes the figures of
# the newest one here that is not newer than itself.
_PER_CYCLE: Mapping[int, Mapping[str, int]] = {
    75: {"float32": 64, "float64": 2, "half": 512, "tf32": 0},
    80: {"float32": 64, "float64": 64, "half": 1024, "tf32": 512},
    86: {"float32": 128, "float64": 2, "half": 512, "tf32": 256},
    90: {"float32": 128, "float64": 128, "half": 2048, "tf32": 1024},
    100: {"float32": 128, "float64": 64, "half": 4096, "tf32": 2048},
    103: {"float32": 128, "float64": 2, "half": 4096, "tf32": 2048},
    120: {"float32": 128, "float64": 2, "half": 512, "tf32": 256},
}

# The share of those peaks that is open to our kernels. They multiply float64 without tensor cores,
# and the rest with `mma.sync`, while the peaks from Hopper on need newer instructions. On sm_100
# and sm_103, `mma.sync` is assumed to do as much in a cycle as on sm_80.
_WITHIN_REACH: Mapping[int, Mapping[str, float]] = {
    80: {"float64": 0.5},
    90: {"float64": 0.5, "half": 0.62, "tf32": 0.62},
    100: {"half": 0.25, "tf32": 0.25},
    103: {"half": 0.25, "tf32": 0.25},
}


def describe(processor: str, capability: int, multiprocessors: int, *limits: int) -> Device:
    """`limits` are in the order of LIMITS."""
    named = dict(zip(LIMITS, limits, strict=True))
    isa = f"sm_{capability}"
    return Device(device_name(processor), "cuda", processor, isa, multiprocessors, named)


def _published(
    processor: str, capability: int, multiprocessors: int, *, kib: int, l2: int, gib: int,
    mhz: int, gb_s: int,
) -> Device:  # fmt: skip
    limits = (kib << 10, MAX_BLOCKS, l2 << 20, gib << 30, mhz * 1000, gb_s * 10**9)
    return describe(processor, capability, multiprocessors, *limits)


# From NVIDIA's specifications, under the names that the driver gives. Nothing here was measured.
DESCRIBED = (
    _published("Tesla T4", 75, 40, kib=64, l2=4, gib=16, mhz=1590, gb_s=320),
    _published("NVIDIA A100-SXM4-80GB", 80, 108, kib=163, l2=40, gib=80, mhz=1410, gb_s=2039),
    _published("NVIDIA L4", 89, 58, kib=99, l2=48, gib=24, mhz=2040, gb_s=300),
    _published("NVIDIA GeForce RTX 4090", 89, 128, kib=99, l2=72, gib=24, mhz=2520, gb_s=1008),
    _published("NVIDIA H100 80GB HBM3", 90, 132, kib=227, l2=50, gib=80, mhz=1980, gb_s=3350),
    _published("NVIDIA B200", 100, 148, kib=227, l2=126, gib=180, mhz=1965, gb_s=7700),
    _published("NVIDIA GeForce RTX 5090", 120, 170, kib=99, l2=96, gib=32, mhz=2407, gb_s=1792),
)


def check(device: Device) -> None:
    action = f"cannot use {device.name} as a CUDA device"
    number = device.isa.removeprefix("sm_")
    if number == device.isa or not number.isdecimal() or len(number) > 4 or int(number) < OLDEST:
        raise DataError(f"{action}: its isa is {device.isa!r:.40}, not sm_{OLDEST} or later")
    if device.threads < 1:
        raise DataError(f"{action}: threads must be its number of multiprocessors")
    for limit in LIMITS:
        if device.limits.get(limit, 0) < 1:
            raise DataError(f"{action}: its limits must include a positive {limit}")


def capability(device: Device) -> int:
    """The compute capability, as 90 for sm_90."""
    return int(device.isa[3:])


def _generation(device: Device) -> int:
    return max(known for known in _PER_CYCLE if known <= capability(device))


def flops_per_ms(device: Device, unit: str) -> float:
    """The peak of `unit`: float32 or float64 arithmetic, or tensor cores on half or tf32."""
    per_cycle: float = _PER_CYCLE[_generation(device)][unit]
    if unit in ("half", "tf32") and "GeForce" in device.processor:
        per_cycle /= 2  # Its tensor cores run at half rate when their sums are float32.
    return 2 * per_cycle * device.threads * device.limits["clock_khz"]


def within_reach(device: Device, unit: str) -> float:
    """The share of that peak that the instructions of our own kernels can attain."""
    return _WITHIN_REACH.get(_generation(device), {}).get(unit, 1.0)
