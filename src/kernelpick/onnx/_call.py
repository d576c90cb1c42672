"""An ONNX node as its lowering sees it."""

from typing import Any

from onnx import TensorProto

from ..selector.workloads.onnx_model import attributes_of, version_of
from ._facts import Facts
from ._program import Line, Value, number, read
from ._sizes import Size, sizes_in


class DeclinedError(Exception):
    """The node is left to ONNX Runtime. The message says why, and follows the operator's name."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DeclinedError(reason)


class Call:
    """Reading an attribute marks it as understood. A node with any other is not taken."""

    def __init__(self, node: Any, facts: Facts) -> None:
        self.node, self.facts, self.version = node, facts, version_of(node)
        self.unread = attributes_of(node)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.unread.pop(name, default)
        return found.decode(errors="replace") if isinstance(found, bytes) else found

    def attributes(self, *names: str) -> dict[str, Any]:
        return {name: self.attribute(name) for name in names if name in self.unread}

    def only(self, name: str, *allowed: Any) -> Any:
        """An attribute that must have one of these values. The first is its default."""
        found = self.attribute(name, allowed[0])
        require(found in allowed, f"with {name}={found!s:.40}")
        return found

    def has(self, index: int) -> bool:
        return index < len(self.node.input) and bool(self.node.input[index])

    def value(self, index: int) -> Value:
        require(self.has(index), "without an input that it needs")
        return self.facts[self.node.input[index]]

    def tensor(self, index: int) -> Line:
        value = self.value(index)
        require(value.dtype, "of unknown type")
        name = TensorProto.DataType.Name(value.dtype).lower()
        require(value.dtype == TensorProto.FLOAT, f"in {name}")
        return read(value)

    def tensors(self, first: int = 0) -> list[Line]:
        return [self.tensor(i) for i in range(first, len(self.node.input)) if self.has(i)]

    def operand(self, index: int) -> Line:
        """Of an operator that broadcasts. A lone constant is a number, unless it adds axes."""
        x = self.tensor(index)
        others = (self.facts[name] for name in self.node.input if name)
        rank = max((len(each.shape or ()) for each in others if not each.compute), default=0)
        is_number = x.is_weight and self.value(index).count == 1 and len(x.shape or ()) <= rank
        return number(x.array.item()) if is_number else x

    def rank(self, index: int = 0) -> int:
        shape = self.value(index).shape
        require(shape is not None, "of unknown rank")
        return len(shape or ())

    def constant(self, index: int) -> Any:
        if (compute := self.value(index).compute) is None:
            raise DeclinedError("with an operand that is not a constant")
        return compute()

    def weight(self, index: int) -> Line:
        x = self.tensor(index)
        require(x.is_weight, "whose weights are computed, or can be overridden")
        require(self.value(index).count, "with no weights")
        return x

    def sizes(self, index: int, attribute: str = "") -> list[Size]:
        """From an input, or from the attribute that older versions have in its place."""
        if not self.has(index):
            return list(self.attribute(attribute, ()))
        sizes = sizes_in(self.value(index))
        require(sizes is not None, "with an unknown number of sizes")
        return list(sizes.flat)

    def integers(self, index: int, attribute: str = "") -> list[int]:
        sizes = self.sizes(index, attribute)
        integers = [size for size in sizes if isinstance(size, int)]
        require(integers == sizes, "with an operand that is not a constant")
        return integers
