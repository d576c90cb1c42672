"""For the people who run the service: metrics, and the page."""

from fastapi import APIRouter, Response

from .. import metrics
from ..http import page

router = APIRouter(tags=["operate"])

_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.get("/metrics", response_class=Response)
def prometheus_metrics() -> Response:
    return Response(metrics.exposition(), media_type="text/plain; version=0.0.4")


def _add_file(path: str, content: bytes, media_type: str) -> None:
    @router.get(path, include_in_schema=False)
    async def file() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)


for _path, _file in page.FILES.items():
    _add_file(_path, *_file)
