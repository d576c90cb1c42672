"""The problem of a batch of matrix products."""

from dataclasses import dataclass
from typing import Any, ClassVar

from .... import _native
from ... import dtypes
from ...fields import Fields
from ...problems import NativeProblem, Operand, Shape

_MATMUL = Fields("plan matmul")


@dataclass(frozen=True, init=False, eq=False)
class Matmul(NativeProblem):
    """`batch` products of an (m, k) matrix by a (k, n) matrix.

    `trans_a` and `trans_b` are memory order, as `layout` is for a convolution: that operand is
    the transposed view of a row-major array. `constant_b` says that a plan holds `b` as a weight.
    """

    op: ClassVar[str] = "matmul"

    m: int
    n: int
    k: int
    batch: int
    trans_a: bool
    trans_b: bool
    dtype: str
    constant_b: bool

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        batch: int = 1,
        trans_a: bool = False,
        trans_b: bool = False,
        dtype: Any = "float32",
        *,
        constant_b: bool = False,
    ) -> None:
        given = (m, n, k, batch, trans_a, trans_b, dtypes.spelled(dtype), constant_b)
        _native.set_fields(self, _MATMUL, "matmul", given)

    @property
    def output(self) -> Shape:
        """(batch, m, n)."""
        return self.batch, self.m, self.n

    @property
    def depth(self) -> int:
        """The number of products summed into one output."""
        return self.k

    @property
    def flops(self) -> int:
        """Multiplications and additions of the classical algorithm."""
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def operands(self) -> tuple[Operand, ...]:
        a_order, b_order = ((0, 2, 1) if trans else None for trans in (self.trans_a, self.trans_b))
        return (
            Operand("a", (self.batch, self.m, self.k), self.dtype, a_order),
            Operand("b", (self.batch, self.k, self.n), self.dtype, b_order, self.constant_b),
            Operand("bias", (self.n,), self.dtype, constant=True, optional=True),
        )
