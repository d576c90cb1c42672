"""Problems that a later kernelpick stored, or one with an operation that is not installed here."""

import functools
import warnings
from typing import Any

from ...kernels.dtypes import STORAGE
from ...kernels.errors import KernelpickWarning
from ...kernels.operations import OPERATIONS


def unknown_part(description: Any) -> str | None:
    """Names the operation, field or dtype of a problem's `to_dict` that is not known here."""
    if not isinstance(description, dict) or not isinstance(op := description.get("op"), str):
        return None
    if op not in OPERATIONS:
        return f"the operation {op!r:.40}"
    for name in description:
        if name != "op" and name not in OPERATIONS[op].fields:
            return f"the field {name!r:.40} of {op}"
    dtype = description.get("dtype")
    return f"the dtype {dtype!r:.40}" if isinstance(dtype, str) and dtype not in STORAGE else None


@functools.lru_cache(256)
def warn_of_unknown(part: str, place: str) -> None:
    """Once, however many rows have it and however often they are read."""
    message = f"passing over what {place} holds for {part}, which is unknown here; it stays stored"
    warnings.warn(message, KernelpickWarning, stacklevel=2)
