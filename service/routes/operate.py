"""For the people who run the service."""

from fastapi import APIRouter, Response

from .. import metrics

router = APIRouter(tags=["operate"])


@router.get("/metrics", response_class=Response)
def prometheus_metrics() -> Response:
    return Response(metrics.exposition(), media_type="text/plain; version=0.0.4")
