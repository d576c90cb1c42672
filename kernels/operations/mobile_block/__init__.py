"""The block of a mobile network: expand, depthwise and project, as one operation."""

import dataclasses
import math
import random
from collections.abc import Mapping

from ...problems import Values
from ..conv2d.reference import conv2d_reference
from ..operation import SIZE_SCHEMA, Operation, Schema, array_schema, shape_text
from ..sampling import Changes, scaled
from .problem import BETWEEN, MobileBlock

_CASES = {
    "whole": MobileBlock((1, 8, 12, 10), 24, 8),
    "one pixel": MobileBlock((1, 1, 1, 1), 2, 1),
    "strided": MobileBlock((2, 5, 15, 9), 19, 7, stride=2, between="silu"),
    "padded after": MobileBlock((1, 16, 8, 14), 40, 24, stride=2, padding=(0, 1), between="relu"),
    "no expansion": MobileBlock((3, 17, 7, 7), 0, 9, between="hardswish"),
    "no projection": MobileBlock((1, 6, 20, 9), 36, 0, 5, padding=2, between="silu"),
    "smaller than the window": MobileBlock((2, 4, 2, 3), 16, 4, 7, padding=3, between="gelu"),
    "no padding": MobileBlock((1, 3, 10, 8), 12, 5, 5, 2, 0),
    "mostly padding": MobileBlock((1, 4, 5, 4), 8, 4, 5, 2, (4, 3)),
    "more rows than are kept": MobileBlock((2, 2, 21, 80), 136, 3),
}
_FIELD_SCHEMAS: dict[str, Schema] = {
    "input": {
        "title": "Input N, C, H, W",
        "description": "four whole numbers, such as 1, 24, 56, 56",
    }
    | array_schema(SIZE_SCHEMA, 4),
    "padding": {"description": "a whole number, or two: before, after"}
    | {"anyOf": [SIZE_SCHEMA, array_schema(SIZE_SCHEMA, 2)]},
    "between": {"title": "Activation between", "enum": list(BETWEEN)},
}


class MobileBlockOperation(Operation[MobileBlock]):
    problem_class = MobileBlock
    cases = _CASES
    example = MobileBlock((1, 24, 56, 56), 144, 24)
    field_schemas = _FIELD_SCHEMAS
    headline = "{input} to {expanded} to {projected}"
    timed_options = ("bias",)
    arbitrary_share = 4.0
    axes = ("pixels of a result", "hidden channels")

    def reference(
        self, problem: MobileBlock, arrays: Mapping[str, Values], activation: str | None = None
    ) -> Values:
        x, weights, biases = arrays["x"], arrays["weight"], arrays.get("bias")
        layers = problem.layers
        for layer in layers:
            size, outputs = math.prod(layer.weight), layer.weight[0]
            weight, weights = weights[:size].reshape(layer.weight), weights[size:]
            bias, biases = (None, None) if biases is None else (biases[:outputs], biases[outputs:])
            if layer is layers[-1]:
                x = conv2d_reference(layer, x, weight, bias, activation, arrays.get("residual"))
            else:
                x = conv2d_reference(layer, x, weight, bias, problem.between)
        return x

    def words(self, problem: MobileBlock) -> list[str]:
        channels = (f"to {size}" for size in (problem.expanded, problem.projected))
        return [shape_text(problem.input), *channels, *super().words(problem)[3:]]

    def declines_users_kernels(self, problem: MobileBlock) -> str | None:
        return "a block's biases and activations lie between its layers"

    def largest_bytes(self, problem: MobileBlock) -> int:
        return sum(layer.nbytes for layer in problem.layers)

    def typical_size(self, problem: MobileBlock) -> float:
        return math.sqrt(math.prod(layer.depth for layer in problem.layers[-2:]))

    def layer(self, problem: MobileBlock) -> str:
        return repr((problem.input[1:], problem.expanded, problem.projected, problem.window))

    def position(self, problem: MobileBlock) -> tuple[float, float]:
        return problem.input[0] * math.prod(problem.output[2:]), problem.hidden

    def neighbour(self, problem: MobileBlock, other: MobileBlock, changes: Changes) -> MobileBlock:
        n, c, side = map(changes.size, problem.input[:3])
        wide, narrow = (
            size and changes.size(size) for size in (problem.expanded, problem.projected)
        )
        return dataclasses.replace(
            problem, input=(n, c, side, side), expanded=wide, projected=narrow
        )

    def arbitrary(self, rng: random.Random, dtype: str) -> MobileBlock:
        """As in real networks, the smaller images have the more channels. It is always float32."""
        level = rng.uniform(0, 4)
        side, c = scaled(round(112 / 2**level), rng), scaled(round(14 * 1.8**level), rng)
        window, stride = rng.choice((3, 3, 3, 5, 5, 7)), rng.choice((1, 1, 2))
        expanded = c * rng.choice((0, 2, 4, 6, 6, 6))
        projected = 0 if expanded and rng.random() < 0.4 else c * stride
        images = (rng.choice((1, 1, 2, 4, 8)), c, side, side)
        between = rng.choice(("relu6", "relu6", "silu", "hardswish"))
        return MobileBlock(images, expanded, projected, window, stride, window // 2, between)
