"""Charts as inline SVG. The page's style sheet gives them their colours."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape

WIDTH, HEIGHT = 520, 310
# The margins hold the labels at the larger size that the style sheet gives them on a phone.
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, WIDTH - 28, 22, HEIGHT - 48


def short(value: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"


def percent(value: float) -> str:
    return f"{100 * value:.3g}%"


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]
    """The first and the last are its ends."""
    words: Callable[[float], str] = short
    logarithmic: bool = False

    @classmethod
    def linear(
        cls, title: str, values: Iterable[float], words: Callable[[float], str] = percent
    ) -> "Axis":
        low, high = min(values := list(values)), max(values)
        rough = max(high - low, 0.004) / 4
        power = 10 ** math.floor(math.log10(rough))
        step = next(m * power for m in (1, 2, 5, 10) if m * power >= rough)
        last = math.ceil(high / step - 1e-9)
        first = min(math.floor(low / step + 1e-9), last - 1)
        return cls(title, [index * step for index in range(first, last + 1)], words)

    @classmethod
    def powers(
        cls,
        title: str,
        values: Iterable[float],
        base: int = 10,
        words: Callable[[float], str] = short,
    ) -> "Axis":
        logs = [math.log(value, base) for value in values]
        first = math.floor(min(logs))
        last = max(math.ceil(max(logs)), first + 1)
        stride = math.ceil((last - first) / 8)
        return cls(title, [base**p for p in range(first, last + stride, stride)], words, True)

    def share(self, value: float) -> float:
        scale: Callable[[float], float] = math.log if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(value) - low) / (high - low)


def _x(share: float) -> float:
    return round(_LEFT + share * (_RIGHT - _LEFT), 1)


def _y(share: float) -> float:
    return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)


def _text(x: float, y: float, text: str, kind: str = "") -> str:
    return f'<text x="{x}" y="{y}" class="{kind}">{escape(text)}</text>'


def _frame(
    x_title: str, x_labels: Iterable[tuple[float, str]], y: Axis, marks: Iterable[str]
) -> str:
    parts = [_text(_x(share), _BOTTOM + 19, label) for share, label in x_labels]
    for tick in y.ticks:
        at = _y(y.share(tick))
        parts.append(f'<path class="grid" d="M{_LEFT} {at}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 6, at + 4, y.words(tick), "end"))
    parts.append(_text(_x(0.5), HEIGHT - 8, x_title))
    parts.append(f'<g transform="rotate(-90)">{_text(-_y(0.5), 14, y.title)}</g>')
    label = escape(f"{y.title}, by {x_title}")
    body = "".join([*parts, *marks])
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{body}</svg>'


def bars(x_title: str, y_title: str, heights: dict[str, float]) -> str:
    """Heights are shares."""
    y, width = Axis.linear(y_title, [0, *heights.values()]), 1 / len(heights)
    labels, marks = [], []
    for index, (label, height) in enumerate(heights.items()):
        left, middle, right = (_x((index + part) * width) for part in (0.12, 0.5, 0.88))
        top = _y(y.share(height))
        labels.append(((index + 0.5) * width, label))
        marks.append(f'<path class="plain" d="M{left} {_BOTTOM}V{top}H{right}V{_BOTTOM}Z"/>')
        marks.append(_text(middle, top - 4, f"{height:.1%}", "value"))
    return _frame(x_title, labels, y, marks)


def points(
    x: Axis, y: Axis, dots: Sequence[tuple[float, float, str, str]], joined: bool = False
) -> str:
    """A dot is its two values, the class that colours it and its tooltip."""
    places = [(_x(x.share(across)), _y(y.share(up))) for across, up, _, _ in dots]
    marks = []
    if joined:
        marks.append(f'<polyline class="line" points="{" ".join(f"{a},{b}" for a, b in places)}"/>')
    for (across, up), (_, _, colour, tip) in zip(places, dots, strict=True):
        circle = f'cx="{across}" cy="{up}" r="{4 if joined else 2.6}" class="{colour}"'
        marks.append(f"<circle {circle}><title>{escape(tip)}</title></circle>")
    return _frame(x.title, [(x.share(tick), x.words(tick)) for tick in x.ticks], y, marks)
