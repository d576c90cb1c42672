"""Times a plan on the GPU alone, with operands that come from memory and not from L2."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import driver
from .arrays import GpuArray, empty, zeros
from .costs import ceil_div
from .programs import Long, Program

# Few enough that even a plan of a dozen launches fits in the driver's queue.
_CALLS_PER_BURST = 64
_FIRST_NS_PER_CALL = 200_000
_LONGEST_WAIT_NS = 50_000_000


class Delay(NamedTuple):
    duration: Long


_WAIT = Program("elementwise.cu", "Wait", (Delay,), threads=1)


def _clone(array: GpuArray | None) -> GpuArray | None:
    if array is None:
        return None
    low, high = array.bounds()
    memory = empty(((high - low) // array.itemsize,), array.dtype)
    driver.transfer(memory.address, low, high - low, "DeviceToDevice")
    return memory.view(array.axes(), array.address - low)


class EventStopwatch:
    """Calls are made in bursts, each between two events.

    Before a burst, L2 is overwritten and a kernel holds up the stream until the host has queued
    all of it, so the events see no launch overhead. Within a burst, the operands rotate through
    copies that fill L2 twice, or that are each used once. A plan's own weights may stay in L2.
    """

    def __init__(self, plan: Callable[..., Any], operands: Sequence[GpuArray | None]) -> None:
        flushed = 2 * driver.describe(driver.ordinal()).limits["l2_bytes"]
        nbytes = sum(operand.nbytes for operand in operands if operand is not None)
        copies = min(_CALLS_PER_BURST, ceil_div(flushed, max(1, nbytes)))
        clones = [[_clone(operand) for operand in operands] for _ in range(copies - 1)]
        self._plan = plan
        self._operands = itertools.cycle([list(operands), *clones])
        self._flushed = flushed
        self._ns_per_call = _FIRST_NS_PER_CALL
        _WAIT.load()

    def __call__(self, calls: int) -> float:
        bursts = [min(_CALLS_PER_BURST, calls - done) for done in range(0, calls, _CALLS_PER_BURST)]
        return sum(self._burst_ms(burst) for burst in bursts) / calls

    def _burst_ms(self, calls: int) -> float:
        cuda, stream = driver.cupy().cuda, driver.stream()
        while True:
            wait = min(self._ns_per_call * (calls + 1), _LONGEST_WAIT_NS)
            with driver.attempt("time a kernel"):
                start, stop = cuda.Event(), cuda.Event()
                zeros((self._flushed // 4,), "float32")
                began = time.perf_counter_ns()
                _WAIT.launch(1, Delay(wait))
                start.record(stream)
                for operands in itertools.islice(self._operands, calls):
                    self._plan(*operands)
                stop.record(stream)
                in_time = not start.done
                queued = (time.perf_counter_ns() - began) // (calls + 1)
                stop.synchronize()
                self._ns_per_call = 2 * (queued if in_time else max(queued, self._ns_per_call))
                # No wait is long enough for a plan that overflows the queue, which it keeps full.
                if in_time or wait == _LONGEST_WAIT_NS:
                    return float(cuda.get_elapsed_time(start, stop))
