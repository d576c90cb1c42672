"""The graph of an ONNX model. Its weights are not needed."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...kernels.errors import DataError
from .onnx_samples import Feed, observe
from .onnx_sizes import Sizes, combinations, name_sizes
from .workload import Workload


def read_onnx(path: Path, sizes: Sizes, inputs: Feed | None = None) -> Workload:
    """The calls of one run of the model on `inputs`, or else at each combination of `sizes`."""
    if sizes and inputs is not None:
        raise DataError(f"cannot read {path} with both sizes and sample inputs, which fix them")
    try:
        from .onnx_layers import entries, layer_inputs
        from .onnx_model import load_model
        from .onnx_shapes import Shapes
    except ImportError as error:
        raise DataError(f"cannot read {path} without the onnx package: install it") from error
    workload = Workload()
    with _reading(path):
        runs = combinations(sizes, f"read {path}")
        graph = load_model(path).graph
        defaults, advice = _open_sizes(graph, sizes)
        seen = {}
        if inputs is not None:
            seen, advice = observe(path, inputs, layer_inputs(graph)), ""
        for values in runs:
            for entry in entries(Shapes(graph, defaults | values, seen), advice):
                workload.add(entry)
    return workload


def made_up_inputs(path: Path, sizes: Sizes) -> list[Feed]:
    """Inputs at each combination of `sizes`. Reals are random, and other elements are 1."""
    from onnx import helper

    from .onnx_model import load_model

    with _reading(path):
        graph, rng = load_model(path).graph, np.random.default_rng(0)
        runs = combinations(sizes, f"read {path}")
        defaults, advice = _open_sizes(graph, sizes)
    if advice:
        raise DataError(f"cannot make up inputs for {path}{advice}, or --inputs FILE.npz")

    def made_up(value: Any, values: dict[str, int]) -> Any:
        kind = value.type.tensor_type
        dtype = kind.elem_type and helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if not kind.HasField("shape") or not dtype or dtype.kind not in "biuf":
            raise DataError(f"cannot make up {value.name:.60} for {path}: give --inputs FILE.npz")
        shape = [values.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim]
        try:
            return np.asarray(rng.random(shape) if dtype.kind == "f" else np.ones(shape), dtype)
        except (MemoryError, ValueError):
            raise DataError(
                f"cannot make up {value.name:.60} for {path}: it is too large"
            ) from None

    stored = {tensor.name for tensor in graph.initializer}
    wanted = [value for value in graph.input if value.name not in stored]
    return [{each.name: made_up(each, defaults | run) for each in wanted} for run in runs]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from onnx.checker import ValidationError

    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except (DecodeError, ValidationError, RuntimeError, ValueError, LookupError) as error:
        raise DataError(f"cannot read {path} as an ONNX model: {error}") from error


def _open_sizes(graph: Any, given: Sizes) -> tuple[dict[str, int], str]:
    """The default values of the inputs' sizes, and advice on the sizes that still have none."""
    stored = {tensor.name for tensor in graph.initializer}
    defaults = name_sizes(value for value in graph.input if value.name not in stored)
    if strangers := given.keys() - defaults.keys():
        known = ", ".join(defaults) or "none"
        raise ValueError(f"no input has a size named {min(strangers)}; the names are: {known}")
    missing = (name for name, size in defaults.items() if size is None and name not in given)
    options = "".join(f" --size {shlex.quote(f'{name}=N')}" for name in missing)
    values = {name: size for name, size in defaults.items() if size is not None}
    return values, options and f": give{options}"
