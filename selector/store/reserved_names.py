"""Renames stored devices that are called `cpu` or `cuda`, which kernelpick 0.1.0 let in."""

import contextlib
import gzip
import io
import itertools
import json
import warnings
import zlib

import sqlalchemy as sa

from ...kernels import registry
from ...kernels.errors import KernelpickWarning
from ..text.tables import MAX_JSON
from .engine import Database, DatabaseError
from .schema import demand, devices, models

RESERVED = sa.func.lower(devices.c.name).in_(registry.BACKENDS)


def rename_reserved(database: Database) -> None:
    """This is no migration, since a database that cannot be written must open too."""
    with database.transaction() as connection:
        found = connection.scalars(sa.select(devices.c.name).where(RESERVED)).all()
    for name in found:
        try:
            with database.transaction(write=True) as connection:
                if not (new := _rename(connection, name)):
                    continue
            outcome = f"is now named {new}"
        except DatabaseError as error:
            outcome = f"is passed over until it can be renamed ({error})"
        message = f"{name} stands for this machine, so the stored device of that name {outcome}"
        warnings.warn(message, KernelpickWarning, stacklevel=2)


def _rename(connection: sa.Connection, old: str) -> str | None:
    """Returns the new name, or None if another process came first."""
    stored = {row.name: row for row in connection.execute(sa.select(devices))}
    if old not in stored:
        return None
    taken = {*stored, *connection.scalars(sa.select(demand.c.device).distinct())}
    names = (f"imported-{old}" + f"-{n}" * (n > 1) for n in itertools.count(1))
    new, device = next(name for name in names if name not in taken), stored[old]
    row = {"name": new, "description": device.description | {"name": new}}
    connection.execute(sa.update(devices).filter_by(id=device.id).values(row))
    connection.execute(sa.update(demand).filter_by(device=old).values(device=new))
    for model in connection.execute(sa.select(models).filter_by(device_id=device.id)).all():
        # A damaged model stays as it is, and is reported when it is read.
        with contextlib.suppress(OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
            with gzip.open(io.BytesIO(model.data)) as file:
                document = json.loads(file.read(MAX_JSON))
            document["device"]["name"] = new
            data = gzip.compress(json.dumps(document, separators=(",", ":")).encode(), mtime=0)
            connection.execute(sa.update(models).filter_by(id=model.id).values(data=data))
    return new
