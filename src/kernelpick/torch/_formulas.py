"""Recognises a module without children by what it computes, whatever its class is called.

Its `forward` is first followed on a symbol. That lists its calls, and shows that it branches on
neither the values nor the sizes of its input. Two such formulas, of smooth arithmetic alone, that
agree on random numbers agree everywhere.
"""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import functional

from . import _autocast, _calls

_SHAPING = {"getattr", "getitem", "size", "view", "reshape", "contiguous"}
_AFFINE = _SHAPING | {"linear", "addmm", "matmul", "add"}
_TANH_GELU = {"add", "mul", "truediv", "pow", "tanh"}
_CASTS = {"getattr", "to", "float", "type_as"}
_RMS_NORM = _CASTS | {"add", "mul", "truediv", "pow", "square", "mean", "sqrt", "rsqrt"}
_MODULE_FIELDS = frozenset(vars(nn.Module()))

tanh_gelu = functools.partial(functional.gelu, approximate="tanh")


class Affine(NamedTuple):
    """`x @ matrix + bias`."""

    matrix: Tensor
    bias: Tensor | None


class RmsNorm(NamedTuple):
    """`x * rsqrt(mean(x²) + eps) * weight`, over the last axis."""

    weight: Tensor
    eps: float

    def apply(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, self.weight.shape, self.weight, self.eps)


class TanhGelu:
    """GELU by its approximation with tanh."""


def formula_of(module: nn.Module) -> Affine | RmsNorm | TanhGelu | None:
    """Its tensors share the parameters' memory."""
    given = [each for each in module._parameters.values() if each is not None]
    if not all(map(_is_dense, given)) or len({each.dtype for each in given}) > 1:
        return None
    tensors = sorted((each.detach() for each in given), key=Tensor.dim, reverse=True)
    ranks = [tensor.ndim for tensor in tensors]
    if ranks not in ([], [1], [2], [2, 1]):
        return None
    bias = tensors[1] if tensors[1:] else None
    if type(module).forward is nn.Linear.forward:
        is_stored = module._parameters.keys() == {"weight", "bias"} and ranks[:1] == [2]
        return Affine(tensors[0].t(), bias) if is_stored else None
    calls = _straight_calls(module)
    names = set(map(_calls.name, calls))
    with torch.no_grad(), _autocast.region(None):
        if not ranks and "tanh" in names and names <= _TANH_GELU:
            x = torch.linspace(-12, 12, 96, dtype=torch.float64).view(2, 3, -1)
            return TanhGelu() if _agrees(module, tanh_gelu, x, 1e-9) else None
        if ranks == [1] and "mean" in names and names <= _RMS_NORM:
            return _rms_norm(module, calls, tensors[0])
        if ranks[:1] == [2] and names and names <= _AFFINE and not any(map(_slices, calls)):
            return _affine(module, tensors[0], bias)
    return None


def _is_dense(tensor: Tensor) -> bool:
    return (
        type(tensor) is nn.Parameter
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.dtype in _calls.DTYPES
        and tensor.numel() > 0
    )


class _Follower(GraphAppendingTracer):  # type: ignore[misc]
    def create_arg(self, value: Any) -> Any:
        return None if isinstance(value, Tensor) else super().create_arg(value)


def _straight_calls(module: nn.Module) -> list[Node]:
    """The calls of a `forward` that takes one tensor, never branches on it, and keeps nothing."""
    own = (value for key, value in vars(module).items() if key not in _MODULE_FIELDS)
    if module._buffers or any(isinstance(value, list | dict | set | Tensor) for value in own):
        return []
    graph, twin = Graph(), copy.copy(module)
    try:
        result = twin.forward(Proxy(graph.placeholder("x"), _Follower(graph)))
    except Exception:  # It is the model's own code, which may object to a symbol in any way.
        return []
    before, after = vars(module).values(), vars(twin).values()
    is_pure = len(before) == len(after) and all(map(operator.is_, before, after))
    return list(graph.nodes)[1:] if is_pure and isinstance(result, Proxy) else []


def _slices(node: Node) -> bool:
    """Whether it indexes anything but a shape. That may cut only inputs larger than the probe."""
    return _calls.name(node) == "getitem" and not (
        isinstance(whole := node.args[0], Node)
        and (_calls.name(whole) == "size" or whole.args[1:] == ("shape",))
    )


def _affine(module: nn.Module, weight: Tensor, bias: Tensor | None) -> Affine | None:
    for matrix in (weight, weight.t()):
        wanted = functools.partial(functional.linear, weight=matrix.t(), bias=bias)
        x = _random(len(matrix), weight.dtype)
        if all(_agrees(module, wanted, each) for each in (x, x[0], x[None])):
            return Affine(matrix, bias)
    return None


def _rms_norm(module: nn.Module, calls: list[Node], weight: Tensor) -> RmsNorm | None:
    added = [node.args[1] for node in calls if _calls.name(node) == "add"]
    if weight.dtype != torch.float32 or len(added) != 1 or not isinstance(added[0], float):
        return None
    [eps], x = added, _random(len(weight), weight.dtype)
    x[0] *= eps**0.5  # Only such small values show where eps is added.
    norm = RmsNorm(weight, eps)
    return norm if _agrees(module, norm.apply, x) else None


def _random(width: int, dtype: torch.dtype) -> Tensor:
    """It leaves the random numbers that the model samples with alone."""
    return torch.randn(2, 3, width, generator=torch.Generator().manual_seed(0)).to(dtype)


def _agrees(
    module: nn.Module, formula: Callable[[Tensor], Tensor], x: Tensor, tolerance: float = 0
) -> bool:
    try:
        theirs, ours = module.forward(x.clone()), formula(x)
    except (RuntimeError, IndexError):  # It takes another shape.
        return False
    limit = (tolerance or 8 * torch.finfo(x.dtype).eps) * ours.double().norm()
    alike = (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
    return alike and bool((theirs.double() - ours).norm() <= limit)
