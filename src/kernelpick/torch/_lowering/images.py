"""The rules for pooling and resizing."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from .. import _calls
from .rules import (
    Expr,
    as_number,
    require,
    reshape,
    rule,
    shape_of,
)


def on_images(
    node: Node, x: Node, axes: int, op: str, integers: Sequence[int] = (), sized: bool = False
) -> Expr:
    """Or on volumes. A batch of one-dimensional signals goes through as images of one row."""
    require(len(shape_of(x)) == 2 + axes)
    before, after = ([*s[:2], 1, s[2]] if axes == 1 else s for s in (shape_of(x), shape_of(node)))
    images = Expr(op, [reshape(x, before)], integers, after[2:] if sized else ())
    return reshape(images, shape_of(node))


def as_image(values: Sequence[int], neutral: int) -> list[int]:
    """One for each axis, where a one-dimensional signal gains a first."""
    return [neutral, *values] if len(values) == 1 else list(values)


def _flag(value: Any, axes: int) -> list[int]:
    return as_image([int(bool(value))] * axes, 0)


def _windows(node: Node, window: Any, stride: Any, padding: Any) -> tuple[int, list[int]]:
    """The number of axes, and the geometry along each."""
    axes, geometry = int(_calls.name(node)[-2]), []
    for value, neutral in ((window, 1), (stride or window, 1), (padding, 0)):
        require(sizes := _calls.per_axis(value, axes))
        geometry += as_image(sizes or (), neutral)
    return axes, geometry


@rule("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    names = "input kernel_size stride padding ceil_mode count_include_pad divisor_override"
    call = _calls.arguments(node, names, padding=0, count_include_pad=True)
    require(call["divisor_override"] is None)
    axes, geometry = _windows(node, call["kernel_size"], call["stride"], call["padding"])
    flags = _flag(call["ceil_mode"], axes) + _flag(call["count_include_pad"], axes)
    return on_images(node, input, axes, "average_pool", geometry + flags)


@rule("max_pool1d max_pool3d")
def _max_pool(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    names = "input kernel_size stride padding dilation ceil_mode"
    call = _calls.arguments(node, names, padding=0, dilation=1)
    axes, geometry = _windows(node, call["kernel_size"], call["stride"], call["padding"])
    require(_calls.per_axis(call["dilation"], axes) == (1,) * axes)
    return on_images(node, input, axes, "max_pool", geometry + _flag(call["ceil_mode"], axes))


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_pool(node: Node, input: Any, output_size: Any) -> Expr:
    return on_images(node, input, int(_calls.name(node)[-2]), "adaptive_pool", sized=True)


@rule("interpolate")
def _interpolate(node: Node, input: Any, *args: Any, **kwargs: Any) -> Expr:
    names = "input size scale_factor mode align_corners recompute_scale_factor antialias"
    call, axes = _calls.arguments(node, names, mode="nearest"), len(shape_of(input)) - 2
    require(axes in (1, 2, 3) and not call["antialias"])
    if (given := call["scale_factor"]) is not None and not call["recompute_scale_factor"]:
        # PyTorch steps by any other factor itself, and not by the ratio of the sizes.
        factors = given if isinstance(given, tuple | list) else [given]
        require(all(as_number(factor).is_integer() for factor in factors))
    if call["mode"] == "nearest":
        return on_images(node, input, axes, "resize_nearest", sized=True)
    require(call["mode"] in ("linear", "bilinear", "trilinear"))
    corners = _flag(call["align_corners"], axes)
    return on_images(node, input, axes, "resize_linear", corners, sized=True)
