"""The arithmetic that exporters do on shapes, followed without knowing the sizes.

A size is an integer, or a line that the operator works out when a call brings new shapes. A small
tensor of them is an array of objects, which NumPy can slice and join like any other.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ._program import Line, Value, line, read

Size = int | Line

INTEGERS = TensorProto.INT64, TensorProto.INT32
MOST_SIZES = 32  # A larger tensor of integers is data.

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "modulo": operator.mod,
    "minimum": min,
    "maximum": max,
    "equal": operator.eq,
    "less": operator.lt,
}
_OPERATORS = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Mod": "modulo"}
_OPERATORS |= {"Min": "minimum", "Max": "maximum", "Equal": "equal", "Less": "less"}
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}


def combined(function: str, a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return int(_FUNCTIONS[function](a, b))
    if b == _NEUTRAL.get(function):
        return a
    if function in ("add", "multiply") and a == _NEUTRAL[function]:
        return b
    if function == "equal" and b == -1 and isinstance(a, Line) and a.op == "dim":
        return 0  # PyTorch's `expand` asks this of each size.
    return line(f"size_{function}", a, b)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = combined("multiply", total, size)
    return total


def size_of(x: Line, axis: int) -> Size:
    size = None if x.shape is None else x.shape[axis]
    return size if isinstance(size, int) else line("dim", x, axis=axis)


def known_as(size: Size) -> int | str | None:
    """The size as a shape would hold it, if it is a number or some value's size."""
    if isinstance(size, int):
        return size
    shape = size.operands[0].shape if size.op == "dim" else None
    return shape[size.options["axis"]] if shape else None


def sizes_in(value: Value) -> Any:
    """The value as an array of sizes, or None."""
    if value.sizes is not None:
        return value.sizes
    if value.count > MOST_SIZES or value.dtype not in (*INTEGERS, TensorProto.BOOL):
        return None
    if value.compute:
        return value.compute().astype(np.int64).astype(object)
    if value.dtype == TensorProto.BOOL:
        return None
    elements = [line("element", read(value), index=index) for index in range(int(value.count))]
    return np.array(elements, object).reshape(value.shape)


def _choose(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int):
        return a if condition else b
    return line("size_where", condition, a, b)


def _each(function: str, a: Any, b: Any) -> Any:
    return np.frompyfunc(functools.partial(combined, function), 2, 1)(a, b)


def _sliced(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for place, axis in enumerate(range(len(starts)) if axes is None else axes):
        # Stepping backward from before the first element, ONNX gives that one and Python none.
        start = max(starts[place], -x.shape[axis])
        index[axis] = slice(start, ends[place], 1 if steps is None else steps[place])
    return x[tuple(index)]


def follow(node: Any, attributes: dict[str, Any], inputs: Sequence[Any], result: Value) -> Any:
    """The sizes that the node makes of its inputs' sizes, or None if it is no such arithmetic.

    Raises TypeError where an index is itself a line.
    """
    x, kind = inputs[0], node.op_type
    if kind in _OPERATORS and not attributes:
        return functools.reduce(functools.partial(_each, _OPERATORS[kind]), inputs)
    if kind in ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"):
        return x.reshape(result.shape)
    match kind:
        case "Cast" if result.dtype in INTEGERS:
            return x
        case "Neg":
            return _each("subtract", 0, x)
        case "Greater":
            return _each("less", inputs[1], x)
        case "Where":
            return np.frompyfunc(_choose, 3, 1)(*inputs)
        case "Concat":
            return np.concatenate(inputs, attributes["axis"])
        case "Gather":
            return np.take(x, inputs[1].astype(np.int64), attributes.get("axis", 0))
        case "Transpose":
            return x.transpose(attributes.get("perm"))
        case "Slice" if attributes:
            return _sliced(x, attributes["starts"], attributes["ends"], attributes.get("axes"))
        case "Slice":
            return _sliced(*inputs)
        case "ReduceProd" if result.count == 1:
            return np.full(result.shape, product(x.flat), object)
    return None
