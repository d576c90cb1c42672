"""The values of the symbolic sizes of an ONNX model's inputs."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...kernels.fields import Fields, is_sequence

MAX_COMBINATIONS = 256

# Each name's value, or several of them, such as the batch sizes that a server pads to.
Sizes = Mapping[str, int | Sequence[int]]


def combinations(sizes: Sizes, action: str) -> list[dict[str, int]]:
    """Every way to take one value for each name."""
    fields, choices = Fields(action), []
    for name, given in sizes.items():
        values: Any = given if is_sequence(given) else [given]
        if not len(values):
            fields.reject(name, given, "a size needs at least one value")
        choices.append(dict.fromkeys(fields.size(name, value, 0) for value in values))
    if (count := math.prod(map(len, choices))) > MAX_COMBINATIONS:
        rule = f"their values make {count} combinations, and the most is {MAX_COMBINATIONS}"
        fields.reject("sizes", list(sizes), rule)
    return [dict(zip(sizes, values, strict=True)) for values in itertools.product(*choices)]


def name_sizes(inputs: Iterable[Any]) -> dict[str, int | None]:
    """Names every open size of the inputs, and returns each name's default, if it has one.

    A size that only ever comes first counts the batch, and defaults to 1.
    """
    defaults: dict[str, int | None] = {}
    for value in inputs:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value < 1:
                is_empty = dim.HasField("dim_value") and dim.dim_value == 0
                name = dim.dim_param = dim.dim_param or f"{value.name}:{axis}"
                defaults[name] = defaults.get(name, 1) if axis == 0 else 0 if is_empty else None
    return defaults
