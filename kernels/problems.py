"""Problems: frozen, canonical and hashable descriptions of what to compute."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from . import dtypes
from .errors import ProblemError
from .fields import Fields, is_sequence

LAYOUTS = ("nchw", "nhwc")
MAX_ELEMENTS = 2**48

Shape = tuple[int, ...]
Pair = tuple[int, int]
PairLike = int | Sequence[int]
PaddingLike = int | str | Sequence[int | Sequence[int]]

_CONV = Fields("plan conv2d")
_MATMUL = Fields("plan matmul")
_ANY = Fields("read a problem")


@dataclass(frozen=True, init=False)
class Conv2d:
    """A 2-D convolution (cross-correlation, as in PyTorch).

    `input` is always (N, C, H, W) and `weight` (K, C/groups, R, S); `layout` is memory order.
    `padding` is an int, `(h, w)`, `((top, bottom), (left, right))`, `"same"` or `"valid"`.
    With `max_pool`, 2x2 max pooling of stride 2 follows the activation.
    """

    op: ClassVar[str] = "conv2d"

    input: Shape
    weight: Shape
    stride: Pair
    padding: tuple[Pair, Pair]
    dilation: Pair
    groups: int
    dtype: str
    layout: str
    max_pool: bool

    def __init__(
        self,
        input: Sequence[int],
        weight: Sequence[int],
        stride: PairLike = 1,
        padding: PaddingLike = 0,
        dilation: PairLike = 1,
        groups: int = 1,
        dtype: Any = "float32",
        layout: str = "nchw",
        *,
        max_pool: bool = False,
    ) -> None:
        state = self.__dict__
        state["input"] = _CONV.sizes("input", input, "(N, C, H, W)", (0, 1, 1, 1))
        state["weight"] = _CONV.sizes("weight", weight, "(K, C/groups, R, S)", (1, 1, 1, 1))
        state["stride"] = _CONV.pair("stride", stride, 1)
        state["dilation"] = _CONV.pair("dilation", dilation, 1)
        state["padding"] = self._sides(padding)
        state["groups"] = _CONV.size("groups", groups, 1)
        state["dtype"] = _CONV.one_of("dtype", dtypes.spelled(dtype), dtypes.STORAGE)
        state["layout"] = _CONV.one_of("layout", layout, LAYOUTS)
        state["max_pool"] = _CONV.flag("max_pool", max_pool)
        self._check_channels()
        self._check_extent()

    def _span(self, axis: int) -> int:
        return (self.weight[2 + axis] - 1) * self.dilation[axis] + 1

    def _padded(self, axis: int) -> int:
        return self.input[2 + axis] + sum(self.padding[axis])

    def _same(self, axis: int) -> Pair:
        size, stride = self.input[2 + axis], self.stride[axis]
        total = max(0, (size - 1) // stride * stride + self._span(axis) - size)
        return _CONV.pair("padding", (total // 2, total - total // 2), 0)

    def _sides(self, padding: Any) -> tuple[Pair, Pair]:
        if isinstance(padding, str):
            if _CONV.one_of("padding", padding, ("same", "valid")) == "same":
                return self._same(0), self._same(1)
            padding = 0
        if type(padding) is int:
            both = _CONV.pair("padding", padding, 0)
            return both, both
        if not is_sequence(padding):
            padding = (padding, padding)
        if len(padding) != 2:
            rule = "padding must be an int, (h, w), ((top, bottom), (left, right)), same or valid"
            _CONV.reject("padding", padding, rule)
        return (
            _CONV.pair("padding", padding[0], 0, "(top, bottom)"),
            _CONV.pair("padding", padding[1], 0, "(left, right)"),
        )

    def _check_channels(self) -> None:
        channels, groups = self.input[1], self.groups
        for count, side in ((channels, "input"), (self.weight[0], "output")):
            if count % groups:
                _CONV.reject("groups", groups, f"groups must divide {count} {side} channels")
        if self.weight[1] * groups != channels:
            rule = f"its second size must be C/groups = {channels}/{groups} = {channels // groups}"
            _CONV.reject("weight", self.weight, rule)

    def _check_extent(self) -> None:
        height = (self._padded(0) - self._span(0)) // self.stride[0] + 1
        width = (self._padded(1) - self._span(1)) // self.stride[1] + 1
        if height < 1 or width < 1:
            rule = (
                f"the dilated filter ({self._span(0)}x{self._span(1)}) must fit "
                f"in the padded input ({self._padded(0)}x{self._padded(1)})"
            )
            _CONV.reject("weight", self.weight, rule)
        if self.max_pool and min(height, width) < 2:
            _CONV.reject("max_pool", True, f"pooling needs 2x2 outputs, not {height}x{width}")
        self.__dict__["_unpooled"] = (self.input[0], self.weight[0], height, width)
        _check_elements(_CONV, "input", self.input, self.input)
        _check_elements(_CONV, "weight", self.weight, self.weight)
        _check_elements(_CONV, "padding", self.padding, self.unpooled)

    @property
    def unpooled(self) -> Shape:
        """(N, K, H, W) of the convolution itself, before any pooling."""
        shape: Shape = self.__dict__["_unpooled"]
        return shape

    @property
    def output(self) -> Shape:
        """(N, K, H, W) of the result."""
        n, k, height, width = shape = self.unpooled
        return (n, k, height // 2, width // 2) if self.max_pool else shape

    @property
    def depth(self) -> int:
        """The number of products summed into one output."""
        return self.weight[1] * self.weight[2] * self.weight[3]

    @property
    def flops(self) -> int:
        """Multiplications and additions of the direct algorithm."""
        return 2 * math.prod(self.unpooled) * self.depth

    @property
    def nbytes(self) -> int:
        """The size of input, weight and result together."""
        elements = math.prod(self.input) + math.prod(self.weight) + math.prod(self.output)
        return elements * dtypes.ITEMSIZE[self.dtype]

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments and `op`, as the HTTP service takes them."""
        return _to_dict(self)


@dataclass(frozen=True, init=False)
class Matmul:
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
        state = self.__dict__
        for field, size in (("m", m), ("n", n), ("k", k), ("batch", batch)):
            state[field] = _MATMUL.size(field, size, 0)
        for field, on in (("trans_a", trans_a), ("trans_b", trans_b), ("constant_b", constant_b)):
            state[field] = _MATMUL.flag(field, on)
        state["dtype"] = _MATMUL.one_of("dtype", dtypes.spelled(dtype), dtypes.STORAGE)
        _check_elements(_MATMUL, "m", m, (self.batch, self.m, max(self.n, self.k)))
        _check_elements(_MATMUL, "n", n, (self.batch, self.k, self.n))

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
    def nbytes(self) -> int:
        """The size of both operands and the result together."""
        elements = self.m * self.k + self.k * self.n + self.m * self.n
        return self.batch * elements * dtypes.ITEMSIZE[self.dtype]

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments and `op`, as the HTTP service takes them."""
        return _to_dict(self)


Problem = Conv2d | Matmul

OPS: dict[str, type[Problem]] = {"conv2d": Conv2d, "matmul": Matmul}
_REQUIRED = {"conv2d": ("input", "weight"), "matmul": ("m", "n", "k")}
_FIELDS = {op: [field.name for field in dataclasses.fields(kind)] for op, kind in OPS.items()}


def problem_from_dict(description: Mapping[str, Any]) -> Problem:
    """The inverse of a problem's `to_dict`. Fields with a default may be left out."""
    if not isinstance(description, (dict, Mapping)):
        _ANY.reject("problem", description, "a problem is an object with an op and its fields")
    arguments = dict(description)
    op = _ANY.one_of("op", arguments.pop("op", None), OPS)
    for field, value in arguments.items():
        if field not in _FIELDS[op]:
            _ANY.reject(field, value, f"the fields of {op} are {', '.join(_FIELDS[op])}")
    for field in _REQUIRED[op]:
        if field not in arguments:
            raise ProblemError(f"cannot read a {op} problem: {field} is required", field)
    return OPS[op](**arguments)


def _to_dict(problem: Problem) -> dict[str, Any]:
    def listed(value: Any) -> Any:
        return [listed(item) for item in value] if isinstance(value, tuple) else value

    return {"op": problem.op} | {f: listed(getattr(problem, f)) for f in _FIELDS[problem.op]}


def _check_elements(reader: Fields, field: str, value: object, shape: Shape) -> None:
    if (math.prod(shape) or math.prod(size or 1 for size in shape)) > MAX_ELEMENTS:
        reader.reject(field, value, f"a tensor of shape {shape} would exceed 2**48 elements")
