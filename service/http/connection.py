"""A client's connection, with the limits that uvicorn lacks on headers and on unread answers."""

import asyncio
import functools
import http

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from ..logs import event
from ..settings import Settings
from .refusals import Refusal, reply_to

_MAX_HEADER_BYTES = 1 << 16
_MAX_HEADER_S = 30.0


@functools.cache
def _timeout_s() -> float:
    return Settings.from_environment().timeout_s


def _header_timeout_s() -> float:
    return min(_MAX_HEADER_S, _timeout_s())


class Connection(HttpToolsProtocol):
    """uvicorn's only timer runs from the end of a response to the next byte. So a client could hold
    a connection for ever by sending nothing, or part of a request's headers, or part of a body that
    was already refused. Here a deadline runs in each of those cases, and further bytes do not
    extend it. Only complete headers cancel it, and the route then has its own limits.

    A client could also hold it by not reading its answers. A second deadline runs while writing
    waits for the client, and while a close waits for the last bytes to leave.
    """

    _deadline: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None
    """None except between the first byte of a request and the end of its headers."""
    _write_deadline: asyncio.TimerHandle | None = None
    _answering: RequestResponseCycle | None = None
    """The request in hand. It differs from `cycle`, the latest, if the client sends ahead."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        self._cancel_write_deadline()
        if self._answering:  # uvicorn tells only the latest, and this one would go on writing.
            self._answering.disconnected = True
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The piece in which a request begins is not counted: it may also hold an earlier body.
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes and self._header_bytes > _MAX_HEADER_BYTES:
            self._refuse(431, f"cannot read headers of over {_MAX_HEADER_BYTES:,} bytes")
        elif self.cycle is None or self.cycle.response_complete:
            self._start_deadline()

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._cancel_deadline()
        super().on_headers_complete()
        if not self.pipeline:
            self._answering = self.cycle

    def on_response_complete(self) -> None:
        self._answering = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()
        if self.transport.is_closing():
            self._start_write_deadline()

    def timeout_keep_alive_handler(self) -> None:
        super().timeout_keep_alive_handler()
        self._start_write_deadline()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_write_deadline()

    def resume_writing(self) -> None:
        super().resume_writing()
        if not self.transport.is_closing():
            self._cancel_write_deadline()

    def _start_write_deadline(self) -> None:
        if not self._write_deadline and self.transport.get_write_buffer_size():
            self._write_deadline = self.loop.call_later(_timeout_s(), self._give_up_writing)

    def _cancel_write_deadline(self) -> None:
        if self._write_deadline:
            self._write_deadline.cancel()
            self._write_deadline = None

    def _give_up_writing(self) -> None:
        message = f"the answer was not read within {_timeout_s():g} s"
        event("connection closed", status=408, error=message)
        self.transport.abort()

    def _start_deadline(self) -> None:
        if not self._deadline:
            self._deadline = self.loop.call_later(_header_timeout_s(), self._time_out)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        if self._header_bytes is None:  # No request has begun, so there is nothing to answer.
            self.transport.abort()
        else:
            self._refuse(408, f"the headers did not arrive within {_header_timeout_s():g} s")

    def _refuse(self, status: int, message: str) -> None:
        event("connection closed", status=status, error=message)
        answering = self.cycle is not None and not self.cycle.response_complete
        if not answering and not self.transport.is_closing():
            reply = reply_to(Refusal(status, message))
            headers = (*reply.headers, ("content-length", len(reply.body)), ("connection", "close"))
            lines = [f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}"]
            lines += [f"{name}: {value}" for name, value in headers]
            self.transport.write("\r\n".join(lines).encode() + b"\r\n\r\n" + reply.body)
        self.transport.abort()  # close() would wait for a client that does not read.
