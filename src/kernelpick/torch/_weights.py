"""A graph's weights: which values are fixed between calls, and whether they still are."""

import ctypes
import operator
import weakref
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from . import _calls, _optimizer_steps
from ._aliasing import Aliasing

# What models do to weights before they use them, as in weight normalisation.
_FOLDED_NAMES = """
    _weight_norm abs add batch_norm cat chunk clone contiguous detach div dot expand expand_as
    flatten flip float getattr getitem matmul mean mm mul mv neg norm normalize pad permute pow
    repeat reshape reshape_as rsqrt split sqrt squeeze stack std sub sum t to transpose truediv
    type_as unsqueeze var vdot view view_as _to_copy
"""
_FOLDED = frozenset(_FOLDED_NAMES.split())
UNCOUNTED_WRITES = (
    "these weights were made under torch.inference_mode, where PyTorch does not count "
    "writes: kernelpick may miss a change to them, even by load_state_dict. "
    "Build the model outside inference_mode, or optimize it again after a change"
)
_SAMPLE_BYTES = 64
_VERSION = operator.attrgetter("_version")


@dataclass(frozen=True)
class Weight:
    """The graph's input number `index`, or a call on other weights."""

    index: int | None = None
    function: Any = None
    args: Any = ()
    kwargs: tuple[tuple[str, Any], ...] = ()

    def inputs(self) -> Iterator[int]:
        if self.index is not None:
            yield self.index
        for weight in weights_in((self.args, self.kwargs)):
            yield from weight.inputs()

    def value(self, inputs: Sequence[Any]) -> Any:
        """It shares the input's memory where it can, but does not keep the parameter alive."""
        if self.index is not None:
            return inputs[self.index].detach()
        args, kwargs = evaluated((self.args, self.kwargs), inputs)
        if isinstance(self.function, str):
            return getattr(args[0], self.function)(*args[1:], **dict(kwargs))
        return self.function(*args, **dict(kwargs))

    def identity(self, inputs: Sequence[Any]) -> Hashable:
        """Equal, in any graph, for as long as the value is and its memory is held."""
        if self.index is None:
            parts = _replaced((self.args, self.kwargs), lambda weight: weight.identity(inputs))
            return self.function, repr(parts)
        tensor = inputs[self.index]
        version = None if tensor.is_inference() else tensor._version
        writes = version, _optimizer_steps.last_step(tensor.untyped_storage())
        return tensor.data_ptr(), tensor.shape, tensor.stride(), writes, bytes(_sample(tensor))


def _replaced(structure: Any, function: Any) -> Any:
    return map_aggregate(structure, lambda v: function(v) if isinstance(v, Weight) else v)


def weights_in(structure: Any) -> list[Weight]:
    found: list[Weight] = []
    _replaced(structure, found.append)
    return found


def evaluated(structure: Any, inputs: Sequence[Any]) -> Any:
    return _replaced(structure, lambda weight: weight.value(inputs))


def is_model_state(placeholder: Node) -> bool:
    """Whether this input of a graph is a parameter or a buffer."""
    static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(static) or isinstance(_calls.example(placeholder), torch.nn.Parameter)


def find_weights(graph: Graph) -> dict[Node, Weight]:
    """Parameters and buffers that the graph does not write, and what it computes from them."""
    weights, written = dict[Node, Weight](), Aliasing(graph).may_be_written()
    for index, node in enumerate(n for n in graph.nodes if n.op == "placeholder"):
        if is_model_state(node) and node not in written:
            weights[node] = Weight(index)
    for node in graph.nodes:
        operands = node.all_input_nodes
        derived = operands and all(operand in weights for operand in operands)
        if derived and _calls.name(node) in _FOLDED and node not in written:
            args, kwargs = map_arg((node.args, tuple(node.kwargs.items())), weights.__getitem__)
            weights[node] = Weight(None, node.target, args, kwargs)
    return weights


def _sample(tensor: Tensor) -> Any:
    """A live view of the first values, which shows most writes that bypass the version."""
    if not tensor.is_cpu:
        return b""
    stored = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    size = min(_SAMPLE_BYTES, tensor.nbytes, stored)
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())) if size else b""


class WeightWatch:
    """Tells whether tensors have been written or given other memory since it was made."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        _optimizer_steps.start_counting()
        self._latest_step = _optimizer_steps.latest
        self._counted = [not tensor.is_inference() for tensor in tensors]
        self.is_reliable = all(self._counted)
        self._addresses = [tensor.data_ptr() for tensor in tensors]
        self._versions = self._read_versions(tensors)
        # While the storages are held, no other tensor can come to have one of these addresses.
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._views = [_sample(tensor) for tensor in tensors]
        self._samples = b"".join(self._views)

    def _was_stepped(self) -> bool:
        latest = _optimizer_steps.latest
        if max(map(_optimizer_steps.last_step, self._storages), default=0) > self._latest_step:
            return True
        self._latest_step = latest  # The steps since were of other weights.
        return False

    def _read_versions(self, tensors: Sequence[Tensor]) -> list[int]:
        if not self.is_reliable:
            tensors = [t for t, counted in zip(tensors, self._counted, strict=True) if counted]
        return list(map(_VERSION, tensors))

    def changed(self, tensors: Sequence[Tensor]) -> bool:
        # The addresses come first: the views may be read only while they hold.
        return (
            list(map(Tensor.data_ptr, tensors)) != self._addresses
            or self._read_versions(tensors) != self._versions
            or b"".join(self._views) != self._samples
            or (_optimizer_steps.latest != self._latest_step and self._was_stepped())
        )


class _Forms(weakref.WeakValueDictionary[Hashable, Any]):
    source: Any
    """The storage that they were made from, whose address must not be reused meanwhile."""


_forms: weakref.WeakValueDictionary[Hashable, _Forms] = weakref.WeakValueDictionary()


def shared_forms(weight: Tensor) -> MutableMapping[Hashable, Any]:
    """Where all plans of this matrix, as it is now, keep its transformed forms."""
    forms = _Forms()
    forms.source = weight.untyped_storage()
    return _forms.setdefault((weight.dtype, Weight(0).identity([weight])), forms)
