"""Batched matrix products."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...dtypes import widen
from ...problems import Values
from ..operation import Operation, shape_text
from ..projection import Projection, random_signs
from . import sampling
from .cases import PRODUCTS
from .plan import MatmulPlan
from .problem import Matmul
from .reference import matmul_reference
from .signature import MatmulSignature

_FLAGS = {
    "trans_a": {"title": "a transposed"},
    "trans_b": {"title": "b transposed"},
    "constant_b": {"title": "b is a weight"},
}


class MatmulOperation(Operation[Matmul]):
    problem_class = Matmul
    cases = PRODUCTS
    plan_class = MatmulPlan
    signature_class = MatmulSignature
    example = Matmul(16, 16, 16, 4096)
    released_fields = ("batch", "dtype")
    field_schemas = _FLAGS
    headline = "{m}\N{MULTIPLICATION SIGN}{k} · {k}\N{MULTIPLICATION SIGN}{n}"
    shares = sampling.SHARES
    arbitrary_share = 15.0
    axes = ("elements of one result", "k")

    kind = staticmethod(sampling.kind)
    neighbour = staticmethod(sampling.neighbour)
    arbitrary = staticmethod(sampling.arbitrary)

    def reference(
        self, problem: Matmul, arrays: Mapping[str, Values], activation: str | None = None
    ) -> Values:
        return matmul_reference(activation=activation, **arrays)

    def projection(self, problem: Matmul, arrays: Mapping[str, Values]) -> Projection:
        signs = random_signs(problem.n)
        expected = matmul_reference(arrays["a"], widen(arrays["b"]) @ signs)
        return Projection(expected, lambda c: c @ signs, problem.n)

    def to_row(self, problem: Matmul) -> dict[str, Any]:
        return dict.fromkeys(_FLAGS, False) | super().to_row(problem)

    def words(self, problem: Matmul) -> list[str]:
        first = 1 if problem.batch == 1 else 0
        a, b = (shape_text(each.shape[first:]) for each in problem.runner_inputs)
        return [a, "@", b, *(flag for flag in _FLAGS if getattr(problem, flag))]

    def with_weight(self, problem: Matmul) -> Matmul:
        return dataclasses.replace(problem, constant_b=True)

    def layer(self, problem: Matmul) -> str:
        m, n, k = problem.m, problem.n, problem.k
        return repr((n, k) if problem.constant_b else (m, n, k))

    def position(self, problem: Matmul) -> tuple[float, float]:
        return problem.m * problem.n, problem.k
