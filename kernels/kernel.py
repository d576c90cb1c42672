"""What every kernel provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from .. import _native
from .devices import Device
from .dtypes import accumulator, varied_sum_error
from .problems import Problem

ACTIVATIONS = _native.ACTIVATIONS

# A back end's own array: numpy.ndarray on the CPU.
Array = Any

# Called as run(*inputs, result), with `Problem.runner_inputs` in their order, and None for one that
# is absent or that the plan holds: run(x, residual, y) for a convolution, and run(a, b, c) for a
# product. It returns the last argument, filled, or an array of its own with the same strides.
#
# No operand is empty or misaligned, or overlaps the result. x, residual (or None) and y are dense
# in the problem's layout. a, b and c have three axes, and c is dense. A matrix of a or b has unit
# stride along its rows, or its columns if transposed; its other stride is at least that extent,
# and the batch stride is any non-negative one. A stride on an axis of size 1 means nothing.
# b is None when the plan holds it. A runner may be called from many threads at once.
Runner = Callable[..., Array]

P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Constants:
    """What a plan fixes. The arrays are the caller's: a kernel copies what it keeps.

    `weight` is a row-major (K, C/groups, R, S) filter, or a constant `b` in the form that a runner
    would get, with a batch axis of 1 if every product shares it. `bias` is dense, one value to an
    output channel or column. The result is activation(sum + bias + residual), then pooled.
    """

    weight: Array = None
    bias: Array = None
    activation: str | None = None
    shared: MutableMapping[Hashable, Any] | None = None
    """Where plans of the same weights, for other input sizes, keep their transformed forms. It
    may hold them weakly: a runner keeps alive what it uses."""


class Kernel(ABC, Generic[P]):
    """One algorithm with fixed tuning parameters. Only `prepare` needs the hardware."""

    backend: ClassVar[str]
    op: ClassVar[str]
    family: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when the kernel's speed changes: timings of other versions are then ignored."""
    exact: bool = True
    """Whether an output depends on its own inputs alone, and an infinity stays one."""
    dtypes: ClassVar[Sequence[str]] = ("float32",)
    """The dtypes of the problems that it takes. It is never asked about another."""
    counterpart: str = ""
    """For a kernel in a narrower arithmetic, the name of the same algorithm in the problem's own.
    Where only that one has been timed or learnt, this one's time follows by their estimates."""
    least_error: float = 0.0
    """`error` is at least this for any problem that is not empty. Under a smaller budget, a select
    does not ask the kernel."""
    own_threads: ClassVar[bool] = False
    """Whether it runs on a thread pool of its own, which would fight with PyTorch's."""
    native: _native.Kernel | None = None
    """For a kernel that describes itself in C++, that description, which a select reads."""

    def __init__(self, *variant: str) -> None:
        self.name = ".".join((self.backend, self.family, *variant))

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    @property
    def packing(self) -> Hashable:
        """Equal for kernels whose plans can use each other's `Constants.shared` weights."""
        return self.name

    def describe(self) -> dict[str, Any]:
        """The kernel as `kernelpick kernels --json` lists it."""
        fields = ("name", "op", "backend", "family", "version", "exact")
        return {field: getattr(self, field) for field in fields} | {"missing": self.missing()}

    def missing(self) -> str | None:
        """What this installation lacks to run the kernel. Must not import that library."""
        return None

    def arithmetic(self, problem: P) -> str:
        """What it multiplies in, such as `float32` or `int16`."""
        return accumulator(problem.dtype)

    def declines(self, problem: P, device: Device) -> str | None:
        """Why the kernel cannot run `problem` on `device`."""
        return None

    @abstractmethod
    def workspace(self, problem: P, device: Device) -> int:
        """The most bytes of scratch that one call uses, prepared weights aside."""

    def error(self, problem: P) -> float:
        """A bound on the relative L2 error against float64, for data that does not cancel.

        The default holds for varied terms. Thousands of equal ones, added in one run, exceed it.
        """
        return varied_sum_error(problem.dtype, problem.depth)

    @abstractmethod
    def estimate_ms(self, problem: P, device: Device) -> float:
        """An analytic estimate of one call."""

    def estimate_prepare_ms(self, problem: P, device: Device) -> float:
        """An analytic estimate of `prepare`, which a call without a plan pays as well."""
        return 0.0

    def first_trial(self, problem: P, device: Device) -> P | None:
        """If it must be checked before its first plan on a device, a cheap problem like this."""
        return None

    @abstractmethod
    def prepare(self, problem: P, device: Device, constants: Constants) -> Runner:
        """Transforms the weights, for a problem that is neither declined nor empty."""
