"""What one worker holds, and what it does in the background."""

import asyncio
import contextlib
import gc
import logging
import multiprocessing
import signal
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.types import Message, Receive

from ..kernels.errors import DataError
from . import metrics
from .http.middleware import Headers, Select
from .http.refusals import Refusal
from .jobs.frames import Job, Result
from .jobs.job_queue import JobQueue
from .logs import event
from .selecting.answers import Answers
from .selecting.demand import Answer
from .selecting.device_selectors import NotProbed
from .settings import Settings


class WorkerState:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.answers = Answers(settings)
        self.selectors = self.answers.selectors
        self.runs = JobQueue("runs", settings, self._count_run)
        self.data = JobQueue("data", settings, self._refresh_after_write)

    @contextlib.asynccontextmanager
    async def running(self, app: object) -> AsyncIterator[None]:
        await self._refresh()
        # A garbage collection that walked all the libraries' objects would stall a request.
        gc.freeze()
        tasks = [asyncio.create_task(self._poll()), asyncio.create_task(self._save_demand_often())]
        event("ready")
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await self.runs.close()
            await self.data.close()
            await self.save_demand()
            gc.unfreeze()  # At exit, nanobind would report frozen objects as leaks.

    def with_probing(self, select: Select) -> Select:
        """Wraps a select's handler. If the request is the first to name a back end, a thread finds
        this machine's device while other requests go on, and the handler then starts over."""

        async def handle(headers: Headers, receive: Receive) -> bytes:
            received: list[Message] = []

            async def record() -> Message:
                received.append(await receive())
                return received[-1]

            try:
                return await select(headers, record)
            except NotProbed as missing:
                await asyncio.to_thread(self.selectors.probe, missing.backend)

            async def replay() -> Message:
                return received.pop(0)

            return await select(headers, replay)

        return handle

    async def _count_run(self, job: Job, result: Result) -> None:
        if ran := result.ran:
            metrics.runs.labels(ran.kernel).inc()
            if ran.source:
                metrics.choices(ran.source).inc()
                self.answers.tally.add([Answer(ran.device, ran.problem, ran.source)])

    async def _refresh_after_write(self, job: Job, result: Result) -> None:
        """Reloads before an upload is answered, so that this worker's next select sees it."""
        if result.status == 200 and job.size:
            await self._refresh()

    async def _refresh(self) -> None:
        up = await asyncio.to_thread(self.selectors.refresh)
        metrics.database_up.set(up or self.selectors.bundle is not None)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self.selectors.pause_s())
            try:
                await self._refresh()
            except Exception:
                event("reload failed", logging.ERROR)
            if (parent := multiprocessing.parent_process()) and not parent.is_alive():
                # The supervisor was killed. A worker that went on would keep the port in use.
                return signal.raise_signal(signal.SIGTERM)

    async def save_demand(self) -> None:
        tally, selectors = self.answers.tally, self.selectors
        recent = tally.take()
        # If the database fails, the counts are kept for the next try, and `_poll` logs the cause.
        with contextlib.suppress(DataError):
            await asyncio.to_thread(
                tally.save, recent, selectors.database if selectors.up else None
            )

    async def _save_demand_often(self) -> None:
        while True:
            await asyncio.sleep(2 * self.settings.poll_s)
            await self.save_demand()


def worker_state(request: Request) -> WorkerState:
    state: WorkerState = request.app.state.service
    return state


def storing_state(request: Request) -> WorkerState:
    """For a route that writes to the database."""
    if (state := worker_state(request)).selectors.bundle:
        raise Refusal(409, "cannot store anything: this service answers from a read-only bundle")
    return state
