"""`optimize`: a model that is traced once for every input size."""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from ..kernels.errors import KernelpickWarning, OperandError
from ._compiler import compile_graph
from ._gradients import differentiable
from ._program import Operations

if TYPE_CHECKING:
    from ._explain import LayerReport

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def optimize(model: nn.Module, example_inputs: Any) -> nn.Module:
    """A module that computes what `model` does, faster, and shares its parameters.

    `example_inputs` is a tuple of arguments, one tensor, or a dict of keyword arguments. The model
    is traced and its weights are transformed for them; other sizes need no example.
    """
    if isinstance(model, Optimized):
        model = model.__wrapped__
    if not isinstance(model, nn.Module):
        raise OperandError(
            f"cannot optimize a {type(model).__name__}: it must be a torch.nn.Module"
        )
    optimized = Optimized(model, as_inputs(example_inputs))
    if not any(module.training for module in model.modules()):
        with inference(model):
            args, kwargs = copied(optimized._example)
            optimized(*args, **kwargs)
    return optimized


def as_inputs(example: Any) -> Inputs:
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}


def copied(inputs: Inputs) -> Inputs:
    """For a model that works in place."""
    copy: Inputs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), inputs)
    return copy


@contextlib.contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """For calls that the user did not make: they leave the model's buffers as they were."""
    with torch.no_grad():
        saved = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_sparse]
        try:
            yield
        finally:
            for buffer, before in saved:
                if buffer.shape == before.shape and not torch.equal(buffer, before):
                    buffer.copy_(before)


def _call(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


@contextlib.contextmanager
def _size_agnostic() -> Iterator[None]:
    """Keeps a trace from assuming what only holds of its example: that a size is 1, that two are
    equal, that the batch is too small for NNPACK, or that no hook will be added."""
    with (
        shape_config.patch(backed_size_oblivious=True, use_duck_shape=False),
        torch._dynamo.config.patch(
            specialize_float=True, skip_nnmodule_hook_guards=False, recompile_limit=64
        ),
        torch.backends.nnpack.flags(enabled=False),
    ):
        yield


class Optimized(nn.Module):  # type: ignore[misc]
    """It has the model's own submodules, parameters and buffers, under the same names."""

    __wrapped__: nn.Module
    _example: Inputs
    _compiled: Callable[..., Any]

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training")
        self.__dict__.update({name: vars(model)[name] for name in shared}, __wrapped__=model)
        operations = Operations()

        def kernelpick(module: Any, inputs: Any) -> Any:
            return compile_graph(module, inputs, operations)

        # Dynamo keeps its traces with the code object, and limits their number.
        scope = {"__name__": __name__, "__builtins__": __builtins__}
        call = types.FunctionType(_call.__code__.replace(), scope)
        self._compiled = torch.compile(call, backend=kernelpick, dynamic=True)
        self._example = example

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Optimized, (self.__wrapped__, self._example)

    def train(self, mode: bool = True) -> "Optimized":
        self.__wrapped__.train(mode)
        self.training = mode
        return self

    def explain(self, example_inputs: Any = None) -> "list[LayerReport]":
        """As `kernelpick.torch.explain(self, example_inputs)`."""
        from ._explain import explain

        return explain(self, example_inputs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self.__wrapped__
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return model(*args, **kwargs)
        if not torch.is_grad_enabled():
            return self._infer(args, kwargs)
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if any(t.requires_grad for t in inputs) or any(m.training for m in model.modules()):
            return model(*args, **kwargs)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not parameters:
            return self._infer(args, kwargs)
        if any(tensor.is_inference() for tensor in inputs) or torch._C._is_any_autocast_enabled():
            return model(*args, **kwargs)
        fast = functools.partial(self._infer, args, kwargs)
        return differentiable(fast, lambda: model(*args, **kwargs), inputs, parameters)

    def _infer(self, args: Any, kwargs: Any) -> Any:
        try:
            with _size_agnostic():
                return self._compiled(self.__wrapped__, args, kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
        result = self.__wrapped__(*args, **kwargs)  # A wrong input raises PyTorch's own error here.
        message = f"cannot trace the model, so PyTorch ran it: {cause}"
        warnings.warn(message, KernelpickWarning, stacklevel=2)
        return result
