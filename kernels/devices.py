"""What a timing was measured on."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import DataError


@dataclass(frozen=True)
class Device:
    """A description from which kernels decide, without the hardware, what they can run.

    A device known only from imported timings has a name and nothing else.
    """

    name: str
    backend: str = ""
    processor: str = ""
    isa: str = ""
    """The instruction set (`avx512`) or compute capability (`sm_90`)."""
    threads: int = 0
    """CPU threads, or a GPU's multiprocessors."""
    limits: Mapping[str, int] = field(default_factory=dict, hash=False)
    """Whatever else its back end needs, such as bytes of shared memory."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, description: Any) -> "Device":
        try:
            device = cls(**description)
            texts = (device.name, device.backend, device.processor, device.isa)
            numbers = (device.threads, *device.limits.values())
        except (TypeError, AttributeError) as error:
            raise DataError(f"cannot read a device description: {error}") from error
        if not all(isinstance(text, str) for text in texts) or not all(
            isinstance(number, int) and number >= 0 for number in numbers
        ):
            raise DataError("cannot read a device description: a field has the wrong type")
        return device


def device_name(*parts: str) -> str:
    """A name that is safe in paths and URLs, such as `intel-xeon-gold-6338-avx512-8t`."""
    text = re.sub(r"\((r|tm)\)", "", " ".join(parts).lower())
    return "-".join(re.findall(r"[a-z0-9_]+", text))
