"""Recognises the functions that exporters write out as formulas: activations and norms."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.polynomial import polynomial

from ._program import Line, Readers, line, number, scaled
from ._sizes import known_as

# Exporters round constants such as 1/√2 to float32, or to seven digits.
_TOLERANCE = 1e-6
_TANH_SLOPE = math.sqrt(2 / math.pi)
_FUNCTIONS = "add", "subtract", "multiply", "divide", "maximum", "minimum", "leaky_relu"


def both_ways(x: Line, op: str) -> Iterator[tuple[Line, Line]]:
    """The operands in either order, if the line is that commutative function."""
    if x.op == op:
        yield x.operands[0], x.operands[1]
        yield x.operands[1], x.operands[0]


def with_number(x: Line, op: str) -> tuple[Line, float] | None:
    """The other operand and the number, if the line is that commutative function of the two."""
    return next(((a, b.number) for a, b in both_ways(x, op) if b.number is not None), None)


def unscaled(x: Line) -> tuple[Line, float]:
    """The line as a multiple of another. Factors so large that order could matter stay apart."""
    found = with_number(x, "multiply")
    if x.op == "divide" and x.operands[1].number:
        found = x.operands[0], 1 / x.operands[1].number
    return found if found and 1e-6 < abs(found[1]) < 1e6 else (x, 1.0)


def simplify(x: Line, _: Readers) -> Line | None:
    """Drops what changes nothing, and joins two scalings or two transpositions."""
    if x.op in _FUNCTIONS:
        for side, (a, b) in enumerate([x.operands, x.operands[::-1]]):
            if a.op == "constant" and a.shape and a.shape == b.shape and b.op != "constant":
                operands = [number(a.options["value"]), b]
                x = dataclasses.replace(x, operands=operands[::-1] if side else operands)
                break
    if (found := with_number(x, "add")) and found[1] == 0:
        return found[0]
    inner, outer_factor = unscaled(x)
    core, inner_factor = unscaled(inner)
    if inner is not x and math.isclose(outer_factor * inner_factor, 1, rel_tol=_TOLERANCE / 10):
        return core
    if core is not inner:
        return scaled(core, outer_factor * inner_factor)
    if x.op == "transpose" and x.options and (first := x.operands[0]).op == x.op and first.options:
        order = [first.options["perm"][axis] for axis in x.options["perm"]]
        x = line("transpose", first.operands[0], perm=order)
        return first.operands[0] if order == sorted(order) else x
    return x


def _coefficients(formula: Line, x: Line, depth: int = 8) -> Sequence[float] | None:
    """The formula as a polynomial in x, from the constant term up."""
    if formula is x:
        return [0, 1]
    if formula.number is not None:
        return [formula.number]
    if not depth or formula.op not in ("add", "multiply", "divide"):
        return None
    a, b = (_coefficients(each, x, depth - 1) for each in formula.operands)
    if a is None or b is None or (formula.op == "divide" and (len(b) > 1 or not b[0])):
        return None
    if formula.op == "divide":
        return [each / b[0] for each in a]
    with np.errstate(all="ignore"):
        return list((polynomial.polyadd if formula.op == "add" else polynomial.polymul)(a, b))


def _is_polynomial(formula: Line, x: Line, *wanted: float) -> bool:
    found = _coefficients(formula, x) or ()
    return len(found) == len(wanted) and np.allclose(found, wanted, _TOLERANCE, 0)


def _gate(gate: Line, x: Line) -> tuple[str, float] | None:
    """The activation of which `gate` times x is a multiple, and that multiple."""
    if gate.op == "sigmoid" and gate.operands[0] is x:
        return "silu", 1
    if (found := with_number(gate, "add")) and found[1] == 1:
        curve = found[0]
        if curve.op == "erf" and _is_polynomial(curve.operands[0], x, 0, math.sqrt(0.5)):
            return "gelu", 2
        cubic = 0, _TANH_SLOPE, 0, 0.044715 * _TANH_SLOPE
        if curve.op == "tanh" and _is_polynomial(curve.operands[0], x, *cubic):
            return "gelu_tanh", 2
    if (upper := with_number(gate, "minimum")) and (lower := with_number(upper[0], "maximum")):
        top = upper[1]
        if top in (1, 6) and lower[1] == 0 and _is_polynomial(lower[0], x, top / 2, top / 6):
            return "hardswish", top
    return None


def activation(product: Line, _: Readers) -> Line | None:
    for factor, other in both_ways(product, "multiply"):
        gate, gate_scale = unscaled(other)
        for x, scale in ((factor, 1.0), unscaled(factor)):
            if found := _gate(gate, x):
                return scaled(Line(found[0], [x], shape=x.shape), found[1] * scale * gate_scale)
    return None


def _last_axes(mean: Line) -> int:
    """How many axes the line averages, if it is a mean that keeps them and they are the last."""
    if mean.op != "mean" or not mean.options["keepdims"]:
        return 0
    rank = mean.operands[0].rank or 0
    axes = sorted(axis - rank if axis >= 0 else axis for axis in mean.options.get("axes", ()))
    return len(axes) if axes == list(range(-len(axes), 0)) else 0


def _quotients(x: Line) -> Iterator[tuple[Line, Line]]:
    if x.op == "divide":
        yield x.operands[0], x.operands[1]
    for a, b in both_ways(x, "multiply"):
        if b.op == "divide" and b.operands[0].number == 1:
            yield a, b.operands[1]


def norm(quotient: Line, _: Readers) -> Line | None:
    """x / sqrt(mean(x²) + ε), where x may be a difference from its own mean."""
    for x, root in _quotients(quotient):
        if root.op != "sqrt" or not (found := with_number(root.operands[0], "add")):
            continue
        mean, epsilon = found
        if not (axes := _last_axes(mean)) or not 0 <= epsilon < math.inf:
            continue
        square = mean.operands[0]
        if square.op != "multiply" or square.operands != [x, x]:
            continue
        if x.op == "subtract":
            source, centre = x.operands
            if _last_axes(centre) == axes and centre.operands[0] is source:
                return line("layer_norm", source, axis=-axes, epsilon=epsilon)
        return line("rms_norm", x, axis=-axes, epsilon=epsilon)
    return None


def _comes_from_convolution(x: Line) -> bool:
    while x.op in (*_FUNCTIONS, "pad"):
        x = next(
            (each for each in x.operands if each.op not in ("input", "constant")), x.operands[0]
        )
    return x.op in ("conv", "conv_transpose")


def _is_filled(x: Line, value: float) -> bool:
    return x.is_weight and bool((x.array == value).all())


def instance_norm(x: Line, _: Readers) -> Line | None:
    """A norm of each channel of an image, as a `group_norm`, which leaves the channels last."""
    if x.op != "layer_norm" or not x.shape or len(x.shape) + x.options["axis"] != 2:
        return None
    if not isinstance(x.shape[1], int) or not _comes_from_convolution(x.operands[0]):
        return None
    return line("group_norm", *x.operands, num_groups=x.shape[1], epsilon=x.options["epsilon"])


def group_norm(x: Line, _: Readers) -> Line | None:
    """PyTorch writes an instance norm of (N, groups, -1), between two reshapes."""
    if x.op != "reshape" or (normed := x.operands[0]).op != "group_norm" or not normed.operands[2:]:
        return None
    (split, scale, shift), groups = normed.operands, normed.options["num_groups"]
    if split.op != "reshape" or not _is_filled(scale, 1) or not _is_filled(shift, 0):
        return None
    image = split.operands[0]
    if not image.shape or tuple(map(known_as, x.options["shape"])) != image.shape:
        return None
    channels = image.shape[1] if image.shape[1:] else None
    if not isinstance(channels, int) or not isinstance(groups, int) or channels % groups:
        return None
    is_split = split.shape and split.shape[:2] == (image.shape[0], groups)
    return line("group_norm", image, **normed.options) if is_split else None


def norm_parameters(x: Line, readers: Readers) -> Line | None:
    """Takes into a norm the scale, and then the shift, that follow it."""
    for normed, parameter in (*both_ways(x, "multiply"), *both_ways(x, "add")):
        count = 1 if x.op == "multiply" else 2
        if normed.op not in ("layer_norm", "rms_norm")[: 3 - count] or readers[normed] > 1:
            continue
        if len(normed.operands) != count or not parameter.is_weight:
            continue
        axis, row = normed.options["axis"], parameter.shape or ()
        known = normed.shape[axis:] if normed.shape else ("",) * -axis
        fits = (a == b or (isinstance(a, str) and b != 1) for a, b in zip(known, row, strict=False))
        if len(row) == -axis and all(fits):
            return dataclasses.replace(normed, operands=[*normed.operands, parameter])
    return None
