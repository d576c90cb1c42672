import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from kernelpick.kernels.devices import Device
from kernelpick.selector.store import engine, schema
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.engine import Database, DatabaseError

COUNT = sa.select(sa.func.count()).select_from(schema.devices)

WRITER = """
import sys
from pathlib import Path
from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import Matmul
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.records import Timing, Timings

location, step = sys.argv[1], int(sys.argv[2])
print(flush=True)
input()
store = Store(location if "://" in location else Path(location))
rows = {Matmul(m, 2, 2): [Timing("k", 1, 1.0)] for m in range(1, 301)[::step]}
print(store.add([Timings(Device("d"), rows)]))
"""


def test_the_migrations_build_the_schema(database):
    with Database(database).transaction() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": schema.VERSION_TABLE}
        )
        assert compare_metadata(context, schema.metadata) == []


def test_a_reader_neither_waits_for_a_writer_nor_sees_it(database):
    opened = Database(database)
    with opened.transaction() as reader:
        with opened.transaction(write=True) as writer:
            writer.execute(sa.insert(schema.devices).values(name="d", description={}))
            assert reader.scalar(COUNT) == 0
        assert reader.scalar(COUNT) == 0
    with opened.transaction() as reader:
        assert reader.scalar(COUNT) == 1


def test_processes_migrate_and_write_at_once_in_opposite_orders(database):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, str(database), step], **pipes)
        for step in ("1", "-1", "-1")
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert sorted(int(writer.communicate()[0]) for writer in writers) == [0, 0, 300]


def test_a_store_outlives_a_restart_of_its_server(postgres):
    store = Store(postgres.new_database().replace("postgresql:", "postgres:"))
    store.change_rules(Device("d"))
    postgres.stop()
    with pytest.raises(DatabaseError, match="cannot use the database"):
        store.devices()
    postgres.start()
    assert list(store.devices()) == ["d"]


def test_a_file_in_a_read_only_folder_is_read_and_left_alone(tmp_path, monkeypatch):
    path = tmp_path / "odd ?#% name" / "store.db"
    Store(path).change_rules(Device("d"))
    monkeypatch.setattr(engine.os, "access", lambda *_: False)  # Root may write anywhere.
    with Database(path).transaction() as connection:
        assert connection.scalar(COUNT) == 1
        assert list(path.parent.iterdir()) == [path]
    with pytest.raises(DatabaseError, match="readonly"):
        Store(path).change_rules(Device("e"))


@pytest.mark.parametrize(
    "url", ["secret", "mysql://u:secret@/x", "sqlite://", "postgresql://:secret"]
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(DatabaseError, match="sqlite:///PATH or postgresql://") as refusal:
        Database(url)
    assert "secret" not in str(refusal.value)


def test_a_later_schema_is_refused(database):
    with Database(database).transaction(write=True) as connection:
        connection.execute(sa.text("UPDATE kernelpick_version SET version_num = '9999'"))
    with pytest.raises(DatabaseError, match="9999, is from a later kernelpick"):
        Database(database)
