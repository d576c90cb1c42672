"""What takes the place of a run of PyTorch's calls in a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.plans import Plan
from ..kernels.problems import Shape
from ..selector.choosing.choice import Choice


def _as_given(*operands: Tensor) -> Sequence[Tensor | None]:
    return operands


def _whole(result: Tensor) -> Tensor:
    return result


class PreparedCall(NamedTuple):
    """An operation for operands of one size: `run(*arrange(*operands), target(result))`."""

    shape: Shape
    strides: Shape
    """Of the result, in elements."""
    run: Callable[..., Any]
    takes_arrays: bool
    """Whether `run` takes the back end's arrays in place of tensors."""
    arrange: Callable[..., Sequence[Tensor | None]] = _as_given
    target: Callable[[Tensor], Tensor] = _whole
    plan: Plan | None = None
    choice: Choice | None = None
    provisional: bool = False
    """Whether a faster kernel was passed over, to save transforming the weights."""


class FusedOp(ABC):
    sources: Sequence[Any] = ()
    """The storages of the tensors that its weights were taken from."""

    @abstractmethod
    def reference(self, *operands: Tensor) -> Tensor:
        """The calls that it replaces, in PyTorch."""

    @abstractmethod
    def prepare(self, operands: Sequence[Tensor], reuse_weights: bool) -> PreparedCall | None:
        """None leaves these operands to PyTorch, as the faster or the only one that takes them.

        With `reuse_weights`, a kernel whose form of the weights exists is preferred. Raises
        NoKernelError or DeviceError if a kernel is wanted and none can run.
        """
