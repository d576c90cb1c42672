"""What one worker holds, and what it does in the background."""

import asyncio
import contextlib
import gc
import logging
import multiprocessing
import signal
from collections.abc import AsyncIterator

from starlette.requests import Request

from ..kernels.errors import DataError
from . import metrics
from .answers import Answers
from .demand import Answer
from .jobs.frames import Job, Result
from .jobs.job_queue import JobQueue
from .logs import event
from .settings import Settings


class WorkerState:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.answers = Answers(settings)
        self.selectors = self.answers.selectors
        self.runs = JobQueue("runs", settings, self._count_run)
        self.data = JobQueue("data", settings, self._take_up_write)

    @contextlib.asynccontextmanager
    async def running(self, app: object) -> AsyncIterator[None]:
        await self._refresh()
        gc.freeze()  # A collection that walked the libraries' objects would stall a request.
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
            gc.unfreeze()  # Or nanobind would report leaks at exit.

    async def _count_run(self, job: Job, result: Result) -> None:
        if ran := result.ran:
            metrics.runs.labels(ran.kernel).inc()
            if ran.source:
                metrics.choices(ran.source).inc()
                self.answers.tally.add([Answer(ran.device, ran.problem, ran.source)])

    async def _take_up_write(self, job: Job, result: Result) -> None:
        """The caller's next select on this worker sees what it wrote."""
        if result.status == 200 and job.size:
            await self._refresh()

    async def _refresh(self) -> None:
        metrics.database_up.set(await asyncio.to_thread(self.selectors.refresh))

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self.selectors.pause_s())
            try:
                await self._refresh()
            except Exception:
                event("reload failed", logging.ERROR)
            if (parent := multiprocessing.parent_process()) and not parent.is_alive():
                return signal.raise_signal(signal.SIGTERM)  # An orphan would keep the port.

    async def save_demand(self) -> None:
        tally, selectors = self.answers.tally, self.selectors
        recent = tally.take()
        with contextlib.suppress(DataError):  # The counts wait, and the poll logs the cause.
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
