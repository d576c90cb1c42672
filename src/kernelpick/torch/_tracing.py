"""Drives TorchDynamo so that one trace serves every input size, and costs little to check."""

import contextlib
import itertools
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch._dynamo import exc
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
HOOKS_SETTLE_AFTER = 8
"""Calls that PyTorch runs with new hooks. Those that come and go are not worth a trace."""
_MOST_SETS_OF_HOOKS = 8

Hooks = tuple[int, ...]
"""The numbers that PyTorch gave them."""


def _call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


class Tracer:
    """Dynamo misses hooks that come after a trace, unless it spends 3 µs on each module. So each
    set of hooks has traces of its own."""

    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], constraints: Constraints
    ) -> None:
        self._model, self._forward, self._constraints = model, forward, constraints
        self._operations = FusedOpCache()
        self._traces: dict[Hooks, _Traces] = {}
        self._new_hooks: Hooks = ()
        self._calls_with_new_hooks = 0
        self._find_hook_tables()
        self.accept_hooks()
        tensors = itertools.chain(model.parameters(), model.buffers())
        self._needs_its_mode = any(tensor.is_inference() for tensor in tensors)

    def why_untraced(self) -> str | None:
        """Why calls go round the traces, if some do."""
        if (traces := self._traces.get(self._current_hooks())) is None:
            return "the model's hooks have changed too often since it was optimized"
        return traces.failure and f"tracing failed: {traces.failure}"

    def accept_hooks(self) -> bool:
        """Has the next call trace with the present hooks, if they are new, and says so."""
        hooks, model = self._current_hooks(), self._model
        if hooks in self._traces or len(self._traces) >= _MOST_SETS_OF_HOOKS:
            return False
        # The model's own hooks would see how the arguments are passed.
        observed = model._forward_pre_hooks or model._forward_hooks
        self._traces[hooks] = _Traces(self, Spellings(None if observed else self._forward))
        return True

    def compile(self, module: Any, inputs: Any) -> Any:
        self._find_hook_tables()  # The cause of this trace may be a new layer.
        try:
            return compile_graph(module, inputs, self._constraints, self._operations)
        except IndexError as error:  # Dynamo would pass it on, as if it were the model's own.
            raise RuntimeError(repr(error)) from error

    def _find_hook_tables(self) -> None:
        modules = self._model.modules()
        self._hook_tables = [t for m in modules for t in (m._forward_hooks, m._forward_pre_hooks)]

    def _current_hooks(self) -> Hooks:
        return tuple([hook for table in filter(None, self._hook_tables) for hook in table])

    def __call__(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`model` is the module, or its `forward`."""
        if (traces := self._traces.get(hooks := self._current_hooks())) is None:
            calls = self._calls_with_new_hooks + 1 if hooks == self._new_hooks else 1
            self._new_hooks, self._calls_with_new_hooks = hooks, calls
            if calls >= HOOKS_SETTLE_AFTER:
                self.accept_hooks()
            return model(*args, **kwargs)
        args, kwargs = traces.spellings.first(args, kwargs)
        if self._needs_its_mode or not (inputs := ordinary_inputs(args, kwargs)):
            return traces.run(model, args, kwargs)
        if not torch.is_inference_mode_enabled():
            return traces.run(model, *inputs)
        with torch.inference_mode(False), torch.no_grad():
            return traces.run(model, *inputs)


class _Traces:
    """Those of a model with one set of hooks."""

    def __init__(self, tracer: Tracer, spellings: Spellings) -> None:
        owner = weakref.proxy(tracer)  # Dynamo never lets go of a back end.

        def kernelpick(module: Any, inputs: Any) -> Any:
            return owner.compile(module, inputs)

        # Dynamo keeps its traces with the code object, and limits their number.
        scope = {"__name__": __name__, "__builtins__": __builtins__}
        self._call = types.FunctionType(_call.__code__.replace(), scope)
        self._compiled = torch.compile(self._call, backend=kernelpick, dynamic=True)
        self._direct = DirectCalls(self._call)
        self.spellings = spellings
        self.failure: str | None = None

    def run(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if trace := self._direct.find(model, args, kwargs):
            return trace(model, args, kwargs)
        reverts = [change() for change in _SETTINGS]
        # Whether NNPACK applies depends on the batch, so the trace would too.
        if nnpack := torch._C._get_nnpack_enabled():
            torch._C._set_nnpack_enabled(False)
        try:
            return self._through_dynamo(model, args, kwargs)
        except exc.TorchDynamoException as error:
            cause = _cause(error)
        finally:
            for revert in reverts:
                revert()
            if nnpack:
                torch._C._set_nnpack_enabled(True)
        result = model(*args, **kwargs)  # A wrong input raises PyTorch's own error here.
        self._compiled = torch._dynamo.run(self._call)  # It keeps its traces, and makes no more.
        self.failure = cause
        message = f"cannot trace the model, so PyTorch runs it: {cause}"
        warnings.warn(message, KernelpickWarning, stacklevel=2)
        return result

    def _through_dynamo(self, *arguments: Any) -> Any:
        with contextlib.suppress(exc.TorchRuntimeError):
            return self._direct.through_dynamo(self._compiled, *arguments)
        # An input can only be broadcast along an axis that is known to have size 1.
        with shape_config.patch(backed_size_oblivious=False):
            return self._direct.through_dynamo(self._compiled, *arguments)


def _cause(error: Exception) -> str:
    if isinstance(error, exc.BackendCompilerFailed):
        return repr(error.inner_exception)
    return str(error).strip().partition("\n")[0]
