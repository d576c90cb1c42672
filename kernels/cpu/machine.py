"""A processor's geometry and nominal speed, from its description alone."""

from ..devices import Device
from ..dtypes import ITEMSIZE, accumulator

# Bytes in a vector, and vector registers; native/core/simd.h holds the same table.
INSTRUCTION_SETS = {"avx512": (64, 32), "avx2": (32, 16), "sse2": (16, 16), "neon": (16, 32)}

MR = 6
CACHE_LINE = 64

# One nominal core. Estimates rank kernels where nothing has been measured; they are not timings.
_CYCLES_PER_MS = 3e6
_CALL_MS = 0.002
_L2_BYTES = 1 << 20
_L3_BYTES = 16 << 20


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


class Machine:
    """A device as seen by the kernels that compute in one dtype."""

    def __init__(self, device: Device, dtype: str) -> None:
        vector_bytes, self.registers = INSTRUCTION_SETS[device.isa]
        self.threads = device.threads
        self.itemsize = ITEMSIZE[accumulator(dtype)]
        self.lanes = vector_bytes // self.itemsize
        self.nr = self.registers // 8 * self.lanes

    def padded(self, columns: int) -> int:
        return round_up(columns, self.lanes)

    def block_bytes(self, elements: int) -> int:
        """The most that an array takes in scratch, with padding to an odd number of lines."""
        return elements * self.itemsize + 2 * CACHE_LINE

    def product_cycles(self, rows: float, columns: int, depth: int, slices: int = 1) -> float:
        """Two vector multiply-adds a cycle, and a cost for each vector of sums that is stored."""
        vectors = ceil_div(columns, self.lanes)
        return rows * vectors * (depth * (0.5 if vectors > 1 else 0.7) + 3 * slices)

    def stream_cycles(self, nbytes: float, footprint: float) -> float:
        """To read `nbytes` of data from the cache level that `footprint` bytes fit in."""
        if footprint <= _L2_BYTES:
            return nbytes / 32
        return nbytes / (16 if footprint <= _L3_BYTES else 7)

    def weight_cycles(self, nbytes: float, passes: int, footprint: float) -> float:
        """To read weights so many times. Inside a network the first time is from memory."""
        return nbytes / 7 + self.stream_cycles((passes - 1) * nbytes, footprint)

    def to_ms(self, cycles: float, tasks: int | None = None) -> float:
        """The time for `cycles` of work that divides into so many equal tasks."""
        share = ceil_div(tasks, self.threads) / tasks if tasks else 1 / self.threads
        return _CALL_MS + cycles * share / _CYCLES_PER_MS
