"""An operation that the library has never heard of. Importing this module registers it."""

from dataclasses import dataclass

import numpy as np

import kernelpick as kp
from kernelpick.kernels import dtypes
from kernelpick.kernels.fields import Fields
from kernelpick.kernels.operations import Operation, register_operation
from kernelpick.kernels.problems import Operand, Problem

_READER = Fields("plan gated")


@dataclass(frozen=True)
class Gated(Problem):
    """(x * gate) @ table + offset, with the result in the type of the sums."""

    op = "gated"

    rows: int
    terms: int
    count: int = 8
    dtype: str = "float32"
    by_column: bool = False

    def __post_init__(self):
        for name in ("rows", "terms", "count"):
            self.__dict__[name] = _READER.size(name, getattr(self, name), 1)
        self.__dict__["dtype"] = _READER.one_of("dtype", dtypes.spelled(self.dtype), dtypes.STORAGE)
        self.__dict__["by_column"] = _READER.flag("by_column", self.by_column)

    @property
    def operands(self):
        order = (1, 0) if self.by_column else None
        return (
            Operand("x", (self.rows, self.terms), self.dtype),
            Operand("gate", (self.rows, self.terms), self.dtype),
            Operand("table", (self.terms, self.count), self.dtype, order),
            Operand("offset", (self.count,), self.dtype, optional=True),
        )

    @property
    def output(self):
        return self.rows, self.count

    @property
    def result(self):
        return Operand("out", self.output, dtypes.accumulator(self.dtype))

    @property
    def depth(self):
        return self.terms


CASES = {
    "plain": Gated(24, 40),
    "one row": Gated(1, 300, 3),
    "halves by column": Gated(33, 7, 20, "float16", by_column=True),
}


class GatedOperation(Operation[Gated]):
    problem_class = Gated
    cases = CASES

    def reference(self, problem, arrays, activation=None):
        return (arrays["x"] * arrays["gate"]) @ arrays["table"] + arrays.get("offset", 0)


register_operation(GatedOperation())


def _kernel(multiply):
    def prepare(problem):
        def run(x, gate, table, offset):
            wide = problem.result.dtype
            result = multiply(x.astype(wide) * gate, table.astype(wide))
            return result if offset is None else result + offset

        return run

    return prepare


kp.register_kernel("gated.blas", "gated")(_kernel(np.matmul))
kp.register_kernel("gated.einsum", "gated")(_kernel(lambda a, b: np.einsum("ij,jk->ik", a, b)))
