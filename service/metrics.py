"""Prometheus metrics. With several processes, each writes to a folder that a scrape adds up."""

import functools
import os

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)

_SECONDS = (5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)

_requests = Counter("kernelpick_requests", "Requests answered.", ["route", "status"])
_seconds = Histogram("kernelpick_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS)
_choices = Counter("kernelpick_choices", "Choices made, by their source.", ["source"])
runs = Counter("kernelpick_runs", "Kernel runs.", ["kernel"])
queued = Gauge(
    "kernelpick_queued_jobs", "Jobs admitted and not done.", ["lane"], multiprocess_mode="livesum"
)
database_up = Gauge(
    "kernelpick_database_up", "Whether the last poll succeeded.", multiprocess_mode="livemin"
)
reloads = Counter("kernelpick_reloads", "Times that a worker took up a device's new state.")
learned = Counter("kernelpick_learned_problems", "Problems profiled while idle.", ["outcome"])
trained = Counter("kernelpick_trained_models", "Models trained while idle.", ["outcome"])

choices = functools.cache(_choices.labels)


@functools.cache
def request(route: str, status: int) -> tuple[Counter, Histogram]:
    return _requests.labels(route, status), _seconds.labels(route)


def exposition() -> bytes:
    if not (folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR")):
        return generate_latest(REGISTRY)
    for name in os.listdir(folder):
        if name.startswith("gauge_live"):
            pid = int(name.removesuffix(".db").rpartition("_")[2])
            try:
                os.kill(pid, 0)
            except OSError:
                multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
