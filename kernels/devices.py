"""What a timing was measured on."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import DataError


@dataclass(frozen=True)
class Device:
    """A description from which kernels decide, without the hardware, what they can run."""

    name: str
    backend: str = ""
    processor: str = ""
    isa: str = ""
    """The instruction set (`avx512`) or compute capability (`sm_90`)."""
    threads: int = 0
    """CPU threads, or a GPU's multiprocessors."""
    limits: Mapping[str, int] = field(default_factory=dict, hash=False)
    """Whatever else its back end needs, such as bytes of shared memory."""
    capabilities: tuple[str, ...] = ()
    """Instructions that only some processors of its `isa` have, such as `avx512_vnni`. They are no
    part of its name, so timings stay with a processor when a later version learns of another."""

    @property
    def imported(self) -> bool:
        """Whether it is known only from imported timings, and has a name and nothing else."""
        return not self.backend

    def to_dict(self) -> dict[str, Any]:
        description = dataclasses.asdict(self)
        if capabilities := description.pop("capabilities"):
            description["capabilities"] = list(capabilities)
        return description

    @classmethod
    def from_dict(cls, description: Any) -> "Device":
        try:
            device = cls(**description)
            device = dataclasses.replace(device, capabilities=(*device.capabilities,))
            texts = (
                device.name,
                device.backend,
                device.processor,
                device.isa,
                *device.capabilities,
            )
            numbers = (device.threads, *device.limits.values())
        except (TypeError, AttributeError) as error:
            raise DataError(f"cannot read a device description: {error}") from error
        if not all(isinstance(text, str) for text in texts) or not all(
            isinstance(number, int) and 0 <= number < 2**63 for number in numbers
        ):
            raise DataError("cannot read a device description: a field has the wrong type")
        if device.threads >= 2**31:
            raise DataError("cannot read a device description: it has too many threads")
        return device


def device_name(*parts: str) -> str:
    """A name that is safe in paths and URLs, such as `intel-xeon-gold-6338-avx512-8t`."""
    text = re.sub(r"\((r|tm)\)", "", " ".join(parts).lower())
    return "-".join(re.findall(r"[a-z0-9_]+", text))
