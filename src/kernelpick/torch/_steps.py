"""An operation of a graph, bound to operands of one size and to the buffer for its result."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.cpu.arrays import from_torch
from ._arena import Arena
from ._operations import Operation, Task


class Site(NamedTuple):
    """An operation's place in its graph."""

    title: str
    sources: tuple[int | None, ...]
    """For each operand, the number of the step whose result it is, if it is one."""
    life: tuple[int, int] | None
    """The positions between which its result is needed, or None if it may outlive the call."""


class Step:
    def __init__(
        self, operation: Operation, site: Site, operands: Sequence[Tensor], thrifty: bool
    ) -> None:
        self.operation, self.site = operation, site
        self._bind(operands, thrifty)

    def _bind(self, operands: Sequence[Tensor], thrifty: bool) -> None:
        self.task = self.operation.task(operands, thrifty)
        self._shapes = [operand.shape for operand in operands]
        self.result: Tensor | None = None
        """Its place in an arena."""
        self._target: Any = None
        # Operands that are the same tensors in every call, and the arguments of `run` for them.
        self._operands: Sequence[Tensor | None] = (None,)
        self._arguments: Sequence[Any] = ()

    def place(self, arena: Arena, operands: Sequence[Tensor]) -> None:
        """Takes a buffer for the result, and prepares the whole call if the operands have too."""
        task, first = self.task, operands[0]
        if task is None or self.site.life is None or not first.is_cpu:
            return  # On a GPU, PyTorch's allocator reuses memory, and knows the streams.
        self.result = arena.tensor(task.shape, task.strides, first.dtype, self.site.life)
        [self._target] = _passed(task, [task.target(self.result)])
        if all(map(arena.owns, operands)):
            arranged = task.arrange(*operands)
            pairs = zip(operands, arranged, strict=False)
            if all(view is not None and view.data_ptr() == each.data_ptr() for each, view in pairs):
                self._operands = operands
                self._arguments = (*_passed(task, arranged), self._target)

    def __call__(self, *operands: Tensor) -> Tensor:
        task = self.task
        if task is not None and all(map(operator.is_, operands, self._operands)):
            task.run(*self._arguments)
            return self.result
        if [operand.shape for operand in operands] != self._shapes:  # They depend on the data.
            self._bind(operands, thrifty=True)
            task = self.task
        if task is None:
            return self.operation.reference(*operands)
        result, target = self.result, self._target
        if result is None:
            like = operands[0]
            result = torch.empty_strided(
                task.shape, task.strides, dtype=like.dtype, device=like.device
            )
            [target] = _passed(task, [task.target(result)])
        task.run(*_passed(task, task.arrange(*operands)), target)
        return result


def _passed(task: Task, tensors: Sequence[Tensor | None]) -> Sequence[Any]:
    if not task.takes_arrays:
        return tensors
    return [None if tensor is None else from_torch(tensor) for tensor in tensors]
