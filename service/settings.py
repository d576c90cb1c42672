"""The service's settings. Each is read from KERNELPICK_ and its name in capitals."""

import dataclasses
import ipaddress
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..kernels import registry
from ..kernels.errors import ProblemError
from ..kernels.fields import Fields

_READER = Fields("serve")
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_CHOICES = {
    "device": registry.BACKENDS,
    "log_format": ("auto", "json", "text"),
    "log_level": ("debug", "info", "warning", "error"),
}
_RANGES = {"port": (0, 65535), "workers": (1, 256)}
_MIB = 1 << 20


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    device: str = "cpu"
    """The back end that answers, runs and learns when a request names none."""

    api_key: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    select_key: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    no_auth: bool = False

    max_body_bytes: int = 64 * _MIB
    max_batch: int = 4096
    max_tensor_bytes: int = 256 * _MIB
    max_output_bytes: int = 128 * _MIB
    max_flops: float = 1e12
    max_weights_bytes: int = 1024 * _MIB
    max_queue: int = 32
    max_devices: int = 256
    timeout_s: float = 120.0

    poll_s: float = 1.0
    learn: bool = False
    learn_min_requests: int = 2
    learn_min_problems: int = 10
    learn_max_contention: float = 0.1

    log_format: str = "auto"
    log_level: str = "info"

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        values = {}
        for field in dataclasses.fields(cls):
            if text := environment.get(variable(field.name), "").strip():
                values[field.name] = _parse(field.name, text, field.default)
        settings = cls(**values)
        if not (settings.keyed or settings.no_auth or is_loopback(settings.host)):
            rule = "beyond loopback, set KERNELPICK_API_KEY, or pass --no-auth to let anyone in"
            _READER.reject("host", settings.host, rule)
        return settings

    @property
    def keyed(self) -> bool:
        return bool(self.api_key or self.select_key)


def variable(setting: str) -> str:
    return f"KERNELPICK_{setting.upper()}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _parse(setting: str, text: str, default: object) -> Any:
    name = variable(setting)
    if setting == "port" and "://" in text:
        return default  # Kubernetes sets this variable in every pod beside a Service of our name.
    if isinstance(default, tuple):
        keys = tuple(key.strip() for key in text.split(","))
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            rule = "it holds keys of visible ASCII characters, separated by commas"
            raise ProblemError(f"cannot serve with this {name}: {rule}", name)
        return keys
    if isinstance(default, bool):
        return _FLAGS[_READER.one_of(name, text, _FLAGS)]
    if isinstance(default, str):
        return _READER.one_of(name, text, _CHOICES[setting]) if setting in _CHOICES else text
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if isinstance(default, int):
        least, most = _RANGES.get(setting, (1, 2**53))
        return _READER.size(name, int(number) if number.is_integer() else text, least, most)
    if not 0 < number < math.inf:
        _READER.reject(name, text, f"{name} must be a number above zero")
    return number
