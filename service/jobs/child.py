"""The child process, which reads jobs from its worker and does one after another."""

import contextlib
import functools
import logging
import pickle
import socket
import sys
import zlib
from collections.abc import Callable

from ...kernels.errors import KernelpickError
from ...selector.store.engine import DatabaseError
from .. import children
from ..http.refusals import Refusal, Reply, check_limit, reply_to
from ..logs import event
from ..settings import Settings
from . import exchange
from .frames import LENGTH_BYTES, Job, KernelRun, Result, framed
from .inference import Inference

Handler = Callable[[Job, bytes], tuple[Reply, KernelRun | None]]


def _decompressed(settings: Settings, job: Job, body: bytes) -> bytes:
    encoding = job.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal(415, f"cannot read Content-Encoding {encoding!r:.40}: use gzip or deflate")
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # This takes both gzip and zlib headers.
    with contextlib.suppress(zlib.error):
        body = stream.decompress(body, settings.max_body_bytes + 1)
        check_limit(
            settings, "max_body_bytes", len(body), "the body unpacks to {} bytes or more", 413
        )
    if not stream.eof or stream.unused_data:
        raise Refusal(400, f"cannot read the body: it is not one whole {encoding} stream")
    return body


def _attempt(
    handler: Handler, settings: Settings, job: Job, body: bytes
) -> tuple[Reply, KernelRun | None]:
    try:
        return handler(job, _decompressed(settings, job, body))
    except KernelpickError as error:
        if isinstance(error, DatabaseError):
            event("database failed", logging.WARNING, cause=str(error))
        return reply_to(error), None


def main() -> None:
    settings = children.become_child()
    inference = Inference(settings)
    handlers: dict[str, Handler] = {
        "infer": inference.infer,
        "add_weights": inference.add_weights,
        "remove_weights": inference.remove_weights,
    }
    for name in ("add_timings", "export_timings", "add_model", "export_model", "export_bundle"):
        handlers[name] = functools.partial(getattr(exchange, name), settings)
    connection = socket.socket(fileno=int(sys.argv[1]))
    incoming = connection.makefile("rb")
    while length := incoming.read(LENGTH_BYTES):
        job: Job = pickle.loads(incoming.read(int.from_bytes(length)))
        if len(body := incoming.read(job.size)) < job.size:
            return  # The parent is gone, and half of a file must not be taken for the whole.
        try:
            reply, ran = _attempt(handlers[job.name], settings, job, body)
        except Exception:
            event("job failed", logging.ERROR, job=job.name)
            sys.exit(1)  # A device may be left unusable. The next job gets a new process.
        connection.sendall(framed(Result(reply.status, reply.headers, len(reply.body), ran)))
        connection.sendall(reply.body)
        del body, reply


if __name__ == "__main__":
    main()
