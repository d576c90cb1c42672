"""Makes calls that mean the same look the same to TorchDynamo, which would trace each anew."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._gradients import Inputs

_Parameter = inspect.Parameter
_PLAIN = frozenset((int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size))


class Spellings:
    """Passes each set of arguments as it was first passed: by position or by name, in one order,
    and with or without those that are None by default."""

    def __init__(self, forward: Callable[..., Any] | None) -> None:
        """Without a signature to go by, calls stay as they are."""
        try:
            parameters = list(inspect.signature(forward).parameters.values()) if forward else []
        except (TypeError, ValueError):
            parameters = []
        if any(each.kind is _Parameter.POSITIONAL_ONLY for each in parameters):
            parameters = []
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._optional = {each.name for each in parameters if each.default is None}
        self._named = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} | {*self._positional}
        self._first: dict[object, tuple[list[str], list[str]]] = {}

    def first(self, args: Any, kwargs: Any) -> Inputs:
        by_position = self._positional[: len(args)]
        given = dict(zip(by_position, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):  # Too many, or one is given twice.
            return args, kwargs
        meant = (name for name in given if given[name] is not None or name not in self._optional)
        # The order of those that go to `**kwargs` can be seen.
        key = frozenset(meant), *[name for name in kwargs if name not in self._named]
        by_position, by_name = self._first.setdefault(key, (by_position, list(kwargs)))
        return tuple(map(given.get, by_position)), {name: given.get(name) for name in by_name}


class _StatefulError(Exception):
    """An argument may hold tensors that only inference mode can write."""


def ordinary_inputs(args: Any, kwargs: Any) -> Inputs | None:
    """The inputs, with each tensor of inference mode replaced by an ordinary one on its memory.

    None if an argument is an object, such as a cache, in which none can be replaced.
    """
    aliases: dict[int, Tensor] = {}
    try:
        return _ordinary(args, aliases), {k: _ordinary(v, aliases) for k, v in kwargs.items()}
    except _StatefulError:
        return None


def _ordinary(value: Any, aliases: dict[int, Tensor]) -> Any:
    kind = type(value)
    if kind is Tensor and value.is_inference():
        if id(value) not in aliases:
            aliases[id(value)] = _alias(value)
        return aliases[id(value)]
    if kind is tuple:
        return tuple([_ordinary(each, aliases) for each in value])
    if kind is list or kind is dict:  # The model may change it, so it must get the very one.
        if any(_ordinary(v, aliases) is not v for v in (value if kind is list else value.values())):
            raise _StatefulError
    elif kind not in _PLAIN and (not isinstance(value, Tensor) or value.is_inference()):
        raise _StatefulError
    return value


def _alias(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise _StatefulError
    if tensor.is_conj() or tensor.is_neg():
        raise _StatefulError
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return alias.set_(tensor.untyped_storage(), *place)
