"""Instantiates the templates in source/, compiles them through NVRTC, and launches them.

A kernel's arguments are C structs, passed by value. Each has a NamedTuple of the same name and
fields, whose annotations give the C types.
"""

import contextlib
import contextvars
import functools
import hashlib
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..errors import DeviceError
from . import driver
from .costs import ceil_div

SOURCE = Path(__file__).parent / "source"
OPTIONS = ("--std=c++17", f"-I{SOURCE}")

CTYPE = {"float32": "float", "float64": "double", "float16": "Half", "bfloat16": "BFloat16"}

Pointer = Annotated[int, np.uint64]
Long = Annotated[int, np.int64]
Int = Annotated[int, np.int32]
Word = Annotated[int, np.uint32]


class Divisor(NamedTuple):
    value: Word
    multiplier: Word
    shift: Word


def divisor(value: int) -> Divisor:
    """Granlund and Montgomery's multiplier, less its leading bit."""
    shift = (value - 1).bit_length()
    return Divisor(value, 2**32 * (2**shift - value) // value + 1, shift)


@functools.cache
def layout(kind: Any) -> np.dtype[Any]:
    """The C layout of a scalar, a record, or an Annotated[Sequence[kind], length]."""
    if typing.get_origin(kind) is not Annotated:
        fields = typing.get_type_hints(kind, include_extras=True)
        return np.dtype([(name, layout(field)) for name, field in fields.items()], align=True)
    base, detail = typing.get_args(kind)
    if base is int:
        scalar: np.dtype[Any] = np.dtype(detail)
        return scalar
    return np.dtype((layout(typing.get_args(base)[0]), detail))


def instance(template: str, *arguments: str | int) -> str:
    """`template<arguments>` in C++."""
    spelled = (str(item).lower() if isinstance(item, bool) else str(item) for item in arguments)
    return f"{template}<{', '.join(spelled)}>"


@functools.cache
def _digest() -> str:
    files = sorted(SOURCE.glob("*.cu*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class Launch(NamedTuple):
    """A launch with its arguments packed. Calling it queues it on the current stream."""

    function: Any
    grid: tuple[int]
    block: tuple[int]
    arguments: tuple[Any, ...]
    shared_bytes: int

    def __call__(self) -> None:
        try:
            self.function(self.grid, self.block, self.arguments, shared_mem=self.shared_bytes)
        except RuntimeError as error:
            raise DeviceError(f"cannot launch {self.function.name}: {error}") from error


_DEFERRED: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar(
    "deferred", default=None
)


@contextlib.contextmanager
def deferred() -> Iterator[list[Launch]]:
    """Collects this thread's launches, compiled and packed, instead of queuing them."""
    launches: list[Launch] = []
    token = _DEFERRED.set(launches)
    try:
        yield launches
    finally:
        _DEFERRED.reset(token)


@dataclass(frozen=True)
class Program:
    """One instance of a template with `kThreads`, `kSharedBytes` and a static `run`."""

    file: str
    type: str
    parameters: tuple[Any, ...]
    threads: int = 256
    shared_bytes: int = 0
    generated: str = ""
    """C++ that `file` needs before it."""
    resident: int = 1
    """How many blocks its registers must leave room for on a multiprocessor, from sm_80 on."""

    @property
    def entry(self) -> str:
        return f"kernelpick_{self.type.partition('<')[0]}"

    def code(self) -> str:
        """CuPy's cache is keyed by this text and not by what it includes, hence the digest."""
        names = [kind.__name__ for kind in self.parameters]
        declared = ", ".join(f"const {name} p{i}" for i, name in enumerate(names))
        lines = [
            f"// Sources: {_digest()}",
            "#include <common.cuh>",
            self.generated,
            f"#include <{self.file}>",
            f"using Program = {self.type};",
            f"static_assert(Program::kThreads == {self.threads});",
            f"static_assert(Program::kSharedBytes == {self.shared_bytes});",
            *(
                f"static_assert(sizeof({kind.__name__}) == {layout(kind).itemsize});"
                for kind in self.parameters
            ),
            # Left to choose, ptxas spills a few registers to fit one more block.
            f"constexpr int kResident = kArch >= 80 ? {self.resident} : 1;",
            f'extern "C" __global__ void __launch_bounds__({self.threads}, kResident)',
            f"{self.entry}({declared})",
            f"{{ Program::run({', '.join(f'p{i}' for i in range(len(names)))}); }}",
        ]
        return "\n".join(lines) + "\n"

    def load(self) -> "Program":
        """Compiles now what would else be compiled by the first launch."""
        _function(self, driver.ordinal())
        return self

    def launch(self, blocks: int, *arguments: Sequence[Any]) -> None:
        """Queues `blocks` blocks on the current stream."""
        function = _function(self, driver.ordinal())
        # CuPy passes a NumPy array of one element by value.
        packed = tuple(
            np.array([record], layout(kind))
            for record, kind in zip(arguments, self.parameters, strict=True)
        )
        launch = Launch(function, (blocks,), (self.threads,), packed, self.shared_bytes)
        if (launches := _DEFERRED.get()) is None:
            launch()
        else:
            launches.append(launch)

    def cover(self, count: int, *arguments: Sequence[Any]) -> None:
        """Launches an Elementwise program, whose threads loop if `count` exceeds the grid."""
        if count:
            self.launch(min(ceil_div(count, self.threads), 2**24), *arguments)


# CuPy never unloads a module, which a captured graph relies on, so nothing is gained by evicting.
@functools.cache
def _function(program: Program, gpu: int) -> Any:
    cupy = driver.cupy()
    action = f"compile {program.type} for GPU {gpu}"
    try:
        with driver.attempt(action):
            function = cupy.RawKernel(program.code(), program.entry, OPTIONS)
            function.compile()
            function.max_dynamic_shared_size_bytes = program.shared_bytes
    except cupy.cuda.compiler.CompileException as error:
        raise DeviceError(f"cannot {action}: {error}") from error
    return function
