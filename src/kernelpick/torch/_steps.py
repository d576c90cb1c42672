"""An operation of a graph, bound to operands of one size and to the buffer for its result."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import plans
from ..kernels.cpu.arrays import from_torch
from ..kernels.errors import DeviceError, KernelpickError, NoKernelError
from ._arena import Arena
from ._operations import FusedOp, PreparedCall

SETTLE_AFTER = 8
"""Calls at one size, after which weights are transformed again for a faster kernel."""


class CallSite(NamedTuple):
    """An operation's place in its graph."""

    title: str
    sources: tuple[int | None, ...]
    """For each operand, the number of the step whose result it is, if it is one."""
    life: tuple[int, int] | None
    """The positions between which its result is needed, or None if it may outlive the call."""
    position: int = 0


class Step:
    def __init__(
        self,
        operation: FusedOp,
        site: CallSite,
        operands: Sequence[Tensor],
        reuse_weights: bool,
        report: Callable[[KernelpickError], None],
    ) -> None:
        """`report` is told why, if PyTorch must run what a kernel should."""
        self.operation, self.site, self._report = operation, site, report
        self._bind(operands, reuse_weights)

    def _bind(self, operands: Sequence[Tensor], reuse_weights: bool) -> None:
        self.failure: str | None = None
        """Why no kernel can run, if one should."""
        try:
            self.prepared = self.operation.prepare(operands, reuse_weights)
        except (NoKernelError, DeviceError) as error:
            self._report(error)
            self.prepared, self.failure = None, str(error)
        self.dtype = operands[0].dtype
        self._shapes = [operand.shape for operand in operands]
        self.result: Tensor | None = None
        """Its place in an arena."""
        self._target: Any = None
        # Operands that are the same tensors in every call, and the arguments of `run` for them.
        self._operands: Sequence[Tensor | None] = (None,)
        self._arguments: Sequence[Any] = ()

    def twin(self, operands: Sequence[Tensor]) -> "Step":
        """The same operation, prepared afresh."""
        return Step(self.operation, self.site, operands, False, self._report)

    @property
    def provisional(self) -> bool:
        return bool(self.prepared and self.prepared.provisional)

    def aim(self, place: Tensor | None) -> None:
        """Has the next calls write to `place`, if it is laid out as the result is."""
        prepared, self.result, self._target = self.prepared, None, None
        if prepared and place is not None and place.stride() == prepared.strides:
            self.result = place
            [self._target] = _passed(prepared, [prepared.target(place)])

    def watched(self, intercept: Callable[..., Tensor] | None, *operands: Tensor) -> Tensor:
        """A call that `intercept(step, *operands)` makes, if it is given, and observers see."""
        result = intercept(self, *operands) if intercept else self(*operands)
        self.notify()
        return result

    def notify(self) -> None:
        """Tells the observers of a call that went round the plan's own."""
        if self.prepared and self.prepared.plan and self.prepared.takes_arrays:
            for observe in plans.OBSERVERS:
                observe(self.prepared.plan)

    def place(self, arena: Arena, operands: Sequence[Tensor]) -> None:
        """Takes a buffer for the result, and prepares the whole call if the operands have too."""
        prepared, first = self.prepared, operands[0]
        if prepared is None or self.site.life is None or not first.is_cpu:
            return  # On a GPU, PyTorch's allocator reuses memory, and knows the streams.
        self.result = arena.tensor(prepared.shape, prepared.strides, first.dtype, self.site.life)
        [self._target] = _passed(prepared, [prepared.target(self.result)], arena.array)
        if all(map(arena.owns, operands)):
            arranged = prepared.arrange(*operands)
            if all(map(_is_view, operands, arranged)):
                self._operands = operands
                self._arguments = (*_passed(prepared, arranged, arena.array), self._target)

    def __call__(self, *operands: Tensor) -> Tensor:
        prepared = self.prepared
        if prepared is not None and all(map(operator.is_, operands, self._operands)):
            prepared.run(*self._arguments)
            return self.result
        if [operand.shape for operand in operands] != self._shapes:  # They depend on the data.
            self._bind(operands, reuse_weights=True)
            prepared = self.prepared
        if prepared is None:
            return self.operation.reference(*operands)
        result, target = self.result, self._target
        if result is None:
            like = operands[0]
            result = torch.empty_strided(
                prepared.shape, prepared.strides, dtype=like.dtype, device=like.device
            )
            [target] = _passed(prepared, [prepared.target(result)])
        prepared.run(*_passed(prepared, prepared.arrange(*operands)), target)
        return result


def _is_view(operand: Tensor, arranged: Tensor | None) -> bool:
    return arranged is operand or (
        arranged is not None and arranged.data_ptr() == operand.data_ptr()
    )


def _passed(
    prepared: PreparedCall,
    tensors: Sequence[Tensor | None],
    to_array: Callable[[Tensor], Any] = from_torch,
) -> Sequence[Any]:
    if not prepared.takes_arrays:
        return tensors
    return [None if tensor is None else to_array(tensor) for tensor in tensors]
