"""Reads the nodes of a graph that TorchDynamo captured, in whichever way a model spelled them."""

import re
from typing import Any

import torch
from torch.fx import Node

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

_IN_PLACE_OPERATOR = re.compile(r"setitem|i(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|x?or)")
# Where torch.nn.functional takes `inplace`, if it is given by position.
_IN_PLACE_POSITION = dict.fromkeys(("relu", "relu6", "silu", "hardswish", "hardsigmoid"), 1)
_IN_PLACE_POSITION |= {"mish": 1, "selu": 1, "elu": 2, "celu": 2, "leaky_relu": 2, "hardtanh": 3}
_IN_PLACE_POSITION |= {"threshold": 3, "rrelu": 4}
# `squeeze` is left out, since the trace's formula of its shape may not hold at other sizes.
_PURE_NAMES = """
    abs add and and_ arange bitwise_and bitwise_not bitwise_or bmm bool broadcast_to cat ceil clamp
    clamp_max clamp_min clip clone concat contiguous cos cumsum detach div double einsum embedding
    eq exp expand expand_as eye flatten flip float floor floor_divide floordiv full full_like gather
    ge gelu getitem gt index_select int interpolate invert layer_norm le linear linspace log log2
    logical_and logical_not logical_or long lt masked_fill matmul max maximum mean min minimum mm
    mod mul narrow ne neg new_full new_ones new_zeros ones ones_like or or_ outer pad permute pow
    reciprocal relu remainder repeat repeat_interleave reshape roll round rsqrt rsub scalar_tensor
    select sigmoid sign silu sin softmax softplus sqrt stack sub sum t tanh tensor to transpose tril
    triu truediv type type_as unflatten unsqueeze view where zeros zeros_like _to_copy
"""
_PURE = frozenset(_PURE_NAMES.split())


def name(node: Node) -> str:
    """The name of one of PyTorch's or Python's own functions or methods, and "" for all else."""
    target = node.target
    if "name" in node.meta:  # One of ours that stands in for it.
        return str(node.meta["name"])
    if node.op == "call_method":
        return str(target).strip("_") if str(target).startswith("__") else str(target)
    if node.op != "call_function":
        return ""
    module = getattr(target, "__module__", None) or ""
    if module.startswith("torch._ops"):
        known = module == "torch._ops.aten"
    else:
        known = module.partition(".")[0] in ("torch", "_operator", "builtins", "math")
        known &= not isinstance(target, torch._ops.HigherOrderOperator)
    return getattr(target, "__name__", "").partition(".")[0] if known else ""


def is_opaque(node: Node) -> bool:
    """Whether it is a call that may do anything with its operands."""
    ours = not node.meta.keys().isdisjoint(("operation", "constants", "formula", "restores"))
    return node.op.startswith("call") and not name(node) and not ours


def arguments(node: Node, names: str, **defaults: Any) -> dict[str, Any]:
    """The call's arguments by name. One that is left out has its default, or None."""
    keys = names.split()
    given = dict(zip(keys, node.args, strict=False), **node.kwargs)
    return dict.fromkeys(keys) | defaults | given


def listed(args: tuple[Any, ...]) -> list[Any]:
    """The items that a call takes either as one list or as separate arguments."""
    return list(args[0] if args and isinstance(args[0], tuple | list) else args)


def mutates(node: Node) -> bool:
    called = name(node)
    position = 3 if "dropout" in called else _IN_PLACE_POSITION.get(called, len(node.args))
    return bool(
        (called.endswith("_") and called not in ("and_", "or_", "not_", "is_"))
        or _IN_PLACE_OPERATOR.fullmatch(called)
        or node.kwargs.get("inplace")
        or node.kwargs.get("out") is not None
        or any(flag is True for flag in node.args[position : position + 1])
    )


def is_pure(node: Node) -> bool:
    """Whether it is known to write nothing, and to give the same result for the same arguments."""
    return name(node) in _PURE and not mutates(node)


def example(value: Any) -> Any:
    """The fake tensor, or other value, that stood for a node while it was traced."""
    return value.meta.get("example_value") if isinstance(value, Node) else None


def holds_tensors(node: Node) -> bool:
    scalars = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, torch.Size)
    return not isinstance(example(node), scalars)


def is_dense(value: Any, like: Any = None) -> bool:
    """Whether it is a tensor that kernels can take, with the type and device of `like`."""
    tensor, other = example(value), example(value if like is None else like)
    return (
        isinstance(tensor, torch.Tensor)
        and isinstance(other, torch.Tensor)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.dtype in DTYPES
        and tensor.device.type in ("cpu", "cuda")
        and (tensor.dtype, tensor.device) == (other.dtype, other.device)
    )


def hints(sizes: Any) -> list[Any]:
    """Sizes as they were in the traced call. Comparing the symbols would narrow the guards."""
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]


def memory_order(tensor: Any) -> tuple[int, ...]:
    """A traced tensor's axes, from the outermost in memory."""
    strides, axes = hints(tensor.stride()), range(tensor.ndim)
    return tuple(axes if None in strides else sorted(axes, key=lambda axis: -strides[axis]))


def per_axis(value: Any, axes: int) -> tuple[int, ...] | None:
    """A stride or the like for each axis, or None if it is only known when the graph runs."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    values *= axes if len(values) == 1 else 1
    return values if len(values) == axes and all(type(v) is int for v in values) else None
