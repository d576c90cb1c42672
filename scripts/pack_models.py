"""Writes model files as the contents of a bundle, for the libraries without Python to embed.

    pack_models.py OUTPUT MODEL...

It runs during the build, where there is only the standard library.
"""

import base64
import gzip
import json
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_ARRAYS = ("splits", "thresholds", "leaves")  # Of a model's trees. JSON has them as base64.


def packed(value: Any) -> bytes:
    """As MessagePack, in the longest form of each kind."""
    match value:
        case None:
            return b"\xc0"
        case int():
            return struct.pack(">Bq", 0xD3, value)
        case float():
            return struct.pack(">Bd", 0xCB, value)
        case bytes():
            return struct.pack(">BI", 0xC6, len(value)) + value
        case str():
            return struct.pack(">BI", 0xDB, len(value.encode())) + value.encode()
        case list():
            return struct.pack(">BI", 0xDD, len(value)) + b"".join(map(packed, value))
    entries = (packed(key) + packed(item) for key, item in value.items())
    return struct.pack(">BI", 0xDF, len(value)) + b"".join(entries)


def _with_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {name: base64.b64decode(fields[name]) for name in _ARRAYS if name in fields}


def contents(paths: Iterable[Path]) -> bytes:
    """Report cards are left out: they have no part in a choice."""
    files = [json.loads(gzip.decompress(p.read_bytes()), object_hook=_with_arrays) for p in paths]
    models = [{"device": file["device"], "rankers": file["rankers"]} for file in files]
    return packed({"devices": [], "models": models})


if __name__ == "__main__":
    output, *inputs = map(Path, sys.argv[1:])
    output.write_bytes(contents(inputs))
