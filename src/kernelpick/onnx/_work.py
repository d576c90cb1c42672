"""How much arithmetic a model's layers hold, and what became of it."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..selector.workloads.onnx_model import attributes_of
from ._facts import GUESSED_IMAGE, GUESSED_LENGTH, Facts

_LAYER = re.compile(r"Conv(?!ert)|MatMul|Gemm|Attention|LSTM|GRU|RNN|Einsum|MoE")
_MOST_NAMED = 8


def flops_of(node: Any, sized: Facts) -> float:
    """Of a layer, at the guessed sizes. Any other node has none."""
    kind, inputs = node.op_type, [sized[name] for name in node.input if name]
    if not _LAYER.search(kind) or len(inputs) < 2 or not node.output:
        return 0
    x, y = inputs[0], sized[node.output[0]]
    other = inputs[3] if kind.startswith("QLinear") and inputs[3:] else inputs[1]
    if x.shape and other.shape and math.isfinite(x.count * y.count * other.count):
        if "Conv" in kind:
            each = other.count / max(int(other.shape[0]), 1)
            return 2 * (x if "Transpose" in kind else y).count * each
        if "MatMul" in kind or "Gemm" in kind:
            return 2 * y.count * int(x.shape[0 if attributes_of(node).get("transA") else -1])
        if kind == "Attention" and not node.domain:
            return 2 * (x.count + y.count) * int(other.shape[-2])
    # Otherwise, each weight is taken to meet each row of the input once.
    is_sized = x.shape and 0 < x.count < math.inf
    rows = x.count / int(x.shape[-1]) if x.shape and is_sized else GUESSED_LENGTH
    return 2 * rows * sum(each.count for each in inputs if each.compute or each.stored)


@dataclass
class Account:
    stretches: int = 0
    earlier: int = 0
    """The stretches that the model held already."""
    exact: int = 0
    """The new ones that were not given the error budget."""
    layers: int = 0
    taken: float = 0
    """Their arithmetic."""
    left: dict[str, list[float]] = field(default_factory=dict)
    """The arithmetic of each other layer, by the reason that it stays with ONNX Runtime."""
    ends: Counter[str] = field(default_factory=Counter)
    """The other nodes that read a stretch's result, by the reason that they are not in it."""
    guessed: bool = False

    def __str__(self) -> str:
        total = self.taken + sum(map(sum, self.left.values())) or 1
        count = self.layers + sum(map(len, self.left.values()))
        lines = [
            f"Took {self.taken / total:.1%} of the work: {self.layers} of {count} layers, "
            f"in {self.stretches} stretch{'' if self.stretches == 1 else 'es'}."
        ]
        if self.earlier:
            lines.append(f"That leaves out the stretches that were taken before: {self.earlier}.")
        if self.exact:
            lines.append(f"Stretches whose results are rounded keep float32's error: {self.exact}.")
        if self.left:
            lines.append("Left to ONNX Runtime:")
        for reason, works in sorted(self.left.items(), key=lambda item: -sum(item[1])):
            lines.append(f"  {sum(works) / total:6.1%}  {reason} ({len(works)})")
        if self.ends:
            ends = (f"{reason} ({count})" for reason, count in self.ends.most_common(_MOST_NAMED))
            lines.append(f"Stretches end at: {'; '.join(ends)}.")
        if self.guessed:
            lines.append(
                "Work is the layers' arithmetic, with an open size taken as 1 for a batch, "
                f"{GUESSED_IMAGE} for an image and {GUESSED_LENGTH} otherwise."
            )
        return "\n".join(lines)
