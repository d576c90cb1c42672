"""What the plans and the profiler need from a kind of hardware."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

from .devices import Device
from .kernel import Array, Kernel
from .problems import Problem, Shape

# Makes the given number of calls, and returns the milliseconds that one took.
Stopwatch = Callable[[int], float]


class Backend(ABC):
    """A back end's arrays have NumPy's `shape`, `strides`, `itemsize`, indexing, `transpose`,
    `swapaxes` and `reshape`. Callers' arrays of other kinds are borrowed as views.
    """

    name: ClassVar[str]
    profile_max_flops: ClassVar[float]
    """The largest problem of the built-in suites that is worth profiling here."""
    profile_dtypes: ClassVar[tuple[str, ...]]
    """The dtypes that the sampler draws from; a repeat makes one more likely."""

    @abstractmethod
    def kernels(self) -> Sequence[Kernel[Any]]:
        """Every kernel, whether or not it can run here."""

    @abstractmethod
    def device(self) -> Device:
        """The current device of this machine. Raises DeviceError if there is none."""

    def described(self) -> Sequence[Device]:
        """Well-known devices that can be asked about without being present."""
        return ()

    @abstractmethod
    def check(self, device: Device) -> None:
        """Raises DataError unless `device` holds all that this back end's kernels read."""

    def scope(self, operand: object) -> contextlib.AbstractContextManager[object]:
        """Makes the device and stream of a caller's array current."""
        return contextlib.nullcontext()

    @abstractmethod
    def borrow(self, operand: object, name: str) -> Array:
        """A view of a caller's array. Raises OperandError if it is not one of this back end."""

    @abstractmethod
    def lend(self, array: Array, like: object) -> Any:
        """A view of `array` as the kind of array that `like` is."""

    @abstractmethod
    def dtype(self, array: Array) -> str: ...

    @abstractmethod
    def empty(self, shape: Shape, strides: Shape, dtype: str) -> Array:
        """A new array. `strides` are in bytes, and dense."""

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None: ...

    @abstractmethod
    def broadcast(self, array: Array, shape: Shape) -> Array: ...

    @abstractmethod
    def overlaps(self, first: Array, second: Array) -> bool:
        """Whether the arrays may share memory."""

    @abstractmethod
    def aligned(self, array: Array) -> bool:
        """Whether the address and the strides are multiples of the element size."""

    @abstractmethod
    def writable(self, array: Array) -> bool: ...

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array:
        """A dense host array on the device, with the same strides."""

    @abstractmethod
    def download(self, array: Array) -> NDArray[Any]:
        """The array on the host, once the work that writes it is done."""

    @abstractmethod
    def stopwatch(self, plan: Callable[..., Any], operands: Sequence[Array]) -> Stopwatch:
        """Times `plan(*operands)`."""

    def precompile(self, problem: Problem, device: Device, kernels: Sequence[Kernel[Any]]) -> None:  # noqa: B027
        """Compiles ahead what planning these kernels would, if they are compiled at run time."""

    def started(self) -> bool:
        """Whether `device` has nothing left to load or start."""
        return True

    def may_wait(self) -> bool:
        """Whether a result can be downloaded now. It cannot while a graph is being captured."""
        return True

    def healthy(self) -> bool:
        """Whether this process can go on running kernels after one of them raised."""
        return True
