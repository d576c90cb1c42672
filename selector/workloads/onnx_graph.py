"""The graph of an ONNX model. Its weights are not needed."""

import shlex
from pathlib import Path
from typing import Any

from ...kernels.errors import DataError
from .onnx_sizes import Sizes, combinations, name_sizes
from .workload import Workload


def read_onnx(path: Path, sizes: Sizes) -> Workload:
    """The calls of one run of the model at each combination of `sizes`."""
    try:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from onnx.checker import ValidationError

        from .onnx_layers import entries
        from .onnx_model import load_model
        from .onnx_shapes import Shapes
    except ImportError as error:
        raise DataError(f"cannot read {path} without the onnx package: install it") from error
    workload = Workload()
    try:
        runs = combinations(sizes, f"read {path}")
        graph = load_model(path).graph
        defaults, advice = _open_sizes(graph, sizes)
        for values in runs:
            for entry in entries(Shapes(graph, defaults | values), advice):
                workload.add(entry)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except (DecodeError, ValidationError, RuntimeError, ValueError, LookupError) as error:
        raise DataError(f"cannot read {path} as an ONNX model: {error}") from error
    return workload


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
