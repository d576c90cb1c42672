"""Winograd's transforms, derived in exact arithmetic and written out as C++.

The build runs this file as a script, so it imports nothing of the package.
"""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

Row = tuple[Fraction, ...]
Matrix = tuple[Row, ...]

# Finite interpolation points by the number of products; infinity is the last. Pairs of opposite
# sign share half of their arithmetic, and binary fractions keep the coefficients exact.
# Each set has the least amplification among the symmetric sets of eighths; for 11 products, among
# those near it.
_POINTS = {
    3: "1 -1",
    4: "0 1 -1",
    5: "3/8 -3/8 5/4 -5/4",
    6: "0 5/8 -5/8 3/2 -3/2",
    7: "1/4 -1/4 7/8 -7/8 7/4 -7/4",
    8: "0 1 -1 1/2 -1/2 2 -2",
    11: "1/4 -1/4 5/8 -5/8 7/8 -7/8 3/2 -3/2 5/2 -5/2",
}


@dataclass(frozen=True)
class Transform:
    """y = AT ((G g)[weight_of] * (BT d)) gives `outputs` results of a filter g along one axis."""

    outputs: int
    taps: int
    stride: int
    AT: Matrix
    G: Matrix
    BT: Matrix
    weight_of: tuple[int, ...]
    """The row of G that each product uses. Only strided transforms use one twice."""

    @property
    def inputs(self) -> int:
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def products(self) -> int:
        return len(self.BT)

    @functools.cached_property
    def amplification(self) -> float:
        """How much larger the rounding errors of the products are than a direct sum's."""
        power = sum(
            row[j] ** 2 * sum(v * v for v in self.G[g]) * sum(v * v for v in self.BT[j])
            for row in self.AT
            for j, g in enumerate(self.weight_of)
        )
        return math.sqrt(power / (self.outputs * self.taps))


@functools.cache
def transform(outputs: int, taps: int, stride: int = 1) -> Transform:
    """F(outputs, taps). A strided filter is split into its phases, each with its own transform."""
    if stride > 1:
        return _polyphase(outputs, taps, stride)
    if taps == 1:
        identity = tuple(_unit(i, outputs) for i in range(outputs))
        return Transform(outputs, 1, 1, identity, (_unit(0, 1),), identity, (0,) * outputs)
    size = outputs + taps - 1
    points = [Fraction(text) for text in _POINTS[size].split()]
    g, bt = [], []
    for point in points:
        others = [other for other in points if other != point]
        scale = math.prod(point - other for other in others)
        g.append(tuple(point**i / scale for i in range(taps)))
        bt.append((*_from_roots(others), Fraction(0)))
    g.append(_unit(taps - 1, taps))
    bt.append(_from_roots(points))
    at = tuple((*(p**i for p in points), Fraction(i == outputs - 1)) for i in range(outputs))
    return Transform(outputs, taps, 1, at, tuple(g), tuple(bt), tuple(range(size)))


def _polyphase(outputs: int, taps: int, stride: int) -> Transform:
    inputs = (outputs - 1) * stride + taps
    at: list[Row] = [()] * outputs
    g: list[Row] = []
    bt: list[Row] = []
    weight_of: list[int] = []
    for phase in range(min(stride, taps)):
        part = transform(outputs, len(range(phase, taps, stride)))
        at = [left + right for left, right in zip(at, part.AT, strict=True)]
        weight_of += [len(g) + row for row in part.weight_of]
        g += [_spread(row, phase, stride, taps) for row in part.G]
        bt += [_spread(row, phase, stride, inputs) for row in part.BT]
    return Transform(outputs, taps, stride, tuple(at), tuple(g), tuple(bt), tuple(weight_of))


def _spread(row: Row, start: int, step: int, length: int) -> Row:
    spread = [Fraction(0)] * length
    spread[start::step] = row
    return tuple(spread)


def _unit(index: int, length: int) -> Row:
    return tuple(Fraction(i == index) for i in range(length))


def _from_roots(roots: Sequence[Fraction]) -> Row:
    """The coefficients of the monic polynomial with these roots, lowest power first."""
    zero = Fraction(0)
    poly: Row = (Fraction(1),)
    for root in roots:
        poly = tuple(a - root * b for a, b in zip((zero, *poly), (*poly, zero), strict=True))
    return poly


Terms = list[tuple[Fraction, str]]


def _sum(terms: Terms) -> str:
    """A chain of multiply-adds that starts from a term with no coefficient, if there is one."""
    text = ""
    for coefficient, name in sorted((t for t in terms if t[0]), key=lambda t: t[0] != 1):
        product = name if abs(coefficient) == 1 else f"{float(abs(coefficient))!r}f * {name}"
        text += f" {'-' if coefficient < 0 else '+'} {product}"
    return text.removeprefix(" + ").strip()


def _mirrored(first: Row, second: Row) -> bool:
    """Whether the two differ in signs alone, some but not all."""
    same = [a == b for a, b in zip(first, second, strict=True) if a]
    return [*map(abs, first)] == [*map(abs, second)] and any(same) and not all(same)


def _by_row_pairs(matrix: Matrix) -> list[str]:
    """Mirrored rows are computed as even + odd and even - odd."""
    lines, i = [], 0
    while i < len(matrix):
        terms = [(v, f"in[{j}]") for j, v in enumerate(matrix[i])]
        if i + 1 == len(matrix) or not _mirrored(matrix[i], matrix[i + 1]):
            lines.append(f"out[{i}] = {_sum(terms)};")
            i += 1
            continue
        halves: list[Terms] = [[], []]
        for term, other in zip(terms, matrix[i + 1], strict=True):
            if other:
                halves[term[0] != other].append(term)
        scales = [half[-1][0] for half in halves]
        for name, half, scale in zip(("even", "odd"), halves, scales, strict=True):
            lines.append(f"const V {name}{i} = {_sum([(v / scale, x) for v, x in half])};")
        for row, sign in ((i, 1), (i + 1, -1)):
            both = [(scales[0], f"even{i}"), (sign * scales[1], f"odd{i}")]
            lines.append(f"out[{row}] = {_sum(both)};")
        i += 2
    return lines


def _by_column_pairs(matrix: Matrix) -> list[str]:
    """The inputs of mirrored columns are added and subtracted once, for all rows."""
    columns = list(zip(*matrix, strict=True))
    rows: list[Terms] = [[] for _ in matrix]
    lines, j = [], 0
    while j < len(columns):
        paired = j + 1 < len(columns) and _mirrored(columns[j], columns[j + 1])
        if paired:
            lines.append(f"const V sum{j} = in[{j}] + in[{j + 1}], gap{j} = in[{j}] - in[{j + 1}];")
        for terms, row in zip(rows, matrix, strict=True):
            name = f"in[{j}]" if not paired else f"sum{j}" if row[j] == row[j + 1] else f"gap{j}"
            terms.append((row[j], name))
        j += 1 + paired
    return lines + [f"out[{i}] = {_sum(terms)};" for i, terms in enumerate(rows)]


def header(transforms: Iterable[Transform], qualifiers: str) -> str:
    """Specialisations of `Transform<outputs, taps, stride>`, for C++ and CUDA alike.

    Each has `input`, `filter` and `output`, which apply BT, G and AT to an array of scalars or
    vectors. `in` and `out` must not overlap.
    """
    lines = ["#pragma once", "template <int Outputs, int Taps, int Stride = 1> struct Transform;"]
    for t in transforms:
        weight_of = "".join(f"product == {j} ? {g} : " for j, g in enumerate(t.weight_of))
        lines += [
            f"template <> struct Transform<{t.outputs}, {t.taps}, {t.stride}> {{",
            f"  static constexpr int kOutputs = {t.outputs}, kTaps = {t.taps},",
            f"      kStride = {t.stride}, kInputs = {t.inputs}, kProducts = {t.products},",
            f"      kWeights = {len(t.G)};",
            f"  static constexpr double kAmplification = {t.amplification!r};",
            f"  static {qualifiers} constexpr int weight_of(int product) {{",
            f"    return {weight_of}0;",
            "  }",
        ]
        for name, body in (
            ("input", _by_row_pairs(t.BT)),
            ("filter", _by_row_pairs(t.G)),
            ("output", _by_column_pairs(t.AT)),
        ):
            lines.append(f"  template <class V> static {qualifiers}")
            lines += [f"  void {name}(const V* in, V* out) {{", *(f"    {s}" for s in body), "  }"]
        lines.append("};")
    return "\n".join(lines) + "\n"


def _all_transforms() -> list[Transform]:
    odd_filters = [
        transform(outputs, taps, stride)
        for stride in (1, 2)
        for taps in (3, 5, 7)
        for outputs in range(2, 7)
        if outputs + -(-taps // stride) - 1 in _POINTS
    ]
    phases = [transform(outputs, 2) for outputs in range(3, 7)]
    segments = [transform(taps, taps) for taps in (4, 6)]
    return [transform(1, 1), *odd_filters, *phases, *segments]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(header(_all_transforms(), "__attribute__((always_inline))"))
