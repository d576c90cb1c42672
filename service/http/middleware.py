"""What every request passes through: access, errors, metrics and the log."""

import asyncio
import hashlib
import logging
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...kernels.errors import KernelpickError
from ...selector.store.engine import DatabaseError
from .. import metrics
from ..logs import event
from ..settings import Settings, is_loopback
from . import page
from .refusals import Refusal, Reply, reply_to

Headers = Mapping[bytes, bytes]
Select = Callable[[Headers, Receive], Awaitable[bytes]]

# Probes and the page's own files hold no data, and their callers have no key.
OPEN = {*page.FILES, "/openapi.json", "/v2/health/live", "/v2/health/ready"}
_READS = ("GET", "HEAD")


class Middleware:
    """Wraps the FastAPI app. `selects` has the handlers of the select routes, by path, which are
    called directly: FastAPI's routing, injection and response objects would cost more than the
    answer does. They are also the only routes to which a select key may POST.
    """

    def __init__(self, app: ASGIApp, settings: Settings, selects: Mapping[str, Select]) -> None:
        self._app, self._settings, self._selects = app, settings, selects
        self._may_write = {_digest(key.encode()): False for key in settings.select_key}
        self._may_write |= {_digest(key.encode()): True for key in settings.api_key}
        self._log_from = 0 if settings.log_level == "debug" else 400

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, cause = time.perf_counter(), 0, None

        def send_noting_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = status or message["status"]
            return send(message)

        method, path, headers = scope["method"], scope["path"], dict(scope["headers"])
        select = self._selects.get(path) if method == "POST" else None
        try:
            self._admit(path, headers, writes=not select and method not in _READS)
            if select:
                body = await select(headers, receive)
                head = [
                    (b"content-type", b"application/json"),
                    (b"content-length", b"%d" % len(body)),
                ]
                await send_noting_status(
                    {"type": "http.response.start", "status": 200, "headers": head}
                )
                await send({"type": "http.response.body", "body": body})
            else:
                await self._app(scope, receive, send_noting_status)
        except ClientDisconnect:
            status = 499
        except Exception as error:
            cause = str(error)
            if not isinstance(error, KernelpickError):
                event("request failed", logging.ERROR, method=method, path=path)
                error = Refusal(500, "the service failed; its log has the cause")
            elif isinstance(error, DatabaseError):
                event("database failed", logging.WARNING, cause=cause)
            if not status:
                await respond(reply_to(error))(scope, receive, send_noting_status)
        seconds = time.perf_counter() - start
        route = path if select else getattr(scope.get("route"), "path", "other")
        count, histogram = metrics.request(route, status)
        count.inc()
        histogram.observe(seconds)
        if status >= self._log_from:
            timing = {"status": status, "ms": round(seconds * 1e3, 3)}
            event("request", logging.INFO, method=method, path=path[:200], **timing, error=cause)
        return None

    def _admit(self, path: str, headers: Headers, writes: bool) -> None:
        if not self._may_write:
            # Any web page can make its visitor's browser call a service on loopback.
            origin = headers.get(b"origin")
            if origin and not self._settings.no_auth and not _is_local(origin):
                raise Refusal(403, "a service without keys answers only pages on loopback")
        elif writes or path not in OPEN:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            key = token if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
            may_write = self._may_write.get(_digest(key.strip()))
            if may_write is None:
                raise Refusal(401, "this service needs a key: send `Authorization: Bearer KEY`")
            if writes and not may_write:
                raise Refusal(403, "this key only selects and reads: it cannot write or run")


def respond(reply: Reply) -> Response:
    return Response(reply.body, reply.status, dict(reply.headers))


async def read_body(headers: Headers, receive: Receive, most: int, timeout_s: float) -> list[bytes]:
    """The body in pieces. One that announces more than `most` bytes is refused unread."""
    pieces, read = [], 0
    if int(headers.get(b"content-length", 0)) <= most:
        try:
            async with asyncio.timeout(timeout_s):
                while read <= most:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    pieces.append(message.get("body", b""))
                    read += len(pieces[-1])
                    if read <= most and not message.get("more_body"):
                        return pieces
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {timeout_s:g} s") from None
    raise Refusal(413, f"cannot read a body of over {most:,} bytes, which is this route's limit")


def _digest(key: bytes) -> bytes:
    """Keys are looked up by their hashes, so that the time taken tells nothing of a key."""
    return hashlib.sha256(key).digest()


def _is_local(origin: bytes) -> bool:
    try:
        return is_loopback(urllib.parse.urlsplit(origin.decode("latin-1")).hostname)
    except ValueError:
        return False
