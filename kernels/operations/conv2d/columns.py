"""A convolution's shapes and geometry as columns of a table, with one size in each."""

from collections.abc import Mapping
from typing import Any

from .problem import Conv2d

SPREAD_FIELDS = ("input", "weight", "stride", "padding", "dilation")
SIZES = (
    *("n", "c", "h", "w", "k", "r", "s", "stride_h", "stride_w"),
    *("pad_h", "pad_bottom", "pad_w", "pad_right", "dilation_h", "dilation_w"),
)


def spread(problem: Conv2d) -> dict[str, int]:
    (k, _, r, s), (vertical, horizontal) = problem.weight, problem.padding
    sizes = (*problem.input, k, r, s, *problem.stride, *vertical, *horizontal, *problem.dilation)
    return dict(zip(SIZES, sizes, strict=True))


def gathered(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with the fields in place of their sizes."""
    top, left = row.get("pad_h", 0), row.get("pad_w", 0)
    n, c, h, w, k, r, s = (row[name] for name in SIZES[:7])
    return {name: cell for name, cell in row.items() if name not in SIZES} | {
        "input": (n, c, h, w),
        "weight": (k, max(1, c // max(1, row.get("groups", 1))), r, s),
        "stride": (row.get("stride_h", 1), row.get("stride_w", 1)),
        "padding": ((top, row.get("pad_bottom", top)), (left, row.get("pad_right", left))),
        "dilation": (row.get("dilation_h", 1), row.get("dilation_w", 1)),
    }
