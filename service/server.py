"""Starts the service's processes, and stops them in order."""

import contextlib
import os
import signal
import socket
import tempfile

import uvicorn
from uvicorn.supervisors import Multiprocess

from ..kernels import registry
from ..kernels.errors import KernelpickError
from ..selector.choosing.dispatch import Selector
from ..selector.choosing.frozen import frozen_by_environment
from . import children, logs
from .http.connection import Connection
from .learning.run_lock import FOLDER_VARIABLE
from .settings import Settings


def serve() -> None:
    """Serves until SIGTERM or SIGINT, then finishes the requests in hand. Settings come from the
    environment, which is also how the workers get them."""
    settings = Settings.from_environment()
    device = registry.backend(settings.device).device()
    children.use_every_cpu()
    frozen_by_environment()  # A bad plan file is refused once here, and not by each worker.
    if bundle := Selector().bundle():  # So is a bad bundle.
        bundle.check()
        if settings.learn:
            raise KernelpickError("cannot learn: KERNELPICK_BUNDLE is set, and is read-only")
    logs.configure(settings)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(settings))
        folder = stack.enter_context(_runtime_folder())
        os.environ[FOLDER_VARIABLE] = folder
        if settings.workers > 1 or settings.learn:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        if settings.learn:
            stack.enter_context(children.kept_running("learning.learner"))
        # Once it has drained, uvicorn raises the signal again, which by default would kill us.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        logs.event("serving", url=url, device=device.name, keyed=settings.keyed)
        config = uvicorn.Config(
            f"{__package__}.app:create_app",
            factory=True,
            workers=settings.workers,
            http=Connection,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # Longer than load balancers keep an idle connection.
            timeout_graceful_shutdown=max(1, round(settings.timeout_s)),
        )
        if settings.workers > 1:
            _Supervisor(config, [listener]).run()
            return
        server = uvicorn.Server(config)
        server.run([listener])
        if not server.started:
            raise KernelpickError("cannot serve: the log above has the cause")


class _Supervisor(Multiprocess):
    def terminate_all(self) -> None:
        """While workers drain, a new connection must be refused, and not left waiting."""
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def _runtime_folder() -> tempfile.TemporaryDirectory[str]:
    """For a lock and the workers' metrics. A read-only container can still write to /dev/shm."""
    for parent in (None, "/dev/shm"):
        with contextlib.suppress(OSError):
            return tempfile.TemporaryDirectory(prefix="kernelpick-", dir=parent)
    raise KernelpickError("cannot serve: set TMPDIR to a folder that it may write a lock file in")


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise KernelpickError(
            f"cannot listen on {settings.host}:{settings.port}: {cause}"
        ) from error
    # Connections inherit this. Without it, a response's body waits until the client has
    # acknowledged the packet with its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
