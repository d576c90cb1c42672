"""Which kernel to run."""

from fastapi import APIRouter, Request, Response

from ..gate import Endpoint, read_body
from ..messages import BatchRequest, SelectRequest
from ..openapi import takes
from ..state import state_of

router = APIRouter(tags=["select"])

_PROBLEM_BYTES = 1024
_SLACK_BYTES = 1 << 16
_LAYER = {"op": "conv2d", "input": [1, 64, 56, 56], "weight": [64, 64, 3, 3], "padding": 1}


@router.post("/v1/select", openapi_extra=takes(SelectRequest, "Choice", {"problem": _LAYER}))
async def select(request: Request) -> Response:
    """The fastest kernel for a problem."""
    state = state_of(request)
    most = min(_SLACK_BYTES, state.settings.max_body_bytes)
    body = b"".join(await read_body(request, most, state.settings.timeout_s))
    return Response(state.answers.one(body), media_type="application/json")


@router.post(
    "/v1/select/batch", openapi_extra=takes(BatchRequest, "Choices", {"problems": [_LAYER]})
)
async def select_batch(request: Request) -> Response:
    """The fastest kernel for each of many problems, in their order."""
    state = state_of(request)
    settings = state.settings
    most = min(_SLACK_BYTES + _PROBLEM_BYTES * settings.max_batch, settings.max_body_bytes)
    body = b"".join(await read_body(request, most, settings.timeout_s))
    return Response(await state.answers.many(body), media_type="application/json")


SELECTS: dict[str, Endpoint] = {"/v1/select": select, "/v1/select/batch": select_batch}
