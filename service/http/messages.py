"""The JSON that requests carry. Problems and tensors' data stay unparsed until they are needed."""

import functools
import operator
import re
import types
from typing import Annotated, Any, Literal, TypeVar, cast, get_args

import msgspec
from msgspec import Meta, Raw, Struct, field

from ...kernels.errors import KernelpickError
from ...kernels.operations import OPERATIONS
from .refusals import Refusal

T = TypeVar("T")

VERSION = "1"
"""The one version that each of the protocol's models has. A model is an operation."""

Size = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Name = Annotated[str, Meta(max_length=200)]
# MLServer's clients name the Python type that a request or a tensor stands for: a NumPy array, or a
# data frame with a column for each tensor. The numbers travel in the same way for both.
ContentType = Literal["np", "pd"] | None

_MAX_INPUTS = 4
_PATH = re.compile(r"at `\$\.?([^`]*)`$")
_FIELD = re.compile(r"field `([^`]*)`")


class DeviceAndConstraints(Struct, kw_only=True, forbid_unknown_fields=True):
    device: Name | None = None
    max_workspace: Annotated[float, Meta(ge=0)] | None = None
    max_error: Annotated[float, Meta(ge=0)] | None = None
    exact: bool = False


class SelectOptions(DeviceAndConstraints, kw_only=True):
    one_shot: bool = False
    vendor: bool = True
    max_alternatives: Size | None = 3


class SelectRequest(SelectOptions, kw_only=True):
    problem: Raw
    explain: bool = False


class BatchRequest(SelectOptions, kw_only=True):
    problems: list[Raw]


class RunParameters(DeviceAndConstraints, kw_only=True):
    """Those that every operation takes."""

    kernel: Name | None = None
    activation: Name | None = None
    weights: Name | None = None
    binary_data_output: bool = False
    # Triton's clients may send these hints to its scheduler. They have no effect here.
    priority: int = 0
    timeout: int = 0
    content_type: ContentType = None
    headers: dict[str, Any] | None = None
    """MLServer's messages carry this field, which has no effect here."""


class InputParameters(Struct):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None


class Input(Struct):
    name: Name
    shape: Annotated[tuple[Size, ...], Meta(max_length=16)]
    datatype: Name
    parameters: InputParameters | None = None
    data: Raw = field(default_factory=Raw)


class OutputParameters(Struct, forbid_unknown_fields=True):
    binary_data: bool | None = None
    content_type: ContentType = None
    headers: dict[str, Any] | None = None


class Output(Struct):
    name: Name
    parameters: OutputParameters | None = None


class Tensors(Struct, kw_only=True):
    inputs: Annotated[list[Input], Meta(max_length=_MAX_INPUTS)]


class RunRequest(Tensors, kw_only=True):
    id: Annotated[str, Meta(max_length=1000)] | None = None
    parameters: RunParameters | None = None
    outputs: Annotated[list[Output], Meta(max_length=1)] | None = None


@functools.cache
def run_parameters(op: str) -> type[RunParameters]:
    """The parameters of every run, and those of the operation's signature."""
    operation, fields = OPERATIONS[op], []
    for name, (kind, default) in operation.signature.parameters.items():
        if name in RunParameters.__struct_fields__:
            raise KernelpickError(f"cannot serve {op}: every run already has a parameter {name}")
        fields.append((name, _with_short_text(kind), default))
    return _extended(RunParameters, f"{operation.problem_class.__name__}Parameters", fields)


@functools.cache
def run_request(op: str) -> type[RunRequest]:
    operation, parameters = OPERATIONS[op], run_parameters(op)
    most = max(_MAX_INPUTS, len(operation.signature.inputs))
    fields = [
        ("inputs", Annotated[list[Input], Meta(max_length=most)]),
        ("parameters", parameters | None, field(default_factory=parameters)),
    ]
    return _extended(RunRequest, f"{operation.problem_class.__name__}Request", fields)


def _extended(base: type[T], name: str, fields: list[Any]) -> type[T]:
    return cast(type[T], msgspec.defstruct(name, fields, bases=(base,), kw_only=True))


def _with_short_text(kind: Any) -> Any:
    """The type, with `Name` in place of `str` if it is that or a union with it."""
    members = get_args(kind) if isinstance(kind, types.UnionType) else (kind,)
    return functools.reduce(operator.or_, [Name if each is str else each for each in members])


def decode(text: Any, kind: type[T], what: str = "the request") -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        parts = (pattern.search(str(error)) for pattern in (_PATH, _FIELD))
        path = ".".join(part[1][:100] for part in parts if part and part[1])
        raise Refusal(422, f"cannot read {what}: {error!s:.300}", path) from error
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"cannot read {what}: {error!s:.300}") from error
