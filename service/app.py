"""Puts one worker's application together."""

import functools
import gc
import sys
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from . import children, logs
from .http import openapi
from .http.middleware import Middleware, respond
from .http.refusals import Refusal, reply_to
from .routes import data, operate, protocol, select
from .settings import Settings
from .state import WorkerState

_SWITCH_INTERVAL_S = 0.0005  # The longest that a reload, in its thread, holds up the event loop.
# New objects between garbage collections. This is more than Python's default, because a worker
# remembers many answers, and they form no cycles that a collection could free.
_COLLECT_AFTER = 5000


async def _unrouted(request: Request, error: Any) -> Response:
    message = f"cannot {request.method} {request.scope['path']!r:.100}: {error.detail.lower()}"
    response = respond(reply_to(Refusal(error.status_code, message)))
    response.headers.update(error.headers or {})
    return response


async def _invalid(request: Request, error: Any) -> Response:
    first = error.errors()[0]
    field = str(first["loc"][-1])
    return respond(reply_to(Refusal(422, f"cannot read {field}: {first['msg']}", field)))


async def _leave_to_middleware(request: Request, error: Exception) -> Response:
    raise error


def create_app() -> Middleware:
    settings = Settings.from_environment()
    logs.configure(settings)
    children.use_every_cpu()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.set_threshold(_COLLECT_AFTER)
    state = WorkerState(settings)
    app = FastAPI(
        title="kernelpick",
        version=protocol.RELEASE,
        lifespan=state.running,
        docs_url=None,  # Both pages would load scripts from the internet.
        redoc_url=None,
        exception_handlers={
            HTTPException: _unrouted,
            RequestValidationError: _invalid,
            Exception: _leave_to_middleware,
        },
    )
    app.state.service = state
    for routes in (select, protocol, data, operate):
        app.include_router(routes.router)
    app.openapi = functools.cache(lambda: openapi.document(app))  # type: ignore[method-assign]
    handlers = select.handlers(state.answers, settings)
    return Middleware(app, settings, {path: state.with_probing(h) for path, h in handlers.items()})
