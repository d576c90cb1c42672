"""Tensors as the Open Inference Protocol carries them: JSON, or its binary extension."""

import math
import re
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...kernels import dtypes
from ...kernels.problems import Shape
from ..http.messages import Input, Tensors, decode
from ..http.refusals import Refusal, Reply, check_limit
from ..settings import Settings
from .frames import Job

DTYPES = {"FP32": "float32", "FP64": "float64", "FP16": "float16", "BF16": "bfloat16"}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
JSON_BYTES = 24
"""What an element takes as JSON, at most."""

_HEADER = "inference-header-content-length"
# JSON has no NaN or Infinity, but Python's clients write them all the same, without quotes.
_BARE = re.compile(rb"(?<=[\[,\s])(NaN|-?Infinity)(?=[\],\s])")
_NUMBER: Any = float | Literal["NaN", "Infinity", "-Infinity"]
_SPELLED = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_OPENING = re.compile(rb"[\[\s]*")
_ENCODED_AT_ONCE = 1 << 16

R = TypeVar("R", bound=Tensors)


class Tensor:
    """An input that has passed the limits. Nothing is allocated for it before `array`."""

    def __init__(self, given: Input, binary: memoryview | None, settings: Settings) -> None:
        self.name, self.shape, self._data, self._binary = (
            given.name,
            given.shape,
            given.data,
            binary,
        )
        if given.datatype not in DTYPES:
            self._reject(f"its datatype is {given.datatype}, not one of {', '.join(DTYPES)}")
        self.dtype = DTYPES[given.datatype]
        size = bounding_bytes(self.shape, dtypes.ITEMSIZE[self.dtype])
        what = f"input {self.name} would take {{}} bytes"
        check_limit(settings, "max_tensor_bytes", size, what, 413, self.name)
        if (binary is None) == (len(given.data) == 0):
            self._reject("it needs either data or the parameter binary_data_size")
        needed = math.prod(self.shape) * dtypes.ITEMSIZE[self.dtype]
        if binary is not None and len(binary) != needed:
            self._reject(f"shape {list(self.shape)} takes {needed} bytes, not {len(binary)}")

    def _reject(self, rule: str) -> NoReturn:
        raise Refusal(422, f"cannot read input {self.name}: {rule}", self.name)

    def array(self) -> NDArray[Any]:
        if self._binary is not None:
            return np.frombuffer(self._binary, dtypes.STORAGE[self.dtype]).reshape(self.shape)
        text, size = bytes(self._data), math.prod(self.shape)
        opening = _OPENING.match(text)
        depth = opening[0].count(b"[") if opening else 0
        rule = f"data must hold the {size} numbers of shape {list(self.shape)}, flat or nested so"
        if not 1 <= depth <= max(1, len(self.shape)) or (size and text.count(b",") + 1 != size):
            self._reject(rule)
        kind = _NUMBER
        for _ in range(depth):
            kind = list[kind]  # type: ignore[valid-type]
        try:
            values = np.array(msgspec.json.decode(text, type=kind), np.float64)
        except msgspec.ValidationError as error:
            self._reject(f"in data, {error}")
        except ValueError:
            self._reject(rule)
        if values.size != size or (size and values.shape not in ((size,), self.shape)):
            self._reject(rule)
        return dtypes.narrow(values, self.dtype).reshape(self.shape)


def bounding_bytes(shape: Shape, itemsize: int) -> int:
    """An axis of size 0 counts as 1, so that a shape such as [0, 10**9] cannot pass the limits."""
    return math.prod(size or 1 for size in shape) * itemsize


def read_request(
    job: Job, body: bytes, kind: type[R], settings: Settings
) -> tuple[R, dict[str, Tensor]]:
    length = job.headers.get(_HEADER, str(len(body)))
    if not re.fullmatch("[0-9]{1,18}", length) or int(length) > len(body):
        rule = f"it must be a number of bytes within the body's {len(body)}"
        raise Refusal(400, f"cannot read Inference-Header-Content-Length {length!r:.40}: {rule}")
    text, rest = body[: int(length)], memoryview(body)[int(length) :]
    if b"NaN" in text or b"Infinity" in text:
        text = _BARE.sub(rb'"\1"', text)
    request, tensors = decode(text, kind), {}
    for given in request.inputs:
        size = given.parameters.binary_data_size if given.parameters else None
        if given.name in tensors:
            raise Refusal(422, f"cannot read input {given.name}: it is given twice", given.name)
        if size and size > len(rest):
            rule = f"binary_data_size is {size}, but only {len(rest)} bytes are left in the body"
            raise Refusal(422, f"cannot read input {given.name}: {rule}", given.name)
        tensors[given.name] = Tensor(given, None if size is None else rest[:size], settings)
        rest = rest[size or 0 :]
    if rest:
        raise Refusal(422, f"cannot read the body: {len(rest)} bytes belong to no input")
    return request, tensors


def write_response(head: dict[str, Any], y: NDArray[Any], binary: bool) -> Reply:
    datatype = DATATYPES[dtypes.NAMES[y.dtype]]
    output: dict[str, Any] = {"name": "y", "datatype": datatype, "shape": y.shape}
    values = np.ascontiguousarray(y).reshape(-1)
    if not binary:
        data = msgspec.Raw(b"[" + b",".join(_json_pieces(values)) + b"]")
        return Reply(msgspec.json.encode(head | {"outputs": [output | {"data": data}]}))
    output["parameters"] = {"binary_data_size": y.nbytes}
    text = msgspec.json.encode(head | {"outputs": [output]})
    headers = (("content-type", "application/octet-stream"), (_HEADER, str(len(text))))
    return Reply(text + values.view(np.uint8).data, headers=headers)


def _json_pieces(values: NDArray[Any]) -> Iterator[bytes]:
    for start in range(0, len(values), _ENCODED_AT_ONCE):
        piece = dtypes.widen(values[start : start + _ENCODED_AT_ONCE])
        numbers = piece.tolist()
        for index in np.flatnonzero(~np.isfinite(piece)):
            numbers[index] = _SPELLED[str(numbers[index])]
        yield msgspec.json.encode(numbers)[1:-1]
