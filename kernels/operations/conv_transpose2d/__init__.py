"""Transposed convolution, in one or two dimensions."""

from collections.abc import Mapping

from ...problems import LAYOUTS, Values
from .. import convolution
from ..operation import SIZE_SCHEMA, Operation, Schema, array_schema
from ..projection import Projection
from . import sampling
from .cases import TRANSPOSED
from .problem import ConvTranspose2d
from .reference import transposed_projection, transposed_reference

_PAIR = {"anyOf": [SIZE_SCHEMA, array_schema(SIZE_SCHEMA, 2)]}
_BY_AXIS = {"description": "a whole number, or two such as 2, 1", **_PAIR}
_SHAPE = {"description": "four whole numbers, such as 1, 64, 28, 28"} | array_schema(SIZE_SCHEMA, 4)
_FIELD_SCHEMAS: dict[str, Schema] = {
    "input": {"title": "Input N, C, H, W", **_SHAPE},
    "weight": {"title": "Weight C, K/g, R, S", **_SHAPE},
    "stride": _BY_AXIS,
    "padding": {
        "description": "a whole number, two, or two pairs such as (0, 1), (0, 1)",
        "anyOf": [SIZE_SCHEMA, array_schema(_PAIR, 2)],
    },
    "output_padding": _BY_AXIS,
    "dilation": _BY_AXIS,
    "layout": {"enum": list(LAYOUTS)},
}


class ConvTranspose2dOperation(Operation[ConvTranspose2d]):
    problem_class = ConvTranspose2d
    cases = TRANSPOSED
    plan_class = convolution.ConvolutionPlan
    example = ConvTranspose2d((1, 128, 28, 28), (128, 64, 4, 4), 2, 1, layout="nhwc")
    field_schemas = _FIELD_SCHEMAS
    headline = "{input} \N{ASTERISK OPERATOR} {weight}"
    bias_axis = 1
    timed_options = ("bias",)
    shares = sampling.SHARES
    arbitrary_share = 0.6
    axes = ("output pixels, all images", "multiplications for each pixel")

    kind = staticmethod(sampling.kind)
    neighbour = staticmethod(sampling.neighbour)
    arbitrary = staticmethod(sampling.arbitrary)
    layer = staticmethod(convolution.layer)

    def reference(
        self, problem: ConvTranspose2d, arrays: Mapping[str, Values], activation: str | None = None
    ) -> Values:
        return transposed_reference(problem, activation=activation, **arrays)

    def projection(self, problem: ConvTranspose2d, arrays: Mapping[str, Values]) -> Projection:
        return transposed_projection(problem, **arrays)

    def words(self, problem: ConvTranspose2d) -> list[str]:
        rows, columns = problem.output_padding
        extra = ["output_padding", str(rows) if rows == columns else f"{rows},{columns}"]
        words = convolution.geometry_words(problem) + extra * bool(rows or columns)
        return words + ["nhwc"] * (problem.layout == "nhwc")

    def position(self, problem: ConvTranspose2d) -> tuple[float, float]:
        n, k, height, width = problem.output
        return n * height * width, k * problem.depth
