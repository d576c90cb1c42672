"""A product's call, whose shapes broadcast as in `numpy.matmul`."""

import math
from types import MappingProxyType

import numpy as np

from ...errors import OperandError
from ...problems import Operand, Shape
from ..signature import Arrange, ArrangedProblem, Call, InputError, Signature, check_bias
from .broadcasting import broadcast
from .problem import Matmul


class MatmulSignature(Signature):
    inputs = (
        Operand("a", (1, 1), "float32"),
        Operand("b", (1, 1), "float32"),
        Operand("bias", (1,), "float32", optional=True),
    )
    output = Operand("out", (1, 1), "float32")
    parameters = MappingProxyType({})

    def arrange(self, call: Call) -> ArrangedProblem:
        """A batch that shares `b` becomes one tall product, unless a kernel is forced."""
        try:
            product = broadcast(tuple(call.shapes["a"]), tuple(call.shapes["b"]))
        except OperandError as error:
            raise InputError(str(error), "b" if call.shapes["a"] else "a") from error
        if product.shares_b and not call.forces_kernel:
            product = product.folded()
        (m, n, k, stack, left, right, shape), batch = product, product.batch
        check_bias(call, n)
        copies = {}

        def stacked(name: str, own: Shape) -> Arrange:
            count, size = math.prod(own[:-2]), own[-2:]
            if count in (1, batch):
                return lambda array: array.reshape(count, *size)
            copies[name] = (batch, *size)
            return lambda array: np.broadcast_to(array, (*stack, *size)).reshape(batch, *size)

        inputs = {"a": stacked("a", left), "b": stacked("b", right)}
        problem = Matmul(m, n, k, batch, dtype=call.dtype, constant_b=call.holds_weight)
        return ArrangedProblem(problem, inputs, lambda y: y.reshape(shape), copies, stack)
