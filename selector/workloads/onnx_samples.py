"""Sample inputs of an ONNX model, and the sizes that its layers have when it runs on them."""

import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...kernels.errors import DataError

Feed = Mapping[str, Any]
"""An array for each of a model's inputs, by name."""

DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def read_inputs(path: Path) -> dict[str, Any]:
    """What `numpy.savez` wrote."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            found = dict(arrays)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
    ) as error:
        raise DataError(
            f"cannot read {path} as inputs ({error}): save them with numpy.savez(FILE, NAME=array)"
        ) from error
    if strays := [name for name, each in found.items() if not isinstance(each, np.ndarray)]:
        raise DataError(f"cannot read {path} as inputs: {strays[0]:.60} is not an array")
    return found


def quiet_options() -> Any:
    """For a session of our own, whose failures are raised and need not be logged too."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return options


def observe(path: Path, feed: Feed, names: Collection[str]) -> dict[str, Any]:
    """Runs the model in ONNX Runtime, and returns its inputs and those of its values."""
    import onnx

    try:
        import onnxruntime
    except ImportError as error:
        raise DataError(f"cannot run {path} without onnxruntime: install it") from error
    model = onnx.load(path, "protobuf", load_external_data=False)
    graph = model.graph
    made = {name for node in graph.node for name in node.output}.intersection(names)
    for name in sorted(made - {each.name for each in graph.output}):
        graph.output.add(name=name)
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry(DATA_FOLDER, str(path.parent))
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        results = session.run(None, dict(feed))
    except Exception as error:  # ONNX Runtime's exceptions have no base of their own.
        raise DataError(f"cannot run {path} on those inputs: {error}") from error
    found = dict(feed) | dict(zip((each.name for each in graph.output), results, strict=True))
    return {name: each for name, each in found.items() if isinstance(each, np.ndarray)}
