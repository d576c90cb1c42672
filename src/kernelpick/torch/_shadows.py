"""A shadow is a copy of a model's modules, with the model's own tensors.

The model's methods run on it as they are written, while some of its modules have another `forward`.
What they write to it reaches neither the model nor another thread, which has a shadow of its own.
"""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

Forward = Callable[..., Any]
ForwardFor = Callable[[nn.Module], Forward | None]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_TABLES = ("_modules", "_parameters", "_buffers", *_HOOKS)
_FORWARD = operator.attrgetter("forward")


class NoShadowError(Exception):
    """The model has a module whose copy would not behave as it does."""


class Snapshot:
    """Tells whether modules have gained, lost or replaced an attribute, child, tensor or hook."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        tables = [vars(module)[name] for module in modules for name in _TABLES]
        self._views = [table.values() for table in (*map(vars, modules), *tables)]
        self._classes = set(map(type, modules))
        self._values = self._read()

    def _read(self) -> list[object]:
        return [*itertools.chain.from_iterable(self._views), *map(_FORWARD, self._classes)]

    def holds(self) -> bool:
        values = self._read()
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))


class Shadow:
    def __init__(
        self, model: nn.Module, methods: Mapping[str, Forward], forward_for: ForwardFor
    ) -> None:
        """`methods` replace those that were assigned to the model. `forward_for` is asked about
        each module without children, and None keeps the module's own."""
        self.of_model = Snapshot(model.modules())
        self._twins: dict[int, tuple[nn.Module, nn.Module]] = {}
        self.root = self._twin_of(model, {**vars(model), **methods}, forward_for)
        twins = [twin for _, twin in self._twins.values()]
        self.of_itself = Snapshot(twins)
        self._as_made = [(dict(vars(twin)), dict(twin._buffers)) for twin in twins]

    def _twin_of(
        self, module: nn.Module, attributes: dict[str, Any], forward_for: ForwardFor
    ) -> nn.Module:
        if id(module) in self._twins:
            return self._twins[id(module)][1]
        if isinstance(module, torch.jit.ScriptModule) or hasattr(type(module), "__del__"):
            return module
        twin = _copy(module, attributes)
        self._twins[id(module)], state = (module, twin), vars(twin)
        if not module._modules:
            if module._forward_pre_hooks:  # One may set the module's weight, as pruning does.
                state["forward"] = module.forward
            elif "forward" not in state and (forward := forward_for(module)):
                state["forward"] = forward
            return twin
        if "forward" in state and getattr(state["forward"], "__self__", None) is not twin:
            raise NoShadowError(f"the forward of its {type(module).__name__} has been replaced")
        if module._forward_pre_hooks and module._parameters:
            raise NoShadowError(f"a hook may set the weights of its {type(module).__name__}")
        children = state["_modules"] = dict(module._modules.items())
        for name, child in children.items():
            if child is not None:
                # As a plain attribute too, since nn.Module's search for it takes a microsecond.
                children[name] = state[name] = self._twin_of(child, vars(child), forward_for)
        return twin

    def write_back(self) -> None:
        """Gives the model the attributes, buffers and hooks that calls have set here."""
        for (module, twin), before in zip(self._twins.values(), self._as_made, strict=True):
            tables = (vars(module), vars(twin)), (module._buffers, twin._buffers)
            for (own, written), old in zip(tables, before, strict=True):
                own.update({k: v for k, v in written.items() if k not in old or old[k] is not v})
            for name in _HOOKS:
                for key, hook in vars(twin)[name].items():
                    vars(module)[name].setdefault(key, hook)


def _copy(module: nn.Module, attributes: dict[str, Any]) -> nn.Module:
    """It has the same children, but its own attributes, and tables of buffers and hooks."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(attributes)
    for name, value in attributes.items():
        if type(value) is types.MethodType and value.__self__ is module:
            state[name] = types.MethodType(value.__func__, twin)
    state.update(_buffers=module._buffers.copy(), _compiled_call_impl=None)
    for name in _HOOKS:
        hooks = state[name] = state[name].copy()
        for key, hook in hooks.items():
            hooks[key] = functools.partial(_call_hook, hook, module)
    return twin


def _call_hook(hook: Forward, module: nn.Module, _twin: nn.Module, *arguments: Any) -> Any:
    """A hook may know its module by identity."""
    return hook(module, *arguments)
