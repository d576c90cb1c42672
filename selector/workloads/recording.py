"""Records the problems of running code."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ...kernels import plans
from .aten import CONTRACTION, VIEWS, Operand, entry_of, is_read, skip_reason
from .operations import BACKWARD
from .workload import Entry, Workload


@contextlib.contextmanager
def record() -> Iterator[Workload]:
    """Counts the convolutions and products that run inside the block.

    It sees kernelpick's calls on every thread and, if torch has been imported, PyTorch's on this
    one. `workload.save(path)` writes a file for `kernelpick tune`.
    """
    workload, lock = Workload(), threading.Lock()

    def add(entry: Entry | None) -> None:
        if entry:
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
    from torch.utils.weak import WeakIdKeyDictionary

    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    # Views and conversions of parameters, such as the copies that autocast makes.
    weights = WeakIdKeyDictionary()

    def is_weight(tensor: Any) -> bool:
        sources = (each for each in (tensor, tensor._base) if each is not None)
        return any(isinstance(each, torch.nn.Parameter) or each in weights for each in sources)

    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dtype = str(value.dtype).removeprefix("torch.")
        return Operand(tuple(value.shape), value.stride(), dtype, is_weight(value))

    def entry(schema: Any, namespace: str, name: str, args: Any, kwargs: Any) -> Entry | None:
        if torch._C._current_graph_task_id() != -1:
            return BACKWARD
        if not is_read(namespace, name):
            return skip_reason(namespace, name)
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
            kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
            if schema is None:
                return func(*args, **kwargs)
            namespace, _, name = schema.name.removesuffix("_").partition("::")
            reason = skip_reason(namespace, name)
            if reason == CONTRACTION and func.has_kernel_for_dispatch_key(composite):
                # Only inference mode hands these over whole. Their products are seen inside them.
                with self:
                    return func._op_dk(composite, *args, **kwargs)
            result = func(*args, **kwargs)
            if namespace == "aten" and name in VIEWS and is_weight(args[0]):
                weights[result] = True
            is_layer = reason or is_read(namespace, name)
            if is_layer and not _is_inside_a_kernel():
                add(entry(schema, namespace, name, args, kwargs))
            return result

    return Recorder()


def _is_inside_a_kernel() -> bool:
    """A vendor kernel calls PyTorch, and its plan has been counted already."""
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(f"{plans.__package__}."):
        frame = frame.f_back
    return frame is not None
