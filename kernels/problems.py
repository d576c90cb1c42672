"""What the problems of every operation have in common."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from .dtypes import ITEMSIZE
from .fields import Fields

LAYOUTS = ("nchw", "nhwc")
MAX_ELEMENTS = 2**48

Values = NDArray[Any]  # An array on the host.
Shape = tuple[int, ...]
Pair = tuple[int, int]
PairLike = int | Sequence[int]
PaddingLike = int | str | Sequence[int | Sequence[int]]


class Operand(NamedTuple):
    """An array that a problem reads or writes."""

    name: str
    shape: Shape
    dtype: str
    order: Shape | None = None
    """The axes from the outermost in memory to the innermost. None means row-major."""
    constant: bool = False
    """Whether a plan holds it, so that a call does not pass it."""
    optional: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


class Problem:
    """A frozen, canonical and hashable description of what to compute.

    A subclass is a frozen dataclass, whose constructor takes each field by name and checks it.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    op: ClassVar[str]
    dtype: str

    @property
    def operands(self) -> tuple[Operand, ...]:
        """What it reads, with the same names in the same order for every problem of its class."""
        raise NotImplementedError

    @property
    def runner_inputs(self) -> tuple[Operand, ...]:
        """The operands that a runner gets. Those named weight and bias are always constant."""
        return tuple([each for each in self.operands if each.name not in ("weight", "bias")])

    @property
    def output(self) -> Shape:
        """The shape of the result."""
        raise NotImplementedError

    @property
    def result(self) -> Operand:
        """What it writes."""
        return Operand("out", self.output, self.dtype)

    @property
    def depth(self) -> int:
        """The number of products summed into one output."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        """Multiplications and additions of the plainest algorithm."""
        return 2 * math.prod(self.output) * self.depth

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the required operands and the result together."""
        return sum(array.nbytes for array in (*self.operands, self.result) if not array.optional)

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments and `op`, as the HTTP service takes them."""
        problem_class: type = type(self)
        return {"op": self.op} | {f: _listed(getattr(self, f)) for f in _field_names(problem_class)}


@functools.cache
def _field_names(problem_class: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(problem_class))


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, tuple) else value


def check_elements(reader: Fields, field: str, value: object, shape: Shape) -> None:
    if (math.prod(shape) or math.prod(size or 1 for size in shape)) > MAX_ELEMENTS:
        reader.reject(field, value, f"a tensor of shape {shape} would exceed 2**48 elements")
