"""Batched matrix products."""

from ..operation import Operation
from .problem import Matmul


class MatmulOperation(Operation[Matmul]):
    problem_class = Matmul
