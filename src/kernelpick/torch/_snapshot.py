"""A trace's guards, with those on the model's modules replaced by one quick comparison.

TorchDynamo's guards form a tree: each node fetches an object from its parent's, and tests it. A
node need not be visited if the way to it leads through containers that still hold the very same
objects, and its tests depend on nothing else. Whatever is not known to be of that kind stays.
"""

import ast
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import guards as dynamo

from .. import _native

_UNKNOWN: Any = object()
_SCALARS = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_TENSORS = (Tensor, nn.Parameter)
_SHALLOW_TESTS = frozenset(
    ("TYPE_MATCH", "ID_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH")
)
_CONTAINER_TESTS = frozenset(("LENGTH_CHECK", "DICT_LENGTH", "DICT_CONTAINS"))
# The second only looks for hints on how to trace.
_TENSOR_TESTS = frozenset(("TENSOR_MATCH", "DIMENSION_DYNAMIC_MARKING_GUARD"))
_ITEM_ACCESSORS = {
    "DictGetItemGuardAccessor": dict,
    "ListGetItemGuardAccessor": list,
    "TupleGetItemGuardAccessor": tuple,
}


class Snapshot:
    """While it `holds`, its `remaining_guards` give the answer that all the guards would."""

    def __init__(self, guards: Any, model: object) -> None:
        """`guards` is the root of a tree that has just passed `model`, its local of that name."""
        walk = _Walk()
        for node in guards.get_child_managers():
            if node.get_source() == "L['model']":
                walk.covers(node, model)
        self.remaining_guards = guards.clone_manager(lambda node: id(node) not in walk.covered)
        self._model = model
        self._containers = tuple(walk.containers.values())
        self._contents = _native.contents(self._containers)
        self._tensors = tuple(walk.tensors.values())
        self._tensor_guards = dynamo.TensorGuards(
            *self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def holds(self, model: object) -> bool:
        return (
            model is self._model
            and _native.have_contents(self._containers, self._contents)
            and self._tensor_guards.check(*self._tensors)
        )


class _Walk:
    """Finds the nodes that a snapshot covers, and what it must hold for that. All go by `id`."""

    def __init__(self) -> None:
        self.covered: dict[int, Any] = {}
        self.containers: dict[int, object] = {}
        self.tensors: dict[int, Tensor] = {}

    def covers(self, node: Any, value: Any) -> bool:
        """Whether it covers this node, which tests `value`, and all below it."""
        kind = type(value)
        if kind in _TENSORS:
            self.tensors[id(value)] = value
        elif kind in (dict, list) or isinstance(value, nn.Module):
            self.containers[id(value)] = value
        elif kind not in (tuple, types.MethodType, *_SCALARS):
            return False
        below = [self.covers(*child) for child in _children(node, value)]
        tests = (type(test).__name__ for test in node.get_leaf_guards())
        if all(below) and all(_is_settled(test, value) for test in tests):
            self.covered[id(node)] = node
        return id(node) in self.covered


def _children(node: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """The nodes below this one, each with the object that it tests."""
    if isinstance(node, dynamo.DictGuardManager):
        items = list(value.items())
        for index, pair in node.get_key_value_managers().items():
            yield from (each for each in zip(pair, items[index], strict=True) if each[0])
    for accessor, child in zip(node.get_accessors(), node.get_child_managers(), strict=True):
        yield child, _fetched(accessor.repr(), value)


def _fetched(accessor: str, value: Any) -> Any:
    """`accessor` reads as `DictGetItemGuardAccessor('weight')` does."""
    name, _, key = accessor.removesuffix(")").partition("(")
    if name == "GetGenericDictGuardAccessor" and isinstance(value, nn.Module):
        return vars(value)
    if (name, key, type(value)) == ("GetAttrGuardAccessor", "__self__", types.MethodType):
        return value.__self__
    if _ITEM_ACCESSORS.get(name) is type(value):
        try:
            return value[ast.literal_eval(key)]
        except (SyntaxError, ValueError, LookupError):  # The key is not a literal.
            pass
    return _UNKNOWN


def _is_settled(test: str, value: Any) -> bool:
    """Whether the snapshot fixes the outcome of this test."""
    if test == "EQUALS_MATCH":
        return _is_constant(tuple(value) if type(value) is list else value)
    if test in _CONTAINER_TESTS:
        return type(value) in (dict, list, tuple)
    return test in _SHALLOW_TESTS or (test in _TENSOR_TESTS and type(value) in _TENSORS)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _SCALARS
