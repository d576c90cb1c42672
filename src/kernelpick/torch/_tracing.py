"""Drives TorchDynamo so that one trace serves every input size, and costs little to check."""

import itertools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch.fx.experimental import _config as shape_config

from ..kernels.constraints import Constraints
from ..kernels.errors import KernelpickWarning
from ._compiler import compile_graph
from ._direct import DirectCalls
from ._program import FusedOpCache
from ._spellings import Spellings, ordinary_inputs

# They hold during every call, since any call may trace. `patch` would take ten times as long.
_SETTINGS = (
    # Not to assume what only holds of the example: that a size is 1, or that two are equal.
    shape_config._make_closure_patcher(backed_size_oblivious=True, use_duck_shape=False),
    torch._dynamo.config._make_closure_patcher(specialize_float=True, recompile_limit=64),
)


def _call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


class Tracer:
    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], constraints: Constraints
    ) -> None:
        operations = FusedOpCache()

        def kernelpick(module: Any, inputs: Any) -> Any:
            return compile_graph(module, inputs, constraints, operations)

        # Dynamo keeps its traces with the code object, and limits their number.
        scope = {"__name__": __name__, "__builtins__": __builtins__}
        self._call = types.FunctionType(_call.__code__.replace(), scope)
        self._compiled = torch.compile(self._call, backend=kernelpick, dynamic=True)
        self._direct = DirectCalls(self._call)
        # Dynamo misses hooks that come after the trace, unless it spends 3 µs on each module.
        self._hook_tables = [
            t for m in model.modules() for t in (m._forward_hooks, m._forward_pre_hooks)
        ]
        self._hooks = self._current_hooks()
        # The model's own hooks would see how the arguments are passed.
        self._spellings = Spellings(
            None if model._forward_pre_hooks or model._forward_hooks else forward
        )
        tensors = itertools.chain(model.parameters(), model.buffers())
        self._needs_its_mode = any(tensor.is_inference() for tensor in tensors)
        self._failure: str | None = None

    def why_untraced(self) -> str | None:
        """Why calls go round the traces, if some do."""
        if self._current_hooks() != self._hooks:
            return "the model's hooks have changed since it was optimized"
        return self._failure and f"tracing failed: {self._failure}"

    def _current_hooks(self) -> list[int]:
        return [hook for table in filter(None, self._hook_tables) for hook in table]

    def __call__(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`model` is the module, or its `forward`."""
        if self._current_hooks() != self._hooks:
            return model(*args, **kwargs)
        args, kwargs = self._spellings.first(args, kwargs)
        if self._needs_its_mode or not (inputs := ordinary_inputs(args, kwargs)):
            return self._traced(model, args, kwargs)
        if not torch.is_inference_mode_enabled():
            return self._traced(model, *inputs)
        with torch.inference_mode(False), torch.no_grad():
            return self._traced(model, *inputs)

    def _traced(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if trace := self._direct.find(model, args, kwargs):
            return trace(model, args, kwargs)
        reverts = [change() for change in _SETTINGS]
        # Whether NNPACK applies depends on the batch, so the trace would too.
        if nnpack := torch._C._get_nnpack_enabled():
            torch._C._set_nnpack_enabled(False)
        try:
            return self._direct.through_dynamo(self._compiled, model, args, kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
        finally:
            for revert in reverts:
                revert()
            if nnpack:
                torch._C._set_nnpack_enabled(True)
        result = model(*args, **kwargs)  # A wrong input raises PyTorch's own error here.
        self._compiled = torch._dynamo.run(self._call)  # It keeps its traces, and makes no more.
        self._failure = cause
        message = f"cannot trace the model, so PyTorch runs it: {cause}"
        warnings.warn(message, KernelpickWarning, stacklevel=2)
        return result
