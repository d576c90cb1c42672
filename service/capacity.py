"""The limits on all that the database holds of timings and of models."""

import contextlib
from collections.abc import Iterator

import sqlalchemy as sa

from ..selector.store.database import Store, stored_model_bytes, stored_timings
from ..selector.store.engine import Database
from ..selector.store.location import default_location
from .http.refusals import check_limit
from .settings import Settings

_LIMITS = {
    "max_timings": (stored_timings, "cannot bring the database to {} timings"),
    "max_models_bytes": (stored_model_bytes, "cannot bring the stored models to {} bytes"),
}


def is_full(database: Database, settings: Settings, limit: str) -> bool:
    measure, _ = _LIMITS[limit]
    with database.transaction() as connection:
        return bool(measure(connection) >= getattr(settings, limit))


def limited_store(settings: Settings, limit: str) -> Store:
    """A store that refuses, whole, a write that grows the database past the setting `limit`."""
    store = Store()  # This creates the tables, whose totals the limited database reads.
    store.database = _LimitedDatabase(settings, limit)
    return store


class _LimitedDatabase(Database):
    """The total is checked inside each write, and writers take turns. So uploads to several workers
    or replicas at once cannot pass the limit together."""

    def __init__(self, settings: Settings, limit: str) -> None:
        self._settings, self._limit = settings, limit
        super().__init__(default_location())

    @contextlib.contextmanager
    def transaction(self, write: bool = False) -> Iterator[sa.Connection]:
        measure, what = _LIMITS[self._limit]
        with super().transaction(write) as connection:
            before = measure(connection) if write else 0
            yield connection
            if write and (after := measure(connection)) > before:
                check_limit(self._settings, self._limit, after, what, 413)
