"""The tables as they are today. Every change needs a migration in migrations/versions."""

import sqlalchemy as sa

REVISION = "0001"
VERSION_TABLE = "kernelpick_version"
"""Holds the revision. Alembic's own name for it is left to other applications in the database."""

metadata = sa.MetaData()

devices = sa.Table(
    "devices",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("description", sa.JSON, nullable=False),
    # Counts the writes that may alter the device's answers. Services poll it.
    sa.Column("changes", sa.BigInteger, nullable=False, server_default="0"),
)

problems = sa.Table(
    "problems",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("key", sa.Text, nullable=False, unique=True),
    sa.Column("network", sa.Text),
)

timings = sa.Table(
    "timings",
    metadata,
    sa.Column("device_id", sa.ForeignKey("devices.id"), primary_key=True),
    sa.Column("problem_id", sa.ForeignKey("problems.id"), primary_key=True),
    sa.Column("kernel", sa.Text, primary_key=True),
    sa.Column("version", sa.BigInteger, primary_key=True),
    sa.Column("time_ms", sa.Double),
    sa.Column("workspace_bytes", sa.BigInteger),
    sa.Column("spread", sa.Double),
    sa.Column("repeats", sa.BigInteger),
    sa.Column("error", sa.Double),
    sa.Column("prepare_ms", sa.Double),
    sa.Column("failure", sa.Text),
    sqlite_with_rowid=False,
)

# A device answers from its newest model that is active.
models = sa.Table(
    "models",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("device_id", sa.ForeignKey("devices.id"), nullable=False, index=True),
    sa.Column("created", sa.DateTime(timezone=True), nullable=False),
    sa.Column("active", sa.Boolean, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# A rule pins a kernel or denies it: for one problem, or for all if it names none.
rules = sa.Table(
    "rules",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("device_id", sa.ForeignKey("devices.id"), nullable=False, index=True),
    sa.Column("problem_id", sa.ForeignKey("problems.id")),
    sa.Column("action", sa.Text, nullable=False),
    sa.Column("kernel", sa.Text, nullable=False),
)

# The problems that services were asked about most often, and most lately. It is kept short.
demand = sa.Table(
    "demand",
    metadata,
    sa.Column("device", sa.Text, primary_key=True),
    sa.Column("problem", sa.Text, primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("last_asked", sa.DateTime(timezone=True), nullable=False),
)

# Weights that were uploaded to a service: an .npz file, named by a hash of its arrays.
weights = sa.Table(
    "weights",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("created", sa.DateTime(timezone=True), nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)
