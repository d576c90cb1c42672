"""3-D convolution."""

from collections.abc import Mapping

from ...problems import Values
from .. import convolution
from ..operation import SIZE_SCHEMA, Operation, Schema, array_schema
from ..projection import Projection
from . import sampling
from .cases import VOLUMES
from .problem import LAYOUTS, VOLUME_LAYOUT, Conv3d

_SIDES = {"anyOf": [SIZE_SCHEMA, array_schema(SIZE_SCHEMA, 2)]}
_BY_AXIS = {
    "description": "a whole number, or three such as 1, 2, 2",
    "anyOf": [SIZE_SCHEMA, array_schema(SIZE_SCHEMA, 3)],
}
_SHAPE = {"description": "five whole numbers, such as 1, 32, 8, 8, 8"} | array_schema(
    SIZE_SCHEMA, 5
)
_FIELD_SCHEMAS: dict[str, Schema] = {
    "input": {"title": "Input N, C, D, H, W", **_SHAPE},
    "weight": {"title": "Weight K, C/g, T, R, S", **_SHAPE},
    "stride": _BY_AXIS,
    "padding": {
        "description": "a whole number, three, three pairs such as (0, 1), or same or valid",
        "anyOf": [SIZE_SCHEMA, array_schema(_SIDES, 3), {"enum": ["same", "valid"]}],
    },
    "dilation": _BY_AXIS,
    "layout": {"enum": list(LAYOUTS)},
}


class Conv3dOperation(Operation[Conv3d]):
    problem_class = Conv3d
    cases = VOLUMES
    plan_class = convolution.ConvolutionPlan
    example = Conv3d((1, 32, 16, 16, 16), (32, 32, 3, 3, 3), padding=1, layout="ndhwc")
    field_schemas = _FIELD_SCHEMAS
    headline = "{input} \N{ASTERISK OPERATOR} {weight}"
    bias_axis = 1
    timed_options = ("bias",)
    shares = sampling.SHARES
    arbitrary_share = 0.6
    axes = ("output voxels, all volumes", "multiplications for each voxel")

    kind = staticmethod(sampling.kind)
    neighbour = staticmethod(sampling.neighbour)
    arbitrary = staticmethod(sampling.arbitrary)
    largest_bytes = staticmethod(convolution.largest_bytes)
    layer = staticmethod(convolution.layer)

    def reference(
        self, problem: Conv3d, arrays: Mapping[str, Values], activation: str | None = None
    ) -> Values:
        return convolution.convolution_reference(problem, activation=activation, **arrays)

    def projection(self, problem: Conv3d, arrays: Mapping[str, Values]) -> Projection:
        return convolution.convolution_projection(problem, **arrays)

    def words(self, problem: Conv3d) -> list[str]:
        return convolution.geometry_words(problem) + ["ndhwc"] * (problem.layout == "ndhwc")

    def with_layout(self, problem: Conv3d, layout: str) -> Conv3d:
        return super().with_layout(problem, VOLUME_LAYOUT.get(layout.lower(), layout))

    def position(self, problem: Conv3d) -> tuple[float, float]:
        n, k, depth, height, width = problem.output
        return n * depth * height * width, k * problem.depth
