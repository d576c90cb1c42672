"""What the problems of every operation have in common."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from .dtypes import ITEMSIZE

LAYOUTS = ("nchw", "nhwc")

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

    _packed = b""
    """The fields as C++ reads them, if the operation has a problem.cpp."""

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


class NativeProblem(Problem):
    """A problem whose constructor calls `_native.set_fields`, which applies the checks in the
    operation's problem.cpp. A subclass is a dataclass with `eq=False`: its packed fields are
    quicker to hash and compare than the tuples are.
    """

    def __hash__(self) -> int:
        return hash(self._packed)

    def __eq__(self, other: Any) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return bool(self._packed == other._packed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Packs afresh: a pickle may be from a version that packed otherwise, or not at all."""
        problem_class: Any = type(self)
        problem_class.__init__(self, **{name: state[name] for name in _field_names(problem_class)})


@functools.cache
def _field_names(problem_class: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(problem_class))


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, tuple) else value
