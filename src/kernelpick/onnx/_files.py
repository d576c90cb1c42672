"""Reads and writes a model whose weights may lie in other files, and may not fit in memory."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from ..kernels.errors import DataError
from ..selector.text.destinations import open_destination
from ..selector.workloads.onnx_model import all_nodes, subgraphs
from ..selector.workloads.onnx_shapes import MISFITS

# Protobuf's limit is 2 GiB. Shape inference needs small tensors in the model's own file.
_MOST_BYTES_IN_ONE_FILE, _LEAST_BYTES_APART = 2**31 - 2**24, 1024
_ALIGNMENT = 4096  # So that ONNX Runtime can map each tensor.
# Protobuf gives a name that is not UTF-8 as bytes, which the onnx package takes for a wrong type.
_DAMAGE = DecodeError, AttributeError, TypeError, *MISFITS


class ModelFile:
    def __init__(self, source: bytes | Path, folder: Path | None = None) -> None:
        """`folder` holds the external data of a model that is given as bytes."""
        self.name = "the model" if isinstance(source, bytes) else str(source)
        self._folder = folder if isinstance(source, bytes) else source.parent
        self._arrays: dict[str, Any] = {}
        self.names_read: set[str] = set()
        """Of the tensors whose values have been looked at."""
        with self.reading():
            data = source if isinstance(source, bytes) else source.read_bytes()
            self.model = onnx.ModelProto.FromString(data)
            if not self.model.HasField("graph") or not self.model.graph.output:
                raise ValueError("it has no graph")
        locations = {_location(each) for each in self._tensors() if _is_apart(each)}
        self.data_files = {self._folder / each for each in locations} if self._folder else set()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turns what a damaged model raises into a DataError."""
        try:
            yield
        except OSError as error:
            raise DataError(f"cannot read {self.name}: {error.strerror or error}") from error
        except _DAMAGE as error:
            raise DataError(f"cannot read {self.name} as an ONNX model: {error}") from error

    def reader(self, tensor: Any) -> Callable[[], Any] | None:
        """The function that gives the tensor's array, if its data can be reached."""
        if _is_apart(tensor) and self._folder is None:
            return None
        return functools.partial(self._array, tensor)

    def new_tensor(self, name: str, array: Any) -> Any:
        """An initializer whose data joins it only when the model is written."""
        self._arrays[name] = array
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        return TensorProto(name=name, data_type=code, dims=array.shape)

    @property
    def is_one_file(self) -> bool:
        """Whether it was, and still can be."""
        if self.data_files:
            return False
        added = sum(array.nbytes for array in self._arrays.values())
        return bool(self.model.ByteSize() + added <= _MOST_BYTES_IN_ONE_FILE)

    def as_bytes(self) -> bytes:
        for tensor in self._tensors():
            if tensor.name in self._arrays:
                tensor.raw_data = self._arrays.pop(tensor.name).tobytes()
        return bytes(self.model.SerializeToString())

    def save(self, path: Path) -> None:
        """Weights that need a file of their own go to PATH.data. Neither file appears in part."""
        try:
            with open_destination(path) as file, contextlib.ExitStack() as stack:
                if not self.is_one_file:
                    data = data_file_of(path)
                    self._move_weights(stack.enter_context(open_destination(data)), data.name)
                file.write(self.as_bytes())
        except OSError as error:
            raise DataError(f"cannot write {path}: {error.strerror}") from error

    def _move_weights(self, file: IO[bytes], location: str) -> None:
        for tensor in self._tensors():
            if tensor.name in self._arrays:
                data = self._arrays.pop(tensor.name).tobytes()
            elif _is_apart(tensor) and self._folder:
                data = self._loaded(tensor).raw_data
            elif tensor.HasField("raw_data"):
                data = tensor.raw_data
            else:
                continue
            del tensor.external_data[:]
            if len(data) < _LEAST_BYTES_APART:
                tensor.raw_data, tensor.data_location = data, TensorProto.DEFAULT
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            for key, value in {
                "location": location,
                "offset": file.tell(),
                "length": len(data),
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            file.write(data)

    def _loaded(self, tensor: Any) -> Any:
        if not _is_apart(tensor) or self._folder is None:
            return tensor
        copy = TensorProto()
        copy.CopyFrom(tensor)
        with self.reading():
            # A download cache holds links to its files, which the onnx package will not follow.
            place = Path(os.path.normpath(_location(copy)))
            if place.is_absolute() or ".." in place.parts:
                raise ValueError(f"the data of {tensor.name:.60} lies outside the model's folder")
            target = (self._folder / place).resolve(strict=True)
            roots = self._folder.resolve(), Path(self.name).resolve().parent
            if not any(map(target.is_relative_to, roots)):
                raise ValueError(f"the data of {tensor.name:.60} lies outside the model's folder")
            info = external_data_helper.ExternalDataInfo(copy)
            with target.open("rb") as file:
                file.seek(info.offset or 0)
                length = info.length or _byte_count(copy)
                if (info.offset or 0) + length > target.stat().st_size:
                    raise ValueError(f"{place} ends before the data of {tensor.name:.60} does")
                copy.raw_data = file.read(length)
        copy.data_location = TensorProto.DEFAULT
        return copy

    def _array(self, tensor: Any) -> Any:
        self.names_read.add(tensor.name)
        loaded = self._loaded(tensor)
        with self.reading():
            return numpy_helper.to_array(loaded)

    def _tensors(self) -> Iterator[Any]:
        owners = self.model.graph, *self.model.functions
        nodes = [node for owner in owners for node in all_nodes(owner.node)]
        for graph in (self.model.graph, *(each for node in nodes for each in subgraphs(node))):
            yield from graph.initializer
            for sparse in graph.sparse_initializer:
                yield from (sparse.values, sparse.indices)
        for attribute in (each for node in nodes for each in node.attribute):
            yield from (attribute.t,) if attribute.HasField("t") else attribute.tensors


def data_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _is_apart(tensor: Any) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def _location(tensor: Any) -> str:
    return next((each.value for each in tensor.external_data if each.key == "location"), "")


def _byte_count(tensor: Any) -> int:
    """Types that are narrower than a byte are packed."""
    kind = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    bits = (
        4 if "4" in kind.name.partition("_")[0][-1:] and kind.itemsize == 1 else 8 * kind.itemsize
    )
    bits = 2 if kind.name.endswith("int2") else bits
    return -(-math.prod(tensor.dims) * bits // 8)
