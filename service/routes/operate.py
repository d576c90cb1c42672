"""For the people who run the service: metrics, and the page."""

from importlib import resources

from fastapi import APIRouter, Response

from .. import metrics

router = APIRouter(tags=["operate"])

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.get("/metrics", response_class=Response)
def prometheus_metrics() -> Response:
    return Response(metrics.exposition(), media_type="text/plain; version=0.0.4")


def _add_file(path: str, name: str, media_type: str) -> None:
    content = resources.files("kernelpick.service").joinpath("page", name).read_bytes()

    @router.get(path, include_in_schema=False)
    async def file() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)


for _path, _file in _PAGE.items():
    _add_file(_path, *_file)
