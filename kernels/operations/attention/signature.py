"""Attention's call, whose inputs have four axes. Its mask is one that is added."""

from types import MappingProxyType

from ...errors import OperandError
from ..signature import ArrangedProblem, Call, InputError, Parameter, Signature
from .arranging import check_mask
from .problem import Attention


class AttentionSignature(Signature):
    parameters = MappingProxyType(
        {"causal": Parameter(bool, False), "scale": Parameter(float | None)}
    )

    def arrange(self, call: Call) -> ArrangedProblem:
        shapes, given = call.shapes, call.parameters
        q, k, v = (shapes[name] for name in "qkv")
        problem = Attention(q, k, v, "mask" in shapes, given["causal"], given["scale"], call.dtype)
        if not problem.mask:
            return ArrangedProblem(problem)
        try:
            check_mask(shapes["mask"], problem.scores)
        except OperandError as error:
            raise InputError(str(error), "mask") from error
        return ArrangedProblem(problem, copies={"mask": (*shapes["mask"][:-1], problem.depth)})
