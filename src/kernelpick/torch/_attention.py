"""Attention without a mask, as two selected products around PyTorch's softmax."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.constraints import DEFAULT, Constraints
from ..kernels.dtypes import spelled
from ..kernels.strides import dense_strides
from . import _choosing, _devices
from ._layers import Product
from ._operations import FusedOp, PreparedCall

# PyTorch's fused kernel never stores the scores, and is one call for the whole batch. So it keeps
# the sequences whose scores would leave the cache, and those with too little work for five calls.
_SCORES = range(1 << 18, 1 << 21)
_LEAST_WIDTH = 64


class _Scratch(threading.local):
    """Every layer's scores. New memory for each would have to be paged in."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.scores = torch.empty(_SCORES.stop, dtype=torch.float32, device="cpu")


_SCRATCH = _Scratch()


@dataclass(eq=False)
class Attention(FusedOp):
    """The operands are queries, keys and values, each (batch, heads, tokens, width).

    Half types are widened, so that the scores are float32, as they are in PyTorch's fused kernel.
    """

    scale: float | None
    order: tuple[int, ...]
    """Of the result's axes in memory."""
    constraints: Constraints = DEFAULT

    def reference(self, *operands: Tensor) -> Tensor:
        q, k, v = operands
        return functional.scaled_dot_product_attention(q, k, v, scale=self.scale)

    def prepare(self, operands: Sequence[Tensor], reuse_weights: bool) -> PreparedCall | None:
        q, k, v = operands
        (batch, heads, queries, width), keys = q.shape, k.shape[2]
        alike = k.shape == (batch, heads, keys, width) and v.shape[:3] == k.shape[:3]
        if not (alike and batch and width >= _LEAST_WIDTH and heads * queries * keys in _SCORES):
            return None
        if _choosing.is_fast_half(spelled(q.dtype), _devices.current_devices("cpu").selecting):
            return None
        product, wide = Product(constraints=self.constraints), torch.float32
        score = product.prepare((q[0].float(), k[0].float().mT), reuse_weights)
        weights = q.new_empty(heads, queries, keys, dtype=wide)
        mix = product.prepare((weights, v[0].float()), reuse_weights)
        if not (score and mix):
            return None  # PyTorch's products are the faster.
        plans: Any = score.plan, mix.plan
        scale = width**-0.5 if self.scale is None else self.scale

        def run(q: Tensor, k: Tensor, v: Tensor, result: Tensor) -> None:
            scores = _SCRATCH.scores.as_strided(score.shape, score.strides)
            mixed = q.new_empty(mix.shape, dtype=wide)
            for index in range(batch):
                plans[0](q[index].float() * scale, k[index].float().mT, scores)
                plans[1](torch.softmax(scores, 2, out=scores), v[index].float(), mixed)
                result[index].copy_(mixed)

        shape = (batch, *mix.shape)
        stored = dense_strides(tuple(shape[axis] for axis in self.order), 1)
        strides = tuple(stored[self.order.index(axis)] for axis in range(4))
        return PreparedCall(shape, strides, run, False, plan=score.plan, choice=score.choice)
