"""Connections, transactions and migrations."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from ...kernels.errors import DataError
from .schema import REVISION

_BUSY_TIMEOUT_S = 120
_MIGRATING = threading.Lock()  # Alembic keeps its context in a global.


class Database:
    def __init__(self, location: str | Path) -> None:
        self._label = str(location) if isinstance(location, Path) else "at KERNELPICK_DB"
        with self._translating():
            if isinstance(location, Path):
                location.parent.mkdir(parents=True, exist_ok=True)
                url = sa.URL.create("sqlite", database=str(location))
            else:
                url = sa.make_url(location)
            self.dialect = url.get_backend_name()
            # No pool: connections are few, and must not cross a fork.
            options = {"timeout": _BUSY_TIMEOUT_S, "isolation_level": None}
            self._engine = sa.create_engine(
                url, poolclass=sa.NullPool, connect_args=options if self.dialect == "sqlite" else {}
            )
        with self.transaction() as connection:
            current = _revision(connection) == REVISION
        if not current:
            self._migrate()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, OSError, ImportError) as error:
            cause = getattr(error, "orig", None) or error
            raise DataError(f"cannot use the database {self._label}: {cause}") from error

    @contextlib.contextmanager
    def transaction(self, write: bool = False) -> Iterator[sa.Connection]:
        """A SQLite writer takes its lock at the start, where it waits instead of failing."""
        with self._translating(), self._engine.begin() as connection:
            if self.dialect == "sqlite":
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def _migrate(self) -> None:
        from alembic import command, config, util

        settings = config.Config()
        scripts = str(Path(__file__).with_name("migrations"))
        settings.set_main_option("script_location", scripts.replace("%", "%%"))
        with _MIGRATING, self.transaction(write=True) as connection:
            settings.attributes["connection"] = connection
            try:
                command.upgrade(settings, "head")
            except util.CommandError as error:
                raise DataError(
                    f"cannot use the database {self._label}: its schema, {_revision(connection)}, "
                    "is from a later kernelpick"
                ) from error


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision
