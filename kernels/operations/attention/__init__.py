"""Scaled dot-product attention."""

import math
from collections.abc import Mapping

from ...problems import Values
from ..operation import SIZE_SCHEMA, Operation, Schema, array_schema, shape_text
from . import sampling
from .cases import ATTENTIONS
from .plan import AttentionPlan
from .problem import LAYOUTS, Attention
from .reference import attention_reference
from .signature import AttentionSignature

_SHAPE = {"description": "four whole numbers, such as 1, 12, 128, 64"} | array_schema(
    SIZE_SCHEMA, 4
)
_FIELD_SCHEMAS: dict[str, Schema] = {
    "query": {"title": "Query B, H, L, D", **_SHAPE},
    "key": {"title": "Key B, H, S, D", **_SHAPE},
    "value": {"title": "Value B, H, S, D", **_SHAPE},
    "layout": {"enum": list(LAYOUTS)},
}


class AttentionOperation(Operation[Attention]):
    problem_class = Attention
    cases = ATTENTIONS
    plan_class = AttentionPlan
    signature_class = AttentionSignature
    example = Attention((1, 12, 128, 64), (1, 12, 128, 64), layout="blhd")
    field_schemas = _FIELD_SCHEMAS
    headline = "{query} over {key}"
    shares = sampling.SHARES
    arbitrary_share = 2.0
    axes = ("queries, all heads", "keys")

    kind = staticmethod(sampling.kind)
    neighbour = staticmethod(sampling.neighbour)
    arbitrary = staticmethod(sampling.arbitrary)

    def reference(
        self, problem: Attention, arrays: Mapping[str, Values], activation: str | None = None
    ) -> Values:
        return attention_reference(problem, **arrays)

    def words(self, problem: Attention) -> list[str]:
        others = (word for word in super().words(problem) if not word.startswith(("query", "key")))
        return [shape_text(problem.query), "over", shape_text(problem.key), *others]

    def with_layout(self, problem: Attention, layout: str) -> Attention:
        """An image's layout says nothing about tokens."""
        return problem

    def typical_size(self, problem: Attention) -> float:
        return 1 / math.sqrt(max(problem.depth, 1))

    def layer(self, problem: Attention) -> str:
        return repr((problem.query[1:], problem.value[1:], problem.causal))

    def position(self, problem: Attention) -> tuple[float, float]:
        return math.prod(problem.query[:3]), problem.depth
