"""A bounded queue of jobs, which an HTTP worker keeps in front of one child process."""

import asyncio
import pickle
import socket
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...selector import processes
from .. import children, metrics
from ..http.middleware import read_body
from ..http.refusals import Refusal, check_limit
from ..settings import Settings
from .frames import LENGTH_BYTES, Job, Result, framed

_CHUNK_BYTES = 1 << 18  # No step on the event loop copies more than this.
_FORWARDED_HEADERS = ("content-encoding", "inference-header-content-length")


class JobQueue:
    """`done` is awaited with each job's result, before the client gets it."""

    def __init__(
        self, name: str, settings: Settings, done: Callable[[Job, Result], Awaitable[None]]
    ) -> None:
        self._settings, self._done = settings, done
        self._gauge = metrics.queued.labels(name)
        self._admitted = 0
        self._child_lock = asyncio.Lock()
        self._child: processes.Child | None = None

    def response(self, name: str, **arguments: str) -> Response:
        return _DeferredResponse(lambda request, send: self._serve(name, arguments, request, send))

    async def close(self) -> int:
        child, self._child = self._child, None
        if child is None:
            return 0
        self._writer.transport.abort()
        return await asyncio.to_thread(processes.stop, child)

    async def _serve(
        self, name: str, arguments: dict[str, str], request: Request, send: Send
    ) -> None:
        """A request holds its place from before its body is read until its answer is sent, so the
        queue's limit also bounds the memory."""
        settings = self._settings
        check_limit(settings, "max_queue", self._admitted + 1, "cannot queue job number {}", 429)
        self._admitted += 1
        self._gauge.inc()
        try:
            body = await read_body(
                dict(request.headers.raw),
                request.receive,
                settings.max_body_bytes,
                settings.timeout_s,
            )
            headers = {h: request.headers[h] for h in _FORWARDED_HEADERS if h in request.headers}
            job = Job(name, arguments, headers, sum(map(len, body)))
            async with self._child_lock:
                if await request.is_disconnected():
                    raise ClientDisconnect
                result, body = await self._run(job, body)
            await self._done(job, result)
            await self._send(result, body, send)
        finally:
            self._admitted -= 1
            self._gauge.dec()

    async def _run(self, job: Job, body: list[bytes]) -> tuple[Result, list[bytes]]:
        if self._child and self._child.poll() is not None:
            await self.close()
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                if not self._child:
                    await self._start()
                return await self._exchange(job, body)
        except TimeoutError:
            await self.close()
            limit = f"the limit, KERNELPICK_TIMEOUT_S, is {self._settings.timeout_s:g}"
            raise Refusal(504, f"the job was stopped: {limit}") from None
        except (EOFError, OSError) as error:
            raise Refusal(
                500, f"the job's process ended with status {await self.close()}"
            ) from error

    async def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._reader, self._writer = await asyncio.open_connection(
                sock=ours, limit=_CHUNK_BYTES
            )
            self._child = children.spawn("jobs.child", [theirs.fileno()])

    async def _exchange(self, job: Job, body: list[bytes]) -> tuple[Result, list[bytes]]:
        for piece in (framed(job), *body):
            self._writer.write(piece)
            await self._writer.drain()
        read = self._reader.readexactly
        result: Result = pickle.loads(await read(int.from_bytes(await read(LENGTH_BYTES))))
        starts = range(0, result.size, _CHUNK_BYTES)
        return result, [await read(min(_CHUNK_BYTES, result.size - start)) for start in starts]

    async def _send(self, result: Result, body: list[bytes], send: Send) -> None:
        headers = [*result.headers, ("content-length", str(result.size))]
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                await send(
                    {"type": "http.response.start", "status": result.status, "headers": encoded}
                )
                for piece in body:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    await asyncio.sleep(0)
                await send({"type": "http.response.body"})
        except TimeoutError:
            raise ClientDisconnect from None


class _DeferredResponse(Response):
    def __init__(self, serve: Callable[[Request, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(Request(scope, receive), send)
