"""Which kernel to run."""

from fastapi import APIRouter
from starlette.types import Receive

from ..http.messages import BatchRequest, SelectRequest
from ..http.middleware import Headers, Select, read_body
from ..http.openapi import takes
from ..selecting.answers import Answers
from ..settings import Settings

router = APIRouter(tags=["select"])

_PROBLEM_BYTES = 1024
_SLACK_BYTES = 1 << 16
_LAYER = {"op": "conv2d", "input": [1, 64, 56, 56], "weight": [64, 64, 3, 3], "padding": 1}


def handlers(answers: Answers, settings: Settings) -> dict[str, Select]:
    """The middleware calls these. The routes below only describe them, and refuse other methods."""
    one_bytes = min(_SLACK_BYTES, settings.max_body_bytes)
    many_bytes = min(_SLACK_BYTES + _PROBLEM_BYTES * settings.max_batch, settings.max_body_bytes)

    async def one(headers: Headers, receive: Receive) -> bytes:
        pieces = await read_body(headers, receive, one_bytes, settings.timeout_s)
        return answers.one(b"".join(pieces))

    async def many(headers: Headers, receive: Receive) -> bytes:
        pieces = await read_body(headers, receive, many_bytes, settings.timeout_s)
        return await answers.many(b"".join(pieces))

    return {"/v1/select": one, "/v1/select/batch": many}


@router.post("/v1/select", openapi_extra=takes(SelectRequest, "Choice", {"problem": _LAYER}))
async def select() -> None:
    """The fastest kernel for a problem."""


@router.post(
    "/v1/select/batch", openapi_extra=takes(BatchRequest, "Choices", {"problems": [_LAYER]})
)
async def select_batch() -> None:
    """The fastest kernel for each of many problems, in their order."""
