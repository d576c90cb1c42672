"""Fits any operation into a native graph, from what its `prepare` says of operands of one size."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ..kernels.errors import KernelpickError
from ..kernels.problems import Shape
from ..kernels.strides import dense_strides
from ._blocks import Block
from ._moves import channels_last_strides
from ._operations import FusedOp, PreparedCall
from ._steps import SETTLE_AFTER, CallSite, Step

Form = tuple[Shape, Shape]
"""A shape, and strides in elements."""


class PlannedLayer:
    def __init__(
        self,
        operation: FusedOp,
        site: CallSite,
        forms: Sequence[Form],
        dtypes: Sequence[Any],
        shape: Shape,
        reuse_weights: bool,
        report: Callable[[KernelpickError], None],
    ) -> None:
        """`shape` is the result's."""
        operands = list(map(_stand_in, forms, dtypes))
        self.step = Step(operation, site, operands, reuse_weights, report)
        self._reuses = 0
        prepared, runner = self.step.prepared, None
        passing: Any = [None] * len(forms), (), ()
        if prepared is None:
            result = shape, _like(shape, forms[0])
        else:
            result = prepared.shape, prepared.strides
            native = isinstance(prepared.run, _native.Runner)
            if native and (found := _passing(prepared, forms, dtypes)):
                runner, passing = prepared.run, found
        self.is_native = runner is not None
        followers = len(operation.parts) - 1 if isinstance(operation, Block) else 0
        self.native = runner, result, *passing, followers
        """The fields of the planner's `PlannedLayer`."""

    def reuse(self, reuse_weights: bool) -> bool:
        """Counts another size that has this layer. A provisional kernel serves only a few."""
        self._reuses += 1
        return not self.step.provisional or (reuse_weights and self._reuses < SETTLE_AFTER)


@functools.lru_cache(8)
def _untouched(dtype: Any, elements: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(elements, dtype=dtype, device="cpu")


def _stand_in(form: Form, dtype: Any) -> Tensor:
    """A tensor to be looked at, but not read. Its memory is never written, so it takes none."""
    extent = sum([(size - 1) * stride for size, stride in zip(*form, strict=True)])
    return _untouched(dtype, 1 << max(24, extent.bit_length())).as_strided(*form)


def _like(shape: Shape, operand: Form) -> Shape:
    """The strides that PyTorch's own result is likeliest to have."""
    channels_last = len(shape) == len(operand[0]) in (4, 5) and operand[1][1] == 1
    return channels_last_strides(shape) if channels_last else dense_strides(shape, 1)


def _passing(prepared: PreparedCall, forms: Sequence[Form], dtypes: Sequence[Any]) -> Any:
    """How the operands reach the runner: the order that each must first be copied into, if any;
    each of the runner's inputs, as a view of one; and the result's strides. None if no order of
    the operands lets `arrange` do without a copy."""
    operands = [_meta(form, dtype) for form, dtype in zip(forms, dtypes, strict=True)]
    orders: list[Shape | None] = [None] * len(forms)
    untried = [_orders(len(shape)) for shape, _ in forms]
    while True:
        arranged = prepared.arrange(*operands)
        sources = [-1 if each is None else _source(each, operands) for each in arranged]
        if None not in sources:
            break
        copied = [index for index in range(len(operands)) if index not in sources]
        if not copied:
            return None
        for index in copied:
            orders[index] = order = next(untried[index], None)
            if order is None or dtypes[index] != torch.float32:
                return None
            operands[index] = torch.empty_permuted(forms[index][0], order, **_META_FLOAT32)
    arguments = [
        (-1, 0, ())
        if each is None
        else (source, each.storage_offset() * each.itemsize, _steps(each))
        for source, each in zip(sources, arranged, strict=True)
    ]
    target = prepared.target(_meta((prepared.shape, prepared.strides), torch.float32))
    return orders, arguments, _steps(target)


_META_FLOAT32 = {"dtype": torch.float32, "device": "meta"}


def _meta(form: Form, dtype: Any) -> Tensor:
    return torch.empty_strided(*form, dtype=dtype, device="meta")


def _orders(rank: int) -> Iterator[Shape]:
    """Row-major, channels last, and with its matrices transposed."""
    yield tuple(range(rank))
    if rank >= 2:
        yield 0, *range(2, rank), 1
        yield *range(rank - 2), rank - 1, rank - 2


def _source(view: Tensor, operands: Sequence[Tensor]) -> int | None:
    return next((i for i, each in enumerate(operands) if torch._C._is_alias_of(view, each)), None)


def _steps(tensor: Tensor) -> list[int]:
    """Strides as a runner takes them."""
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
