"""The rules for views, and for calls that only move values."""

from typing import Any

import torch
from torch.fx import Node

from .. import _calls
from .._calls import example
from .images import as_image, on_images
from .rules import (
    RULES,
    SPLITS,
    Expr,
    as_number,
    as_size,
    axis_of,
    is_legacy_empty,
    require,
    reshape,
    rule,
    shape_of,
    sliced,
)


def _listed(args: tuple[Any, ...], by_name: Any) -> Any:
    """Axes or sizes, given by position or by name."""
    items = by_name or _calls.listed(args)
    require(isinstance(items, tuple | list))
    return items


@rule("view view_as reshape reshape_as flatten unflatten unsqueeze squeeze", view=True)
def _reshaped(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    require(not _calls.mutates(node))
    return reshape(input, shape_of(node))


@rule("expand expand_as broadcast_to", view=True)
def _expand(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    return Expr("expand", [input], sizes=shape_of(node))


@rule("to float type_as detach contiguous", view=True)
@rule("clone")
def _unchanged(node: Node, input: Any, *args: Any, **kwargs: Any) -> Any:
    return input


@rule("permute", view=True)
def _permute(node: Node, input: Any, *axes: Any, dims: Any = None) -> Expr:
    return Expr("permute", [input], [axis_of(input, axis) for axis in _listed(axes, dims)])


@rule("transpose swapaxes", view=True)
def _transpose(node: Node, input: Any, dim0: Any, dim1: Any) -> Expr:
    axes, a, b = list(range(len(shape_of(input)))), axis_of(input, dim0), axis_of(input, dim1)
    axes[a], axes[b] = b, a
    return Expr("permute", [input], axes)


@rule("t getattr", view=True)
def _transposed(node: Node, input: Any, attribute: str = "T") -> Any:
    require(attribute in ("T", "mT"))
    if attribute == "mT":
        return RULES["transpose"](node, input, -2, -1)
    return Expr("permute", [input], range(len(shape_of(input)))[::-1])


@rule("narrow", view=True)
def _narrow(node: Node, input: Any, dim: Any, start: Any, length: Any) -> Expr:
    return sliced(input, axis_of(input, dim), as_size(start), as_size(length))


@rule("select", view=True)
def _select(node: Node, input: Any, dim: Any, index: Any) -> Expr:
    return reshape(sliced(input, axis_of(input, dim), as_size(index), 1), shape_of(node))


@rule("getitem", view=True)
def _index(node: Node, input: Any, index: Any) -> Expr:
    if _calls.name(input) in SPLITS:
        return _piece(node, input, index)
    items = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in items:
        at, taken = items.index(Ellipsis), sum(item not in (None, Ellipsis) for item in items)
        items[at : at + 1] = [slice(None)] * (len(shape_of(input)) - taken)
    x, axes, sizes = input, iter(range(len(shape_of(input)))), iter(shape_of(node))
    for item in items:
        if item is None:
            next(sizes)
        elif isinstance(item, slice):
            step = 1 if item.step is None else item.step
            require(type(step) is int)
            x = sliced(x, next(axes), as_size(item.start or 0), next(sizes), step)
        else:
            start = as_size(item)
            x = sliced(x, next(axes), start, 1)
    return reshape(x, shape_of(node))


def _piece(node: Node, split: Node, index: Any) -> Expr:
    """One of the tensors that a split gives."""
    unbinds = _calls.name(split) == "unbind"
    call = _calls.arguments(split, "input dim" if unbinds else "input sizes dim", dim=0)
    require(type(index) is int and index >= 0 and "axis" not in call)
    axis = axis_of(call["input"], call["dim"])
    if unbinds:
        return reshape(sliced(call["input"], axis, index, 1), shape_of(node))
    start = sum(piece.shape[axis] for piece in example(split)[:index])
    return sliced(call["input"], axis, start, shape_of(node)[axis])


@rule("cat concat concatenate")
def _concatenate(node: Node, tensors: Any, dim: Any = 0) -> Expr:
    require(isinstance(tensors, tuple | list))
    parts = [part for part in tensors if not is_legacy_empty(part)]
    require(parts)
    return Expr("concat", parts, [axis_of(node, dim)])


@rule("stack")
def _stack(node: Node, tensors: Any, dim: Any = 0) -> Expr:
    require(isinstance(tensors, tuple | list))
    shape, axis = shape_of(node), axis_of(node, dim)
    shape[axis] = 1
    return Expr("concat", [reshape(part, shape) for part in tensors], [axis])


@rule("flip")
def _flip(node: Node, input: Any, *axes: Any, dims: Any = None) -> Any:
    x = input
    for dim in _listed(axes, dims):
        x = Expr("flip", [x], [axis_of(input, dim)])
    require(x is not input)
    return x


@rule("repeat")
def _repeat(node: Node, input: Any, *args: Any, repeats: Any = None) -> Expr:
    counts = list(map(as_size, _listed(args, repeats)))
    require(len(counts) == len(shape_of(node)))
    sizes = [1] * (len(counts) - len(shape_of(input))) + shape_of(input)
    # Each repeated axis gets one before it, along which the values are the same.
    single, repeated = [], []
    for count, size in zip(counts, sizes, strict=True):
        once = type(count) is int and count == 1
        single += [size] if once else [1, size]
        repeated += [size] if once else [count, size]
    return reshape(Expr("expand", [reshape(input, single)], sizes=repeated), shape_of(node))


@rule("roll")
def _roll(node: Node, input: Any, shifts: Any, dims: Any) -> Expr:
    shifts, dims = (each if isinstance(each, tuple | list) else [each] for each in (shifts, dims))
    require(dims and len(shifts) == len(dims))
    x = input
    for shift, dim in zip(shifts, dims, strict=True):
        size = shape_of(input)[axis := axis_of(input, dim)]
        wrapped = as_size(shift) % torch.sym_max(size, 1)
        if type(wrapped) is not int or wrapped:
            parts = [sliced(x, axis, size - wrapped, wrapped), sliced(x, axis, 0, size - wrapped)]
            x = Expr("concat", parts, [axis])
    require(x is not input)
    return x  # type: ignore[no-any-return]


def _is_never_negative(value: Any) -> bool:
    size = as_size(value)
    return bool(size >= 0 if type(size) is int else size.node.expr.is_nonnegative)


@rule("pad")
def _pad(node: Node, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Expr:
    require(isinstance(pad, tuple | list))
    sides = [side for axis in range(len(pad) - 2, -1, -2) for side in pad[axis : axis + 2]]
    require(all(map(_is_never_negative, sides)))  # That would crop.
    if mode == "constant":
        margins = [0] * (2 * len(shape_of(input)) - len(sides)) + list(map(as_size, sides))
        return Expr("pad", [input], sizes=margins, number=as_number(value or 0))
    require(mode in ("reflect", "replicate") and len(sides) in (2, 4, 6))
    require(all(type(side) is int for side in sides))
    integers = as_image(sides[::2], 0) + as_image(sides[1::2], 0)
    return on_images(node, input, len(sides) // 2, f"pad_{mode}", integers)


@rule("pixel_shuffle")
def _pixel_shuffle(node: Node, input: Any, upscale_factor: Any) -> Expr:
    require(len(shape_of(input)) == 4)
    (n, _, h, w), c, r = shape_of(input), shape_of(node)[1], as_size(upscale_factor)
    # Merging the axes in this order keeps the channels last.
    blocks = Expr("permute", [reshape(input, [n, c, r, r, h, w])], [0, 4, 2, 5, 3, 1])
    return Expr("permute", [reshape(blocks, [n, h * r, w * r, c])], [0, 3, 1, 2])
