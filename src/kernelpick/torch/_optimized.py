"""`optimize` and `explain`: a model that is traced once for every input size."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from ..kernels.constraints import Constraints
from ..kernels.errors import OperandError
from . import _refining
from ._account import OUTSIDE, account_for
from ._compiler import options_of
from ._explain import LayerReport, describe_error, format_account, format_table, report_layers
from ._generating import Generate, has_cache
from ._gradients import Inputs, copied, differentiable, is_observed, is_plain, state_of
from ._ledger import in_pytorch
from ._tiny import elements, tiny_elements
from ._tracing import Tracer
from ._weight_file import WeightFile

_NO_EXAMPLE: Any = object()
_CACHED = "a call with a cache is not traced, and only its linear layers run on kernels"


def optimize(
    model: nn.Module,
    example_inputs: Any = _NO_EXAMPLE,
    *,
    max_workspace: int | None = None,
    max_error: float | None = None,
    exact: bool = False,
    free_weights: bool = False,
    refine: bool = False,
) -> nn.Module:
    """A module that computes what `model` does, faster, and shares its parameters.

    `example_inputs` is a tuple of arguments, one tensor, or a dict of keyword arguments. The model
    is traced and its weights are transformed for them; other sizes need no example, and nor does
    the model's `generate`. The limits are `kernelpick.select`'s, and hold for each layer:
    `max_error=2e-3` lets float32 layers multiply in 16 bits.

    `free_weights` moves the model's own weights from memory to a temporary file, from which they
    are read back if they are needed.

    `refine` times each CPU layer's best few kernels inside the model, on the example, and keeps the
    fastest. It takes about a hundred calls.
    """
    if isinstance(model, Optimized):
        model = model.__wrapped__
    model = getattr(model, "_orig_mod", model)  # From torch.compile.
    if not isinstance(model, nn.Module):
        raise OperandError(
            f"cannot optimize a {type(model).__name__}: it must be a torch.nn.Module"
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise OperandError(
            "cannot optimize a TorchScript module: its code is hidden from TorchDynamo. "
            "Pass the torch.nn.Module that it was made from, or a torch.export program's module()"
        )
    example = None if example_inputs is _NO_EXAMPLE else as_inputs(example_inputs)
    runs = example and not any(module.training for module in model.modules())
    if refine and not runs:
        raise OperandError("cannot refine a model without example_inputs, or in training mode")
    limits = Constraints(max_workspace, max_error, exact)
    optimized = Optimized(model, example, limits, WeightFile(model) if free_weights else None)
    if example and runs:
        with inference(model):
            _first_call(optimized, example)
            if optimized._tracer.accept_hooks():  # Hugging Face's models add some to themselves.
                _first_call(optimized, example)
            if refine:
                _refining.refine(lambda: optimized._infer(*_fresh(optimized, example)), limits)
            if optimized._repeatable and not is_observed(model):
                optimized._tiny = tiny_elements(
                    model, optimized._original(), optimized._infer, example
                )
    if optimized._file:
        optimized._file.release()
    return optimized


def _first_call(optimized: "Optimized", example: Inputs) -> None:
    args, kwargs = copied(example)
    before = state_of(optimized.__wrapped__)
    result = optimized(*args, **kwargs)
    optimized._repeatable = is_plain(result) and state_of(optimized.__wrapped__) == before


def explain(model: nn.Module, example_inputs: Any = None) -> list[LayerReport]:
    """Prints and returns each layer's kernel, arithmetic, source, time and gain over eager PyTorch.

    It also prints where all of a call's time goes, with the reason for each part that PyTorch
    runs, and how far the whole model's result is from eager PyTorch's.

    `model` is what `optimize` or `torch.compile` returned, or a plain module. The inputs default to
    those given to `optimize`.
    """
    inputs = model._example if isinstance(model, Optimized) else None
    inputs = inputs if example_inputs is None else as_inputs(example_inputs)
    if inputs is None:
        raise OperandError("cannot explain this model without example_inputs")
    if not isinstance(model, Optimized):
        model = optimize(model, example_inputs, **options_of(model))
    cached = bool(model._generate and has_cache(*inputs))
    fresh = functools.partial(_fresh, model, inputs)

    def eager(args: Any, kwargs: Any) -> Any:
        return model._original()(*args, **kwargs)

    model._tracer.accept_hooks()
    with inference(model):
        reports = report_layers(lambda: model._infer(*fresh()))
        untraced = _CACHED if cached else model._tracer.why_untraced()
        outside = in_pytorch("the model", untraced) if untraced else OUTSIDE
        account = account_for(model._infer, eager, fresh, outside)
    print(format_table(reports), format_account(account), sep="\n\n")
    if reports:
        with inference(model):
            ours = model._infer(*fresh())
        with inference(model):
            print(describe_error(ours, eager(*fresh())))
    if reports and elements(*inputs) <= model._tiny:
        print("PyTorch runs inputs this small: entering the graph costs more than the layers gain.")
    return reports


def _fresh(model: "Optimized", inputs: Inputs) -> Inputs:
    """A copy for one call, which may write to its arguments, and grows a cache."""
    return copy.deepcopy(inputs) if model._generate and has_cache(*inputs) else copied(inputs)


def as_inputs(example: Any) -> Inputs:
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}


@contextlib.contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """For calls that the user did not make: they leave the model's buffers as they were."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        saved = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_sparse]
        try:
            yield
        finally:
            for buffer, before in saved:
                if buffer.shape == before.shape and not torch.equal(buffer, before):
                    buffer.copy_(before)


def _is_transformed() -> bool:
    """Whether a compiler, a tracer, `torch.func` or forward differentiation is following."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _installed_in(model: nn.Module) -> "Optimized | None":
    """The optimized module whose `forward` the user has put in place of the model's own."""
    forward = model.__dict__.get("forward")
    while forward is not None:
        owner = forward.__self__ if inspect.ismethod(forward) else forward
        if isinstance(owner, Optimized):
            return owner if owner.__wrapped__ is model else None
        is_partial = isinstance(forward, functools.partial)
        forward = forward.func if is_partial else getattr(forward, "__wrapped__", None)
    return None


def _own_forward(model: nn.Module) -> Callable[..., Any] | None:
    """The forward that an optimized one has displaced."""
    installed = _installed_in(model)
    return None if installed is None else installed._model_forward


class Optimized(nn.Module):  # type: ignore[misc]
    """It has the model's own submodules, parameters and buffers, under the same names."""

    __wrapped__: nn.Module
    _model_forward: Callable[..., Any]
    _example: Inputs | None
    _repeatable = False
    """Whether a call is known to give nothing but its result, so that it can be made twice."""
    _tiny: float = 0
    """Inputs of up to so many elements go to PyTorch."""

    def __init__(
        self,
        model: nn.Module,
        example: Inputs | None,
        constraints: Constraints,
        file: WeightFile | None = None,
    ) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training")
        self.__dict__.update({name: vars(model)[name] for name in shared}, __wrapped__=model)
        self._model_forward = _own_forward(model) or model.forward
        self._tracer = Tracer(model, self._model_forward, constraints)
        self._example, self._constraints, self._file = example, constraints, file
        self._generate: Generate | None = None
        method = getattr(model, "generate", None)
        if callable(method) and not isinstance(method, nn.Module):
            own = functools.partial(_own_forward, model)
            self.generate = self._generate = Generate(model, constraints, own, file)
            # Hugging Face's code reads from the signature of `forward` what to pass to it.
            forward: Any = functools.partial(self.forward)
            forward.__signature__ = inspect.signature(self._model_forward)
            self.__dict__["forward"] = forward

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        if _installed_in(self.__wrapped__) is self:
            raise OperandError(
                "cannot copy or pickle a model whose forward was replaced by its optimized one: "
                "save its state_dict, or `del model.forward` first"
            )
        arguments = self.__wrapped__, self._example, self._constraints
        return Optimized, arguments, {"_repeatable": self._repeatable, "_tiny": self._tiny}

    def train(self, mode: bool = True) -> "Optimized":
        self.__wrapped__.train(mode)
        self.training = mode
        return self

    def explain(self, example_inputs: Any = None) -> list[LayerReport]:
        """As `kernelpick.torch.explain(self, example_inputs)`."""
        return explain(self, example_inputs)

    def _original(self) -> Callable[..., Any]:
        """What PyTorch would run. After `model.forward = optimized.forward`, calling the model
        would come back here, and the model has run its own hooks on the way."""
        model = self.__wrapped__
        return model if _installed_in(model) is None else self._model_forward

    def _infer(self, args: Any, kwargs: Any) -> Any:
        if self._generate and has_cache(args, kwargs):
            return self._generate.step(*args, **kwargs)
        result = self._tracer(self._original(), args, kwargs)
        if self._file:
            self._file.release_if_due()
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.__wrapped__
        if (model._forward_hooks or model._forward_pre_hooks) and _installed_in(model) is not None:
            return model(*args, **kwargs)  # The only way to its hooks, which leads to `forward`.
        return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self.__wrapped__
        if _is_transformed() or (self._tiny and elements(args, kwargs) <= self._tiny):
            return self._original()(*args, **kwargs)
        if not torch.is_grad_enabled():
            return self._infer(args, kwargs)
        if (
            not self._repeatable
            or is_observed(model)
            or torch.is_autocast_enabled("cuda")
            or not is_plain((args, kwargs))
        ):
            return self._original()(*args, **kwargs)
        if parameters := [parameter for parameter in model.parameters() if parameter.requires_grad]:
            return differentiable(self._infer, self._original(), (args, kwargs), parameters)
        return self._infer(args, kwargs)
