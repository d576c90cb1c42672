"""A shadow is a throwaway copy of a model's modules, with the model's own tensors.

The model's methods run on it as they are written, while some of its modules have another `forward`.
Making one takes microseconds a module, so each request has its own: it is never out of date, and
whatever the request writes to it reaches neither the model nor another thread.
"""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

Forward = Callable[..., Any]
ForwardFor = Callable[[nn.Module], Forward | None]


class NoShadowError(Exception):
    """The model has a module whose copy would not behave as it does."""


def shadow_of(
    model: nn.Module, methods: Mapping[str, Forward], forward_for: ForwardFor
) -> nn.Module:
    """`methods` replace those that were assigned to the model. `forward_for` is asked about each
    module without children, and None keeps the module's own."""
    return _Shadower(forward_for).shadow(model, {**vars(model), **methods})


class _Shadower:
    def __init__(self, forward_for: ForwardFor) -> None:
        self._forward_for = forward_for
        self._made: dict[int, nn.Module] = {}

    def shadow(self, module: nn.Module, attributes: dict[str, Any]) -> nn.Module:
        if id(module) in self._made:
            return self._made[id(module)]
        if isinstance(module, torch.jit.ScriptModule) or hasattr(type(module), "__del__"):
            return module
        shadow = self._made[id(module)] = _copy(module, attributes)
        state = vars(shadow)
        if not module._modules:
            if module._forward_pre_hooks:  # One may set the module's weight, as pruning does.
                state["forward"] = module.forward
            elif "forward" not in state and (forward := self._forward_for(module)):
                state["forward"] = forward
            return shadow
        if "forward" in state and getattr(state["forward"], "__self__", None) is not shadow:
            raise NoShadowError(f"the forward of its {type(module).__name__} has been replaced")
        if module._forward_pre_hooks and module._parameters:
            raise NoShadowError(f"a hook may set the weights of its {type(module).__name__}")
        children = state["_modules"] = dict(module._modules.items())
        for name, child in children.items():
            if child is not None:
                # As a plain attribute too, since nn.Module's search for it takes a microsecond.
                children[name] = state[name] = self.shadow(child, vars(child))
        return shadow


def _copy(module: nn.Module, attributes: dict[str, Any]) -> nn.Module:
    """It has the same children, but its own attributes, and tables of buffers and hooks."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(attributes)
    for name, value in attributes.items():
        if type(value) is types.MethodType and value.__self__ is module:
            state[name] = types.MethodType(value.__func__, twin)
    state.update(_buffers=module._buffers.copy(), _compiled_call_impl=None)
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        hooks = state[name] = state[name].copy()
        for key, hook in hooks.items():
            hooks[key] = functools.partial(_call_hook, hook, module)
    return twin


def _call_hook(hook: Forward, module: nn.Module, _twin: nn.Module, *arguments: Any) -> Any:
    """A hook may know its module by identity."""
    return hook(module, *arguments)
