"""The JSON that requests carry. Problems and tensors' data stay unparsed until they are needed."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct, field

from .refusals import Refusal

T = TypeVar("T")

VERSION = "1"
"""The one version that the protocol's models, conv2d and matmul, have."""

Size = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Name = Annotated[str, Meta(max_length=200)]
# MLServer's clients name the Python type that a request or a tensor stands for: a NumPy array, or a
# data frame with a column for each tensor. The numbers travel in the same way for both.
ContentType = Literal["np", "pd"] | None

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


class MatmulParameters(DeviceAndConstraints, kw_only=True):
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


class Conv2dParameters(MatmulParameters, kw_only=True):
    stride: int = 1
    stride_h: int | None = None
    stride_w: int | None = None
    padding: int | Name | None = None
    pad_h: int | None = None
    pad_w: int | None = None
    pad_bottom: int | None = None
    pad_right: int | None = None
    dilation: int = 1
    dilation_h: int | None = None
    dilation_w: int | None = None
    groups: int = 1
    max_pool: bool = False
    channels_last: bool = False
    layout: Name | None = None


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
    inputs: Annotated[list[Input], Meta(max_length=4)]


class MatmulRequest(Tensors, kw_only=True):
    id: Annotated[str, Meta(max_length=1000)] | None = None
    parameters: MatmulParameters | None = field(default_factory=MatmulParameters)
    outputs: Annotated[list[Output], Meta(max_length=1)] | None = None


class Conv2dRequest(MatmulRequest, kw_only=True):
    parameters: Conv2dParameters | None = field(default_factory=Conv2dParameters)


def decode(text: Any, kind: type[T], what: str = "the request") -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        parts = (pattern.search(str(error)) for pattern in (_PATH, _FIELD))
        path = ".".join(part[1][:100] for part in parts if part and part[1])
        raise Refusal(422, f"cannot read {what}: {error!s:.300}", path) from error
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"cannot read {what}: {error!s:.300}") from error
