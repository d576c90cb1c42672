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
from .mounts import on_network
from .schema import REVISION, VERSION_TABLE, metadata

_BUSY_TIMEOUT_S = 120
_WRITE_LOCK = int.from_bytes(b"kernelpk")  # PostgreSQL names an advisory lock by a number.
# A server that has vanished is given up within seconds. A URL may set other values.
_LIBPQ = {"connect_timeout": "5", "keepalives_idle": "5", "keepalives_interval": "2"}
_MIGRATING = threading.Lock()  # Alembic keeps its context in a global.
# kernelpick 0.1.0 noted its revision in `alembic_version`, where another application's may be
# 0001 as well. So its databases are known by their tables.
_FIRST_REVISION = "0001"
_FIRST_TABLES = {"devices", "problems", "timings", "models", "rules", "demand", "weights"}


class DatabaseError(DataError):
    """The database itself is at fault, not the data that it was given."""


class Database:
    def __init__(self, location: str | Path) -> None:
        self.label = str(location) if isinstance(location, Path) else "at KERNELPICK_DB"
        with self._translating():
            url = _url(location)
            self.dialect = url.get_backend_name()
            options = {"timeout": _BUSY_TIMEOUT_S, "isolation_level": None}
            # No pool: connections are few, and must outlive neither a fork nor a server's restart.
            self._engine = sa.create_engine(
                url, poolclass=sa.NullPool, connect_args=options if self.dialect == "sqlite" else {}
            )
            name = (url.database or "").removeprefix("file:")
            file = Path(name) if self.dialect == "sqlite" else None
            self._on_network = bool(file and "immutable" not in url.query and on_network(file))
        if file and self._on_network and os.access(file, os.W_OK):
            # A write-ahead log needs memory that all users of the file share, which machines do
            # not. Only a connection that locks others out can fold a log in without that memory.
            self._set_pragmas("locking_mode = EXCLUSIVE", "journal_mode = DELETE")
        with self.transaction() as connection:
            revision, empty = _revision(connection), not sa.inspect(connection).get_table_names()
        if file and empty and not self._on_network:
            self._set_pragmas("journal_mode = WAL")
        if revision != REVISION:
            self._migrate()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        failed = f"cannot use the database {self.label}"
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
        """Writers take turns, and a reader sees one state.

        A reader never waits, except for a commit to a SQLite file that has no write-ahead log.
        """
        with self._translating(), self._engine.begin() as connection:
            if self.dialect == "sqlite":
                if write and self._on_network:  # Spilling would lock readers out before the commit.
                    connection.exec_driver_sql("PRAGMA cache_spill = OFF")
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

    def _set_pragmas(self, *pragmas: str) -> None:
        """SQLite keeps the journal's mode in the file, and does not wait for the lock to set it."""
        deadline = time.monotonic() + _BUSY_TIMEOUT_S
        while True:
            with self._translating(), self._engine.connect() as connection:
                try:
                    for pragma in pragmas:
                        connection.exec_driver_sql(f"PRAGMA {pragma}")
                    return
                except sa.exc.OperationalError as error:
                    busy = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                    if not busy or time.monotonic() > deadline:
                        raise
            time.sleep(0.01)

    def _migrate(self) -> None:
        from alembic import command, config, util

        failed = f"cannot use the database {self.label}"
        settings = config.Config()
        scripts = str(Path(__file__).with_name("migrations"))
        settings.set_main_option("script_location", scripts.replace("%", "%%"))
        with _MIGRATING, self.transaction(write=True) as connection:
            settings.attributes.update(connection=connection, version_table=VERSION_TABLE)
            revision, tables = _revision(connection), sa.inspect(connection).get_table_names()
            if revision is None and (taken := sorted(metadata.tables.keys() & tables)):
                raise DatabaseError(
                    f"{failed}: another application has a table named {', '.join(taken)}; "
                    "give kernelpick a database or a PostgreSQL schema of its own"
                )
            if revision and VERSION_TABLE not in tables:
                command.stamp(settings, revision)
            try:
                command.upgrade(settings, "head")
            except util.CommandError as error:
                raise DatabaseError(
                    f"{failed}: its schema, {revision}, is from a later kernelpick"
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
    tables = set(sa.inspect(connection).get_table_names())
    if VERSION_TABLE not in tables:
        return _FIRST_REVISION if tables >= _FIRST_TABLES else None
    revision: str | None = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return revision
