"""The files of the page, by their paths in the service."""

import json
from importlib import resources
from pathlib import PurePath
from typing import Any

from ...kernels.operations import OPERATIONS, Operation

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def _described(operation: Operation[Any]) -> dict[str, Any]:
    return {
        "schema": operation.schema(),
        "defaults": operation.defaults,
        # Without the defaults that follow from other fields, which an edit would leave stale.
        "example": operation.stored_fields(operation.example),
        "headline": operation.headline,
    }


def _files() -> dict[str, tuple[bytes, str]]:
    folder = resources.files("kernelpick.service").joinpath("page")
    contents = {file.name: file.read_bytes() for file in folder.iterdir()}
    table = {op: _described(operation) for op, operation in OPERATIONS.items()}
    contents["operations.js"] = f"export default {json.dumps(table)};\n".encode()
    return {
        "/" if name == "index.html" else f"/{name}": (content, _MEDIA_TYPES[suffix])
        for name, content in contents.items()
        if (suffix := PurePath(name).suffix) in _MEDIA_TYPES
    }


FILES = _files()
"""The content and media type of each. The page builds its form from `/operations.js`."""
