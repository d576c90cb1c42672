"""`scaled_dot_product_attention` on a selected kernel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels import operations
from ..kernels.constraints import DEFAULT, Constraints
from ..kernels.errors import ProblemError
from ..kernels.operations.attention.arranging import additive
from ..kernels.strides import dense_strides
from . import _choosing, _devices
from ._layers import runs_directly
from ._operations import FusedOp, PreparedCall

_EAGER = _choosing.Eager("cpu.vendor.torch_attention", torch.backends.cuda.matmul, repacks=False)


@dataclass(eq=False)
class Attention(FusedOp):
    """The operands are queries, keys and values, each (batch, heads, tokens, width), and perhaps a
    mask, which is boolean or of their dtype."""

    scale: float | None
    order: tuple[int, ...]
    """Of the result's axes in memory."""
    causal: bool = False
    grouped: bool = False
    constraints: Constraints = DEFAULT

    def reference(self, *operands: Tensor) -> Tensor:
        (q, k, v), mask = operands[:3], operands[3] if operands[3:] else None
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=self.causal, scale=self.scale, enable_gqa=self.grouped
        )

    def problem(self, *operands: Tensor) -> operations.Attention | None:
        """None where the heads or the batch broadcast, or PyTorch would raise an error."""
        q, k, v = (tuple(operand.shape) for operand in operands[:3])
        layout = "blhd" if self.order == (0, 2, 1, 3) and min(q[1:3]) > 1 else "bhld"
        options = len(operands) > 3, self.causal, self.scale, operands[0].dtype, layout
        try:
            problem = operations.Attention(q, k, v, *options)
        except ProblemError:
            return None
        return problem if problem.flops and (self.grouped or k[1] in (1, q[1])) else None

    def prepare(self, operands: Sequence[Tensor], reuse_weights: bool) -> PreparedCall | None:
        problem = self.problem(*operands)
        if problem is None or self.order[-1] != 3:
            return None
        device, running = _devices.current_devices("cpu")
        pick = _choosing.choose(problem, device, self.constraints, (), _EAGER)
        if pick is None:
            return None
        if self.constraints.exclusion(pick.kernel, problem, running):
            running = device  # The kernel needs the threads that it was chosen for.
        plan, direct = (
            operations.make_plan(pick.kernel, problem, running),
            runs_directly(pick.kernel),
        )
        stored = dense_strides(tuple(problem.output[axis] for axis in self.order), 1)
        return PreparedCall(
            problem.output,
            tuple(stored[self.order.index(axis)] for axis in range(4)),
            run=plan.runner if direct else lambda *arrays: plan(*arrays[:-1], out=arrays[-1]),
            takes_arrays=direct,
            arrange=functools.partial(_arranged, problem),
            plan=plan,
            choice=pick.choice,
        )


def _arranged(
    problem: operations.Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Sequence[Tensor | None]:
    """With a contiguous last axis, and a mask that is added."""
    if mask is not None:
        mask = additive(mask, problem.dtype)
        mask = _in_rows(mask.expand(*mask.shape[:-1], problem.depth)).expand(problem.scores)
    return *map(_in_rows, (q, k, v)), mask


def _in_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
