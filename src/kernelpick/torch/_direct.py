"""Runs a trace without entering TorchDynamo, which takes as long as a small network's layers."""

import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import eval_frame

from ._snapshot import Snapshot

# This reads TorchDynamo's private structures, so it keeps to the versions that it was tested with.
IS_SUPPORTED = (2, 12) <= torch.__version__ < (2, 15)
_PATIENCE_GROWTH = 8


class _Trace:
    """The code that TorchDynamo made for a function, and the guards under which it holds."""

    def __init__(self, entry: Any, scope: dict[str, Any]) -> None:
        self.guards, self.run = entry.guard_manager, types.FunctionType(entry.code, scope)
        self._snapshot: Snapshot | None = None
        # A snapshot takes milliseconds, so a model that keeps changing gets them ever more rarely.
        self._calls_to_wait, self._patience = 0, 1

    def applies(self, arguments: dict[str, Any], use_snapshot: bool) -> bool:
        if self.guards.cache_entry is None:  # TorchDynamo was reset, or has withdrawn the trace.
            self._snapshot = None
            return False
        if self._snapshot and use_snapshot:
            if not self._snapshot.remaining_guards.check(arguments):
                return False
            if self._snapshot.holds(arguments["model"]):
                return True
            self._snapshot, self._calls_to_wait = None, self._patience
            self._patience *= _PATIENCE_GROWTH
        if not self.guards.root.check(arguments):
            return False
        self._calls_to_wait -= 1
        if self._snapshot is None and self._calls_to_wait < 0:
            self._snapshot = Snapshot(self.guards.root, arguments["model"])
        return True


class DirectCalls:
    """The traces of one `function(model, args, kwargs)` that are a single graph."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function
        self._traces: list[_Trace] = []
        # A snapshot's guards share state with TorchDynamo's, so no two threads may use both.
        self._lock, self._calls_in_dynamo = threading.RLock(), 0

    def find(self, model: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """What TorchDynamo would run in place of the function, if that is one of these."""
        if not self._traces or eval_frame._stance.stance != "default":
            return None
        arguments = {"model": model, "args": args, "kwargs": kwargs}
        with self._lock:
            for trace in self._traces:
                if trace.applies(arguments, use_snapshot=not self._calls_in_dynamo):
                    return trace.run
        return None

    def through_dynamo(self, compiled: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the compiled function, and takes over a trace that this adds."""
        with self._lock:
            self._calls_in_dynamo += 1
        try:
            result = compiled(*arguments)
        finally:
            with self._lock:
                self._calls_in_dynamo -= 1
        if IS_SUPPORTED and self._adopt():
            self.find(*arguments)  # It takes the snapshot, so that the next call need not.
        return result

    def _adopt(self) -> bool:
        """Lists the traces anew, and tells whether there is a new one."""
        with self._lock:
            known = {id(trace.guards): trace for trace in self._traces}
            self._traces = [
                known.get(id(entry.guard_manager)) or _Trace(entry, self._function.__globals__)
                for entry in eval_frame._debug_get_cache_entry_list(self._function)
                if _is_one_graph(entry.code)
            ]
            return any(id(trace.guards) not in known for trace in self._traces)


def _is_one_graph(code: types.CodeType | None) -> bool:
    """After a graph break, the code calls functions that only TorchDynamo can trace or look up."""
    names = code.co_names if code else ()
    return any(name.startswith("__compiled_fn") for name in names) and not any(
        name.startswith("__resume_at") for name in names
    )
