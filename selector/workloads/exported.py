"""The graph in a `torch.export.save` archive.

Only its JSON is read: `torch.export.load` may unpickle, which would run the file's code.
"""

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from ...kernels.errors import DataError
from .aten import VIEWS, Operand, entry_of, is_read, skip_reason
from .workload import Entry, Workload

MAX_GRAPH = 256 << 20
_GRAPH = re.compile(r"([^/]*/)?(models/[^/]+|serialized_exported_program)\.json")
# ScalarType in torch._export.serde.schema.
_DTYPES = {1: "uint8", 2: "int8", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64"}
_DTYPES |= {13: "bfloat16"} | dict.fromkeys((9, 10, 11), "complex")
_DTYPES |= dict.fromkeys(range(29, 34), "float8")
_AUTOCAST = ("float32", "float16", "bfloat16")  # The types that autocast converts.


def read_exported(path: Path) -> Workload:
    workload = Workload()
    try:
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if _GRAPH.fullmatch(m.filename)]
            if not members or sum(member.file_size for member in members) > MAX_GRAPH:
                raise ValueError(f"it must hold a graph, of at most {MAX_GRAPH} bytes")
            for member in members:
                module = json.loads(archive.read(member))["graph_module"]
                specs = (_variant(spec) for spec in module["signature"]["input_specs"])
                held = ("parameter", "buffer", "tensor_constant")
                constants = {spec["arg"]["name"] for kind, spec in specs if kind in held}
                _read_graph(module["graph"], constants, workload)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, RuntimeError) as error:
        raise DataError(f"cannot read {path} as a torch.export archive: {error}") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise DataError(f"cannot read {path}: its graph has an unknown form ({error!r})") from error
    return workload


def _variant(union: dict[str, Any]) -> tuple[str, Any]:
    [(kind, value)] = union.items()
    return kind, value


def _read_graph(graph: Any, constants: set[str], workload: Workload, within: str = "") -> None:
    for node in graph["nodes"]:
        namespace, name = ["", *node["target"].removeprefix("torch.ops.").split(".")[:2]][-2:]
        name = name.removesuffix("_")  # An operator that works in place computes the same.
        inputs = [(each["name"], *_variant(each["arg"])) for each in node["inputs"]]
        for _, kind, value in inputs:
            if kind == "as_graph":  # The wrappers of no_grad and autocast run their body once.
                body, inner = value["graph"], within if name.startswith("wrap") else name
                _read_graph(body, _passed_constants(node, body, constants), workload, inner)
        if namespace == "aten" and name in VIEWS and inputs[0][2]["name"] in constants:
            constants.add(node["outputs"][0]["as_tensor"]["name"])
        entry: Entry | None
        if is_read(namespace, name):
            entry = "layer" if within else _entry(graph, constants, name, inputs, node["outputs"])
        else:
            entry = skip_reason(namespace, name)
        if entry:
            workload.add(f"layer inside {within}" if within else entry)


def _passed_constants(node: Any, body: Any, constants: set[str]) -> set[str]:
    """A body has names of its own for its inputs, which are the node's last arguments."""
    pairs = zip(reversed(node["inputs"]), reversed(body["inputs"]), strict=False)
    return {
        inner["as_tensor"]["name"]
        for outer, inner in pairs
        if "as_tensor" in inner and outer["arg"].get("as_tensor", {}).get("name") in constants
    }


def _entry(graph: Any, constants: set[str], name: str, inputs: Any, outputs: Any) -> Entry | None:
    try:
        arguments = {key: _argument(graph, constants, *rest) for key, *rest in inputs}
    except _UnknownSizeError:
        return "layer whose size depends on data"
    # Under autocast the graph shows the operands before their conversion, and the result after.
    result = _DTYPES.get(graph["tensor_values"][outputs[0]["as_tensor"]["name"]]["dtype"])
    if result in _AUTOCAST and "out_dtype" not in arguments:
        for key, value in arguments.items():
            if isinstance(value, Operand) and value.dtype in _AUTOCAST:
                arguments[key] = value._replace(dtype=result)
    return entry_of(name, arguments)


class _UnknownSizeError(Exception):
    pass


def _argument(graph: Any, constants: set[str], kind: str, value: Any) -> Any:
    if kind == "as_tensor":
        meta = graph["tensor_values"][value["name"]]
        shape, strides = (tuple(_size(graph, s) for s in meta[key]) for key in ("sizes", "strides"))
        dtype = _DTYPES.get(meta["dtype"], "integer")
        return Operand(shape, strides, dtype, value["name"] in constants)
    if kind == "as_none":
        return None
    if kind == "as_sym_float":
        raise _UnknownSizeError
    if kind == "as_sym_ints":
        return [_size(graph, size) for size in value]
    return _size(graph, value) if kind == "as_sym_int" else value


def _size(graph: Any, size: Any) -> int:
    """A dynamic size has the value that it had in the export's example."""
    kind, value = _variant(size)
    if kind == "as_name":
        return _size(graph, graph["sym_int_values"][value])
    if kind == "as_expr":
        if not value.get("hint"):
            raise _UnknownSizeError
        return _size(graph, value["hint"])
    return int(value)
