"""The weights that a plan keeps on the GPU: shared between sizes, and safe on any stream."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, NamedTuple

from ..errors import OperandError
from ..kernel import Array, Runner
from . import driver
from .arrays import GpuArray
from .elementwise import dense_copy

_PER_THREAD_STREAM = 2  # CUDA's one handle for the default stream of whichever thread uses it.

# The runners of dropped plans, each with events that follow its last calls on other streams.
_RETIRED: list[tuple[Runner, list[Any]]] = []


def _identity(stream: Any) -> Hashable:
    return (stream.ptr, threading.get_ident()) if stream.ptr == _PER_THREAD_STREAM else stream.ptr


@dataclasses.dataclass(eq=False)
class _Form:
    """Owns a shared array, so that a weak mapping holds it for as long as any view of it lives."""

    array: GpuArray


class Weights(NamedTuple):
    """The caller's weights, and the `Constants.shared` of their transformed forms."""

    array: GpuArray
    shared: MutableMapping[Hashable, Any] | None = None

    def formed(self, form: Hashable, transform: Callable[[GpuArray], GpuArray]) -> GpuArray:
        """A transformed copy. `form` must name all that it depends on besides the weights.

        Only plans that are made on one stream share, as `on_any_stream` takes that stream for the
        weights' own. What is made during a capture holds nothing until the graph runs.
        """
        stream = driver.stream()
        if self.shared is None or driver.capturing(stream):
            return transform(self.array)
        key = (self.array.gpu, _identity(stream), form)
        if (held := self.shared.get(key)) is None:
            held = self.shared[key] = _Form(transform(self.array))
        return dataclasses.replace(held.array, owner=held)

    def dense(self, layout: str = "nchw") -> GpuArray:
        return self.formed(("dense", layout), lambda weight: dense_copy(weight, layout))


def on_any_stream(run: Runner) -> Runner:
    """For a runner whose weights have just been queued on the current stream.

    A call on another stream must wait for them. And they must outlast that call: once they are
    freed, the pool hands them to work on their own stream, which waits for no other.
    """
    gpu, home = driver.ordinal(), driver.stream()
    own, made = _identity(home), None
    if not driver.capturing(home):
        _release_retired()
        made = _recorded(home)
    last_calls: dict[Hashable, Any] = {}

    def ordered(*arrays: Array) -> Array:
        if arrays[-1].gpu != gpu:
            rule = f"the operands are on GPU {arrays[-1].gpu}, and the plan's weights on GPU {gpu}"
            raise OperandError(f"cannot run the plan: {rule}")
        stream = driver.stream()
        # A graph cannot depend on work from before its capture.
        if driver.capturing(stream):
            return run(*arrays)
        if _RETIRED:
            _release_retired()
        if (identity := _identity(stream)) == own:
            return run(*arrays)
        if made is not None:
            with driver.attempt("wait for the plan's weights"):
                stream.wait_event(made)
        try:
            return run(*arrays)
        finally:
            last_calls[identity] = _recorded(stream, last_calls.get(identity))

    weakref.finalize(ordered, _retire, run, last_calls, home).atexit = False
    return ordered


def _recorded(stream: Any, event: Any = None) -> Any:
    with driver.attempt("record an event"):
        event = event or driver.cupy().cuda.Event(disable_timing=True)
        event.record(stream)
    return event


def _retire(run: Runner, last_calls: dict[Hashable, Any], home: Any) -> None:
    """Makes no call to CUDA, since the collector may run it in the middle of a capture.

    `home` is held until now so that no new stream gets its handle.
    """
    if last_calls:
        _RETIRED.append((run, list(last_calls.values())))


def _release_retired() -> None:
    for _ in range(len(_RETIRED)):
        try:
            run, events = _RETIRED.pop(0)
        except IndexError:  # Another thread has taken the rest.
            return
        with driver.attempt("query an event"):
            if not all(event.done for event in events):
                _RETIRED.append((run, events))
