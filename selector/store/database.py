"""The store: every read and write of the database. Each write is one transaction."""

import datetime
import itertools
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from ...kernels.devices import Device
from ...kernels.errors import DataError, DeviceError
from ...kernels.operations import OPERATIONS, problem_from_dict
from ...kernels.problems import Problem
from . import schema
from .collector import check_not_reserved
from .engine import Database
from .location import default_location
from .records import Rule, Timing, Timings
from .reserved_names import RESERVED, rename_reserved
from .unknown import unknown_part, warn_of_unknown

T = TypeVar("T")


class StoredModel(NamedTuple):
    id: int
    version: int
    """Counts the device's models from 1."""
    created: datetime.datetime
    active: bool


class Store:
    def __init__(self, location: str | Path | None = None) -> None:
        self.database = Database(location or default_location())
        rename_reserved(self.database)

    def devices(self) -> dict[str, Device]:
        query = sa.select(schema.devices.c.description).where(~RESERVED)
        rows = self._read(query.order_by(schema.devices.c.name))
        return {d.name: d for d in (Device.from_dict(row[0]) for row in rows)}

    def problem_counts(self) -> dict[str, int]:
        """By device, most first. A device without timings is left out."""
        count = sa.func.count(sa.distinct(schema.timings.c.problem_id))
        name = schema.devices.c.name
        query = sa.select(name, count).join(schema.timings).where(~RESERVED).group_by(name)
        return {row[0]: row[1] for row in self._read(query.order_by(count.desc(), name))}

    def add(self, devices: Iterable[Timings], replace: bool = False, alone: bool = False) -> int:
        """Returns how many timings were new. Those already stored stay, unless `replace`. With
        `alone`, the other kernels' timings of these problems go too."""
        insert = self.database.insert(schema.timings)
        if replace:
            key = list(schema.timings.primary_key)
            values = {name: insert.excluded[name] for name in Timing._fields[2:]}
            insert = insert.on_conflict_do_update(index_elements=key, set_=values)
        else:
            insert = insert.on_conflict_do_nothing()
        added = 0
        with self.database.transaction(write=True) as connection:
            for timings in devices:
                device_id = self._device_id(connection, timings.device)
                for problems in _chunks(timings.rows, 2000):
                    networks = {p: timings.networks.get(p) for p in problems}
                    relabel = replace and timings.networks_given
                    ids = self._problem_ids(connection, networks, relabel)
                    theirs = (
                        schema.timings.c.device_id == device_id,
                        schema.timings.c.problem_id.in_(ids),
                    )
                    if alone:
                        connection.execute(sa.delete(schema.timings).where(*theirs))
                    count = sa.select(sa.func.count()).where(*theirs)
                    before = connection.execute(count).scalar_one()
                    rows = [
                        {"device_id": device_id, "problem_id": problem_id, **timing._asdict()}
                        for problem, problem_id in zip(problems, ids, strict=True)
                        for timing in timings.rows[problem]
                    ]
                    connection.execute(insert, rows)
                    added += connection.execute(count).scalar_one() - before
        return added

    def timings(self, device: str) -> Timings:
        """All of a device's timings, of every kernel version."""
        table, problems = schema.timings, schema.problems
        ours = table.c.device_id == _id_of(device)
        result = Timings(self.devices().get(device, Device(device)))
        with self.database.transaction() as connection:
            by_id: dict[int, list[Timing]] = {}
            columns = sa.select(table.c.problem_id, *(table.c[name] for name in Timing._fields))
            for row in connection.execute(columns.where(ours).order_by(*table.primary_key)):
                by_id.setdefault(row[0], []).append(Timing._make(row[1:]))
            timed = problems.c.id.in_(sa.select(table.c.problem_id).where(ours))
            query = sa.select(problems).where(timed).order_by(problems.c.id)
            for problem_id, key, network in connection.execute(query):
                if (problem := problem_of_key(self.database, key)) is None:
                    continue
                result.rows[problem] = by_id.get(problem_id, [])
                if network:
                    result.networks[problem] = network
        return result

    def add_model(self, device: Device, data: bytes, active: bool = True) -> int:
        """Returns its version."""
        with self.database.transaction(write=True) as connection:
            device_id = self._device_id(connection, device)
            insert = sa.insert(schema.models).values(
                device_id=device_id,
                created=datetime.datetime.now(datetime.UTC),
                active=active,
                data=data,
            )
            connection.execute(insert)
            count = sa.select(sa.func.count()).where(schema.models.c.device_id == device_id)
            return int(connection.execute(count).scalar_one())

    def models(self, device: str) -> list[StoredModel]:
        """Newest first."""
        table = schema.models.c
        query = sa.select(table.id, table.created, table.active).order_by(table.id)
        rows = self._read(query.where(table.device_id == _id_of(device)))
        return [StoredModel(row[0], number, *row[1:]) for number, row in enumerate(rows, 1)][::-1]

    def activate_model(self, device: str, model_id: int | None) -> None:
        """Makes it the newest that is active. None sets them all aside."""
        table = schema.models.c
        with self.database.transaction(write=True) as connection:
            since = (
                table.device_id == self._device_id(connection, Device(device)),
                table.id >= (model_id or 0),
            )
            connection.execute(
                sa.update(schema.models).where(*since).values(active=table.id == (model_id or 0))
            )

    def model_data(self, model_id: int) -> bytes:
        query = sa.select(schema.models.c.data).where(schema.models.c.id == model_id)
        data: bytes = self._read(query)[0][0]
        return data

    def rules(self, device: str) -> list[Rule]:
        table = schema.rules.c
        query = (
            sa.select(table.action, table.kernel, schema.problems.c.key)
            .select_from(schema.rules.outerjoin(schema.problems))
            .where(table.device_id == _id_of(device))
            .order_by(table.id)
        )
        rules = []
        for action, kernel, key in self._read(query):
            problem = key and problem_of_key(self.database, key)
            if problem or key is None:  # A rule without its problem would hold for every problem.
                rules.append(Rule(action, kernel, problem))
        return rules

    def change_rules(
        self, device: Device, add: Sequence[Rule] = (), remove: Sequence[Rule] = ()
    ) -> int:
        """Returns how many were removed. A problem has one pin: a rule to pin stands for any."""
        table, removed = schema.rules, 0
        with self.database.transaction(write=True) as connection:
            device_id = self._device_id(connection, device)
            for rule, adding in [(rule, False) for rule in remove] + [(rule, True) for rule in add]:
                problem_id = rule.problem and self._problem_ids(connection, {rule.problem: None})[0]
                row = {"device_id": device_id, "problem_id": problem_id, "action": rule.action}
                same = row if rule.action == "pin" else row | {"kernel": rule.kernel}
                count = connection.execute(sa.delete(table).filter_by(**same)).rowcount
                if adding:
                    connection.execute(sa.insert(table).values(**row, kernel=rule.kernel))
                else:
                    removed += count
        return removed

    def reset(self, device: str) -> dict[str, int]:
        """Removes its timings and models. Returns the numbers of rows, by table."""
        with self.database.transaction(write=True) as connection:
            if connection.scalar(sa.select(_id_of(device))) is None:
                return {"timings": 0, "models": 0}
            device_id = self._device_id(connection, Device(device))
            return _remove(connection, device_id, schema.timings, schema.models)

    def remove_device(self, device: str) -> dict[str, int]:
        """Removes it with all that is stored for it. Returns the numbers of rows, by table."""
        with self.database.transaction(write=True) as connection:
            if (device_id := connection.scalar(sa.select(_id_of(device)))) is None:
                raise DeviceError(f"cannot remove {device!r:.100}: nothing is stored for it")
            removed = _remove(connection, device_id, schema.timings, schema.models, schema.rules)
            connection.execute(sa.delete(schema.demand).filter_by(device=device))
            connection.execute(sa.delete(schema.devices).filter_by(id=device_id))
        return removed

    def _read(self, query: Any) -> Sequence[Any]:
        with self.database.transaction() as connection:
            return connection.execute(query).all()

    def _device_id(self, connection: sa.Connection, device: Device) -> int:
        """For a write, which it counts. A description replaces the stored one; a name leaves it."""
        check_not_reserved(device.name)
        row = {"name": device.name, "description": device.to_dict()}
        # The count starts from the clock, so a device that is removed and stored again never
        # shows a count that a service has already seen.
        insert = self.database.insert(schema.devices).values(**row, changes=time.time_ns() // 1000)
        if device.imported:
            connection.execute(insert.on_conflict_do_nothing())
        else:
            connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=row))
        count = sa.update(schema.devices).values(changes=schema.devices.c.changes + 1)
        connection.execute(count.filter_by(name=device.name))
        return int(connection.execute(sa.select(_id_of(device.name))).scalar_one())

    def _problem_ids(
        self, connection: sa.Connection, networks: dict[Problem, str | None], relabel: bool = False
    ) -> list[int]:
        table = schema.problems
        rows = [
            {"key": problem_key(problem), "network": network}
            for problem, network in networks.items()
        ]
        insert = self.database.insert(table)
        stored, given = table.c.network, insert.excluded.network
        label = sa.func.coalesce(given, stored) if relabel else sa.func.coalesce(stored, given)
        upsert = insert.on_conflict_do_update(index_elements=["key"], set_={"network": label})
        connection.execute(upsert, rows)
        keys = [row["key"] for row in rows]
        query = sa.select(table.c.key, table.c.id).where(table.c.key.in_(keys))
        ids = {row.key: row.id for row in connection.execute(query)}
        return [ids[key] for key in keys]


def _remove(connection: sa.Connection, device_id: int, *tables: sa.Table) -> dict[str, int]:
    """A device's rows of these tables, and then the problems that nothing refers to."""
    removed = {
        table.name: connection.execute(table.delete().filter_by(device_id=device_id)).rowcount
        for table in tables
    }
    unused = sa.select(schema.problems.c.id).except_(
        sa.select(schema.timings.c.problem_id), sa.select(schema.rules.c.problem_id)
    )
    connection.execute(sa.delete(schema.problems).where(schema.problems.c.id.in_(unused)))
    return removed


def _id_of(device: str) -> Any:
    return sa.select(schema.devices.c.id).where(schema.devices.c.name == device).scalar_subquery()


def problem_key(problem: Problem) -> str:
    return json.dumps(OPERATIONS[problem.op].stored_fields(problem), separators=(",", ":"))


def problem_of_key(database: Database, key: str) -> Problem | None:
    """None, after a warning, for a problem that this installation does not know."""
    try:
        description = json.loads(key)
        if part := unknown_part(description):
            warn_of_unknown(part, f"the database {database.label}")
            return None
        return problem_from_dict(description)
    except ValueError as error:
        raise DataError(f"cannot read a stored problem: {error}") from error


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def stored_timings(connection: sa.Connection) -> int:
    """How many timings all devices have. So that this bounds their size, every 1,000 characters of
    a failure's message or of a network's name count as one more."""

    def extra(text: sa.Column[str]) -> Any:
        return sa.func.coalesce(sa.func.sum(sa.func.length(text, type_=sa.Integer) // 1000), 0)

    timings = sa.select(sa.func.count() + extra(schema.timings.c.failure))
    networks = sa.select(extra(schema.problems.c.network))
    return sum(int(connection.execute(query).scalar_one()) for query in (timings, networks))


def stored_model_bytes(connection: sa.Connection) -> int:
    """The size of all devices' models, whether or not they are in force."""
    return int(connection.scalar(sa.select(sa.func.sum(sa.func.length(schema.models.c.data)))) or 0)
