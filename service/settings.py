"""The service's settings. Each is read from KERNELPICK_ and its name in capitals."""

import contextlib
import ipaddress
import os
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StringConstraints, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ..kernels import registry
from ..kernels.errors import ProblemError
from ..kernels.fields import Fields

_READER = Fields("serve")
_PREFIX = "KERNELPICK_"
_MIB = 1 << 20


def _as_number(value: Any) -> Any:
    """pydantic reads the float 1e9 as an integer, but not the text "1e9"."""
    with contextlib.suppress(ValueError):
        return float(value)
    return value


def _integer(least: int, most: int) -> Any:
    return Field(ge=least, le=most, description=f"an integer from {least} to {most}")


def _one_of(*names: str) -> Any:
    return Field(pattern=f"^({'|'.join(names)})$", description=f"one of {', '.join(names)}")


# A field's description is its rule, as an error states it after "must be".
_NUMBER = BeforeValidator(_as_number)
_Count = Annotated[int, _integer(1, 2**53), _NUMBER]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, description="a number above zero")]
_Flag = Annotated[bool, Field(description="one of 1, true, yes, on, 0, false, no, off")]
_LOWERED = BeforeValidator(str.lower)
_Keys = Annotated[
    tuple[Annotated[str, StringConstraints(strip_whitespace=True, pattern="^[!-~]+$")], ...],
    Field(repr=False, description="keys of visible ASCII characters, separated by commas"),
    BeforeValidator(lambda keys: keys.split(",") if isinstance(keys, str) else keys),
    NoDecode,
]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, frozen=True)

    host: str = "127.0.0.1"
    port: Annotated[int, _integer(0, 65535), _NUMBER] = 8000
    workers: Annotated[int, _integer(1, 256), _NUMBER] = 1
    device: Annotated[str, _one_of(*registry.BACKENDS), _LOWERED] = "cpu"
    """The back end that answers, runs and learns when a request names none."""

    api_key: _Keys = ()
    select_key: _Keys = ()
    no_auth: _Flag = False

    max_body_bytes: _Count = 64 * _MIB
    max_batch: _Count = 4096
    max_tensor_bytes: _Count = 256 * _MIB
    max_output_bytes: _Count = 128 * _MIB
    max_flops: _Positive = 1e12
    max_weights_bytes: _Count = 1024 * _MIB
    max_models_bytes: _Count = 1024 * _MIB
    max_timings: _Count = 5_000_000
    max_queue: _Count = 32
    max_devices: _Count = 256
    timeout_s: _Positive = 120.0

    poll_s: _Positive = 1.0
    learn: _Flag = False
    learn_min_requests: _Count = 2
    learn_min_problems: _Count = 10
    learn_max_contention: _Positive = 0.1

    log_format: Annotated[str, _one_of("auto", "json", "text"), _LOWERED] = "auto"
    log_level: Annotated[str, _one_of("debug", "info", "warning", "error"), _LOWERED] = "info"

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A blank variable counts as unset. So does a port that is a URL: Kubernetes sets
        KERNELPICK_PORT=tcp://... in every pod, if it has a Service named kernelpick."""
        values = {name: v.strip() if isinstance(v, str) else v for name, v in given.items()}
        if "://" in str(values.get("port")):
            del values["port"]
        return {name: value for name, value in values.items() if value != ""}

    @classmethod
    def from_environment(cls) -> Self:
        """The settings, if it is safe to serve with them. Errors name the variable at fault."""
        try:
            settings = cls()
        except ValidationError as error:
            first = error.errors()[0]
            setting = str(first["loc"][0])
            field, name = cls.model_fields[setting], variable(setting)
            shown = f"{name}={os.environ.get(name, first['input'])!r:.60}"
            action = f"cannot serve with {shown if field.repr else f'this {name}'}"
            # pydantic's own error is not chained, because it may show a key.
            raise ProblemError(f"{action}: {name} must be {field.description}", name) from None
        if not (settings.keyed or settings.no_auth or is_loopback(settings.host)):
            rule = "beyond loopback, set KERNELPICK_API_KEY, or pass --no-auth to let anyone in"
            _READER.reject("host", settings.host, rule)
        return settings

    @property
    def keyed(self) -> bool:
        return bool(self.api_key or self.select_key)


def variable(setting: str) -> str:
    return _PREFIX + setting.upper()


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
