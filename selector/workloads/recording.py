"""Records the problems of running code."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ...kernels import plans
from .aten import Operand, entry_of, is_relevant
from .operations import BACKWARD
from .workload import Entry, Workload


@contextlib.contextmanager
def record() -> Iterator[Workload]:
    """Counts the convolutions and products that run inside the block.

    It sees kernelpick's calls on every thread and, if torch has been imported, PyTorch's on this
    one. `workload.save(path)` writes a file for `kernelpick tune`.
    """
    workload, lock = Workload(), threading.Lock()

    def add(entry: Entry) -> None:
        with lock:
            workload.add(entry)

    def observe(plan: plans.Plan) -> None:
        add(plan.problem)

    plans.OBSERVERS.append(observe)
    try:
        with _torch_recorder(add) if "torch" in sys.modules else contextlib.nullcontext():
            yield workload
    finally:
        plans.OBSERVERS.remove(observe)


def _torch_recorder(add: Any) -> Any:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        constant = any(isinstance(each, torch.nn.Parameter) for each in (value, value._base))
        dtype = str(value.dtype).removeprefix("torch.")
        return Operand(tuple(value.shape), value.stride(), dtype, constant)

    def entry(schema: Any, name: str, args: Any, kwargs: Any) -> Entry:
        if torch._C._current_graph_task_id() != -1:
            return BACKWARD
        if any(torch.is_tensor(a) and (a.layout != torch.strided or a.is_nested) for a in args):
            return "sparse or nested operand"
        named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        return entry_of(name, {key: described(value) for key, value in named.items()})

    class Recorder(TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Or else a compiled model would run eagerly, on other problems.

        def __torch_dispatch__(self, func: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            schema = getattr(func, "_schema", None)
            name = schema.name.partition("::")[2].removesuffix("_") if schema else ""
            if is_relevant(name) and not _is_inside_a_kernel():
                add(entry(schema, name, args, kwargs or {}))
            return result

    return Recorder()


def _is_inside_a_kernel() -> bool:
    """A vendor kernel calls PyTorch, and its plan has been counted already."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals is not vars(plans):
        frame = frame.f_back
    return frame is not None
