"""Databases on a network folder, shared with another application, or made by version 0.1.0."""

import contextlib
import sqlite3

import pytest
import sqlalchemy as sa

from kernelpick.kernels.devices import Device
from kernelpick.selector.store import engine, mounts
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.engine import DatabaseError


def run(location, *statements):
    """As another application would. Returns the last statement's rows."""
    with sa.create_engine(engine._url(location), poolclass=sa.NullPool).begin() as connection:
        result = [connection.exec_driver_sql(statement) for statement in statements][-1]
        return result.all() if result.returns_rows else None


def other_application(location, revision, table):
    run(
        location,
        "CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)",
        f"INSERT INTO alembic_version VALUES ('{revision}')",
        f"CREATE TABLE {table} (name TEXT)",
        f"INSERT INTO {table} VALUES ('theirs')",
    )
    return lambda: run(location, f"SELECT * FROM alembic_version, {table}")


@pytest.mark.parametrize("revision", ["ae1027a6acf", "0001"])
def test_another_alembic_application_is_left_alone(database, revision):
    theirs = other_application(database, revision, "accounts")
    Store(database).change_rules(Device("d"))
    assert list(Store(database).devices()) == ["d"]
    assert theirs() == [(revision, "theirs")]


def test_a_table_that_is_taken_is_named(database):
    theirs = other_application(database, "0001", "models")
    with pytest.raises(DatabaseError, match="another application has a table named models"):
        Store(database)
    assert theirs() == [("0001", "theirs")]
    with pytest.raises(sa.exc.DBAPIError, match="devices"):
        run(database, "SELECT * FROM devices")


def test_a_schema_of_its_own_avoids_the_clash(postgres):
    theirs = other_application(url := postgres.new_database(), "0001", "models")
    run(url, "CREATE SCHEMA ours")
    for version in (1, 2):
        assert Store(f"{url}&options=-csearch_path%3Dours").add_model(Device("d"), b"") == version
    assert theirs() == [("0001", "theirs")]


def test_a_database_with_the_first_version_table_opens_and_can_migrate(database, monkeypatch):
    Store(database).change_rules(Device("d"))
    run(
        database,
        "CREATE TABLE alembic_version AS SELECT * FROM kernelpick_version",
        "DROP TABLE kernelpick_version",
    )
    assert list(Store(database).devices()) == ["d"]
    monkeypatch.setattr(engine, "REVISION", "a later one")
    assert list(Store(database).devices()) == ["d"]
    both = run(database, "SELECT * FROM alembic_version, kernelpick_version")
    assert both == [("0001", "0001")]


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Lists a folder as a mount of some kind, over a network root, and names a file in it."""
    monkeypatch.setattr(mounts, "_MOUNTS", tmp_path / "mounts")

    def mounted(kind):
        folder = f"{tmp_path}/my\\040home"
        lines = ["root / nfs", f"auto {folder} autofs", f"a {folder} {kind}", f"b {folder}2 nfs"]
        (tmp_path / "mounts").write_text("".join(f"{line} rw 0 0\n" for line in lines))
        return tmp_path / "my home" / "store.db"

    return mounted


def journal(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("ext4", "wal"), ("nfs4", "delete"), ("cifs", "delete"), ("fuse.sshfs", "delete")],
)
def test_only_a_local_file_gets_a_write_ahead_log(mount, kind, mode):
    Store(path := mount(kind)).change_rules(Device("d"))
    assert journal(path) == mode


def test_a_write_ahead_log_on_a_network_is_folded_in_for_good(mount):
    Store(path := mount("ext4")).change_rules(Device("d"))
    (shared_memory := path.with_name("store.db-shm")).mkdir()  # So that it cannot be mapped.
    store = Store(mount("nfs4"))
    with store.database.transaction(write=True) as connection:
        connection.exec_driver_sql("INSERT INTO weights VALUES ('w', 0, 0, zeroblob(4000000))")
        assert list(Store(path).devices()) == ["d"]
    shared_memory.rmdir()
    Store(mount("ext4"))
    assert journal(path) == "delete"
