"""The operator's program (docs/onnx-operator.md) as a graph of lines, and as text."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto, helper

DOMAIN, OPERATOR, VERSION = "ai.kernelpick", "Graph", 1

Shape = tuple[int | str, ...]
"""A size that is not fixed has a name. Two sizes with one name are equal in every run."""


@dataclass(eq=False)
class Value:
    """What is known, before any run, of one of a graph's values."""

    name: str = ""
    """Empty for a constant that the model does not hold yet."""
    dtype: int = TensorProto.UNDEFINED
    shape: Shape | None = None
    compute: Callable[[], Any] | None = None
    """Gives a constant's array. Weights are read only when something needs them."""
    stored: bool = False
    """Whether the graph holds it as it is, in an initializer or a Constant node."""
    sizes: Any = None
    """For integers that are made of other values' sizes: an array of integers and lines."""
    maker: Any = None
    """The node that gives it."""

    @classmethod
    def holding(cls, array: Any, name: str = "") -> "Value":
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        return cls(name, dtype, array.shape, lambda: array)

    @property
    def count(self) -> float:
        """Its number of elements, or infinity if that is not fixed."""
        if self.shape is None or any(isinstance(size, str) for size in self.shape):
            return math.inf
        return math.prod(map(int, self.shape))


@dataclass(eq=False)
class Line:
    op: str
    operands: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    shape: Shape | None = None
    value: Value | None = None
    """What an `input` line reads."""

    def reads(self) -> Iterator["Line"]:
        for each in (*self.options.values(), *self.operands):
            yield from (x for x in (each if type(each) is list else [each]) if type(x) is Line)

    def reading(self, other: Callable[["Line"], Any]) -> "Line":
        """A copy that reads `other(line)` for each line that this one reads."""

        def swapped(each: Any) -> Any:
            if type(each) is list:
                return list(map(swapped, each))
            return other(each) if type(each) is Line else each

        options = {name: swapped(each) for name, each in self.options.items()}
        return Line(self.op, swapped(self.operands), options, self.shape, self.value)

    def with_options(self, **options: Any) -> "Line":
        return dataclasses.replace(self, options=self.options | options)

    @property
    def number(self) -> float | None:
        """The value of a constant that has no axes."""
        is_number = self.op == "constant" and "shape" not in self.options
        return self.options["value"] if is_number else None

    @property
    def is_weight(self) -> bool:
        return self.value is not None and self.value.compute is not None

    @property
    def array(self) -> Any:
        """A weight's or a number's elements."""
        return self.value.compute() if self.value and self.value.compute else np.array(self.number)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)


def line(op: str, *operands: Any, **options: Any) -> Line:
    """Options that are None are left out."""
    return Line(op, list(operands), {k: v for k, v in options.items() if v is not None})


def read(value: Value) -> Line:
    return Line("input", shape=value.shape, value=value)


def number(value: float) -> Line:
    return Line("constant", options={"value": float(value)}, shape=())


def weight(array: Any) -> Line:
    return read(Value.holding(np.asarray(array, np.float32, order="C")))


def scaled(x: Line, factor: float) -> Line:
    return x if factor == 1 else Line("multiply", [x, number(factor)], shape=x.shape)


def chained(op: str, operands: Iterable[Line]) -> Line:
    return functools.reduce(functools.partial(line, op), operands)


def in_order(outputs: Sequence[Line]) -> list[Line]:
    """All that the outputs need, each as late as it can come, so that chains stay together."""
    ordered: list[Line] = []
    seen: set[Line] = set()
    stack: list[tuple[Line | None, Iterator[Line]]] = [(None, iter(outputs))]
    while stack:
        current, rest = stack[-1]
        if (unseen := next((each for each in rest if each not in seen), None)) is not None:
            seen.add(unseen)
            stack.append((unseen, unseen.reads()))
        elif stack.pop() and current is not None:
            ordered.append(current)
    return ordered


def with_elements_needed(outputs: Sequence[Line]) -> set[Line]:
    """The outputs and the lines that they need, but for those of which only a size is read."""
    return {each for x in in_order(outputs) if x.op != "dim" for each in x.reads()}.union(outputs)


Readers = Counter[Line]
Rule = Callable[[Line, Readers], Line | None]
"""Gives a line of the same value to stand in for this one, if it knows a better."""


def rewritten(outputs: Sequence[Line], *rules: Rule) -> list[Line]:
    """The outputs after one pass of the rules, which see a line after those that it reads."""
    lines = in_order(outputs)
    before = Counter([*outputs, *(each for reader in lines for each in reader.reads())])
    readers, now = Readers(), dict[Line, Line]()
    for old in lines:
        new = old.reading(now.__getitem__)
        for rule in rules:
            new = rule(new, readers) or new
        if new.shape is None:
            new.shape = old.shape
        # A line that only passed its operand on was itself one of that operand's readers.
        passes_on = any(now[each] is new for each in old.reads())
        readers[new] += before[old] - passes_on
        now[old] = new
    return [now[each] for each in outputs]


def written(outputs: Sequence[Line]) -> tuple[str, list[Value]]:
    """The program's text, and the node's inputs."""
    lines = sorted(in_order(outputs), key=lambda each: each.op != "input")
    places = {each: f"%{index}" for index, each in enumerate(lines)}

    def word(each: Any) -> str:
        if type(each) is list:
            return ",".join(map(word, each))
        return places[each] if type(each) is Line else str(each)

    def text(each: Line) -> str:
        options = (f"{name}={word(value)}" for name, value in each.options.items())
        return " ".join([each.op, *map(word, each.operands), *options])

    program = [*map(text, lines), *(f"output {places[each]}" for each in outputs)]
    return "\n".join(program), [each.value for each in lines if each.value]
