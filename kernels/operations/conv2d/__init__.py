"""2-D convolution."""

from collections.abc import Mapping
from typing import Any

from ...problems import LAYOUTS, Values
from .. import convolution
from ..operation import SIZE_SCHEMA, Operation, Schema, array_schema
from ..projection import Projection
from . import sampling
from .cases import CONVOLUTIONS
from .columns import SIZES, SPREAD_FIELDS, gathered, spread
from .plan import ConvPlan
from .problem import Conv2d
from .reference import conv2d_projection, conv2d_reference
from .signature import Conv2dSignature

_PAIR = {"anyOf": [SIZE_SCHEMA, array_schema(SIZE_SCHEMA, 2)]}
_BY_AXIS = {"description": "a whole number, or two such as 2, 1", **_PAIR}
_SHAPE = {"description": "four whole numbers, such as 1, 64, 56, 56"} | array_schema(SIZE_SCHEMA, 4)
_FIELD_SCHEMAS: dict[str, Schema] = {
    "input": {"title": "Input N, C, H, W", **_SHAPE},
    "weight": {"title": "Weight K, C/g, R, S", **_SHAPE},
    "stride": _BY_AXIS,
    "padding": {
        "description": "a whole number, two, two pairs such as (0, 1), (0, 1), or same or valid",
        "anyOf": [SIZE_SCHEMA, array_schema(_PAIR, 2), {"enum": ["same", "valid"]}],
    },
    "dilation": _BY_AXIS,
    "layout": {"enum": list(LAYOUTS)},
}


class Conv2dOperation(Operation[Conv2d]):
    problem_class = Conv2d
    cases = CONVOLUTIONS
    plan_class = ConvPlan
    signature_class = Conv2dSignature
    example = Conv2d((1, 64, 56, 56), (64, 64, 3, 3), padding=1, layout="nhwc")
    released_fields = ("stride", "padding", "dilation", "groups", "dtype", "layout")
    field_schemas = _FIELD_SCHEMAS
    headline = "{input} \N{ASTERISK OPERATOR} {weight}"
    bias_axis = 1
    timed_options = ("bias",)
    shares = sampling.SHARES
    arbitrary_share = 12.0
    axes = ("output pixels, all images", "multiplications for each pixel")

    kind = staticmethod(sampling.kind)
    neighbour = staticmethod(sampling.neighbour)
    arbitrary = staticmethod(sampling.arbitrary)
    largest_bytes = staticmethod(convolution.largest_bytes)
    layer = staticmethod(convolution.layer)

    def reference(
        self, problem: Conv2d, arrays: Mapping[str, Values], activation: str | None = None
    ) -> Values:
        return conv2d_reference(problem, activation=activation, **arrays)

    def projection(self, problem: Conv2d, arrays: Mapping[str, Values]) -> Projection:
        return conv2d_projection(problem, **arrays)

    @property
    def columns(self) -> Mapping[str, Any]:
        whole = {name: kind for name, kind in self.fields.items() if name not in SPREAD_FIELDS}
        return dict.fromkeys(SIZES, int) | whole

    def to_row(self, problem: Conv2d) -> dict[str, Any]:
        return {"max_pool": False} | super().to_row(problem) | spread(problem)

    def from_row(self, row: Mapping[str, Any]) -> Conv2d:
        return super().from_row(gathered(row))

    def words(self, problem: Conv2d) -> list[str]:
        words = convolution.geometry_words(problem)
        return words + ["max_pool"] * problem.max_pool + ["nhwc"] * (problem.layout == "nhwc")

    def declines_users_kernels(self, problem: Conv2d) -> str | None:
        return "it cannot pool" if problem.max_pool else None

    def position(self, problem: Conv2d) -> tuple[float, float]:
        n, k, height, width = problem.unpooled
        return n * height * width, k * problem.depth
