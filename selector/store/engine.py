"""Connections, transactions and migrations, on SQLite and PostgreSQL."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from ...kernels.errors import DataError
from .schema import REVISION

_BUSY_TIMEOUT_S = 120
_WRITE_LOCK = int.from_bytes(b"kernelpk")  # PostgreSQL names an advisory lock by a number.
# A server that has vanished is given up within seconds. A URL may set other values.
_LIBPQ = {"connect_timeout": "5", "keepalives_idle": "5", "keepalives_interval": "2"}
_MIGRATING = threading.Lock()  # Alembic keeps its context in a global.


class DatabaseError(DataError):
    """The database itself is at fault, not the data that it was given."""


class Database:
    def __init__(self, location: str | Path) -> None:
        self._label = str(location) if isinstance(location, Path) else "at KERNELPICK_DB"
        with self._translating():
            url = _url(location)
            self.dialect = url.get_backend_name()
            options = {"timeout": _BUSY_TIMEOUT_S, "isolation_level": None}
            # No pool: connections are few, and must outlive neither a fork nor a server's restart.
            self._engine = sa.create_engine(
                url, poolclass=sa.NullPool, connect_args=options if self.dialect == "sqlite" else {}
            )
        with self.transaction() as connection:
            current = _revision(connection) == REVISION
        if not current:
            self._migrate()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        failed = f"cannot use the database {self._label}"
        try:
            yield
        except ImportError as error:
            raise DatabaseError(f"{failed}: {error}; install the `postgres` extra") from error
        except (sa.exc.SQLAlchemyError, OSError) as error:
            kind = DataError if isinstance(error, sa.exc.DataError) else DatabaseError
            cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
            raise kind(f"{failed}: {cause}") from error

    @contextlib.contextmanager
    def transaction(self, write: bool = False) -> Iterator[sa.Connection]:
        """On either database, writers take turns, and a reader sees one state and never waits."""
        with self._translating(), self._engine.begin() as connection:
            if self.dialect == "sqlite":
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            elif write:
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_BUSY_TIMEOUT_S}s'")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})")
            else:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    def insert(self, table: sa.Table) -> Any:
        """An INSERT that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
        return (sqlite if self.dialect == "sqlite" else postgresql).insert(table)

    def _use_write_ahead_log(self) -> None:
        """SQLite keeps the mode in the file. It does not wait for the lock that this needs."""
        deadline = time.monotonic() + _BUSY_TIMEOUT_S
        with self._translating(), self._engine.connect() as connection:
            while True:
                try:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                    return
                except sa.exc.OperationalError as error:
                    busy = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                    if not busy or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    def _migrate(self) -> None:
        from alembic import command, config, util

        if self.dialect == "sqlite":
            self._use_write_ahead_log()
        settings = config.Config()
        scripts = str(Path(__file__).with_name("migrations"))
        settings.set_main_option("script_location", scripts.replace("%", "%%"))
        with _MIGRATING, self.transaction(write=True) as connection:
            settings.attributes["connection"] = connection
            try:
                command.upgrade(settings, "head")
            except util.CommandError as error:
                raise DatabaseError(
                    f"cannot use the database {self._label}: its schema, {_revision(connection)}, "
                    "is from a later kernelpick"
                ) from error


def _url(location: str | Path) -> sa.URL:
    if isinstance(location, Path):
        location.parent.mkdir(parents=True, exist_ok=True)
        read_only = location.exists() and not os.access(location.parent, os.W_OK)
        if read_only and not Path(f"{location}-wal").exists():  # Even a reader would create it.
            options = {"immutable": "1", "uri": "true"}
            return sa.URL.create("sqlite", database=location.resolve().as_uri(), query=options)
        return sa.URL.create("sqlite", database=str(location))
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(location)
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url.set(drivername="postgresql+psycopg", query={**_LIBPQ, **url.query})
        if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
            return url
    # The value is left out, since it may hold a password.
    raise DatabaseError(
        "cannot use the database at KERNELPICK_DB: "
        "it must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST:PORT/NAME"
    )


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision
