"""Errors as HTTP responses."""

import json
from typing import NamedTuple

from ...kernels.errors import DeviceError, KernelpickError
from ...selector.store.engine import DatabaseError
from ..settings import Settings, variable


class Refusal(KernelpickError):
    def __init__(self, status: int, message: str, field: str = "") -> None:
        super().__init__(message)
        self.status, self.field = status, field


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    headers: tuple[tuple[str, str], ...] = (("content-type", "application/json"),)


def check_limit(
    settings: Settings, limit: str, amount: float, what: str, status: int = 422, field: str = ""
) -> None:
    """`what` says the amount in words, with `{}` in its place."""
    if amount > (most := getattr(settings, limit)):
        shown = what.replace("{}", f"{amount:,.0f}")
        raise Refusal(status, f"{shown}: the limit, {variable(limit)}, is {most:,.0f}", field)


def reply_to(error: KernelpickError) -> Reply:
    status = getattr(error, "status", 503 if isinstance(error, DatabaseError) else 422)
    field = getattr(error, "field", "device" if isinstance(error, DeviceError) else "")
    # The cause of a database's failure names its address and user, which are for the log.
    message = "the database is not available" if isinstance(error, DatabaseError) else str(error)
    body = {"error": message, "field": field or None, "type": type(error).__name__}
    headers = {"content-type": "application/json"}
    if status in (429, 503):
        headers["retry-after"] = "1"
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    return Reply(json.dumps(body).encode(), status, tuple(headers.items()))
