"""The problems that services are asked about."""

import datetime
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from ...kernels.problems import Problem
from .database import problem_key, problem_of_key
from .engine import Database
from .schema import demand

KEPT = 2000
"""So many of the most asked are kept, and so many of the latest, which may yet overtake them."""
_FORGOTTEN_AFTER = datetime.timedelta(days=7)


class Demand(NamedTuple):
    device: str
    problem: Problem
    requests: int


def add_demand(database: Database, counts: Mapping[tuple[str, Problem], int]) -> None:
    now = datetime.datetime.now(datetime.UTC)
    rows = [
        {"device": device, "problem": problem_key(p), "requests": n, "last_asked": now}
        for (device, p), n in counts.items()
    ]
    insert = database.insert(demand)
    sums = {"requests": demand.c.requests + insert.excluded.requests, "last_asked": now}
    key = sa.tuple_(*demand.primary_key)
    others = (
        key.not_in(sa.select(*demand.primary_key).order_by(column.desc()).limit(KEPT))
        for column in (demand.c.requests, demand.c.last_asked)
    )
    with database.transaction(write=True) as connection:
        connection.execute(
            insert.on_conflict_do_update(index_elements=list(demand.primary_key), set_=sums), rows
        )
        connection.execute(sa.delete(demand).where(demand.c.last_asked < now - _FORGOTTEN_AFTER))
        if (
            connection.execute(sa.select(sa.func.count()).select_from(demand)).scalar_one()
            > 3 * KEPT
        ):
            connection.execute(sa.delete(demand).where(*others))


def most_asked(database: Database, device: str | None, limit: int) -> list[Demand]:
    query = sa.select(demand).order_by(demand.c.requests.desc(), *demand.primary_key).limit(limit)
    with database.transaction() as connection:
        rows = connection.execute(query.filter_by(device=device) if device else query).all()
    read = ((row, problem_of_key(database, row.problem)) for row in rows)
    return [Demand(row.device, problem, row.requests) for row, problem in read if problem]
