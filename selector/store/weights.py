"""Weights that were uploaded to a service. Every worker and replica finds them here."""

import datetime
import hashlib
import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from .engine import Database
from .schema import weights

Arrays = Mapping[str, NDArray[Any]]

_LEAST_SIZE = 4096  # What a row is charged, so that a limit on bytes also limits the rows.


def add_weights(database: Database, arrays: Arrays, check_total: Callable[[int], None]) -> str:
    """Returns their id. `check_total` gets the bytes that would then be stored, and may raise."""
    digest, file = hashlib.sha256(), io.BytesIO()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.tobytes())
    key = digest.hexdigest()[:32]
    size = max(_LEAST_SIZE, sum(array.nbytes for array in arrays.values()))
    with database.transaction(write=True) as connection:
        if not connection.scalar(sa.select(weights.c.id).filter_by(id=key)):
            check_total(size + int(connection.scalar(sa.select(sa.func.sum(weights.c.size))) or 0))
            np.savez(file, **arrays)  # type: ignore[arg-type]
            row = {"id": key, "created": datetime.datetime.now(datetime.UTC), "size": size}
            connection.execute(sa.insert(weights).values(**row, data=file.getvalue()))
    return key


def load_weights(database: Database, key: str) -> Arrays | None:
    with database.transaction() as connection:
        data = connection.scalar(sa.select(weights.c.data).filter_by(id=key))
    return data and dict(np.load(io.BytesIO(data), allow_pickle=False))


def weight_sizes(database: Database) -> dict[str, int]:
    """Bytes by id, oldest first."""
    query = sa.select(weights.c.id, weights.c.size).order_by(weights.c.created)
    with database.transaction() as connection:
        return {row.id: row.size for row in connection.execute(query)}


def remove_weights(database: Database, key: str) -> bool:
    with database.transaction(write=True) as connection:
        return bool(connection.execute(sa.delete(weights).filter_by(id=key)).rowcount)
