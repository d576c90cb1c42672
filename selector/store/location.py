"""Where the state lives. Finding that out imports no database library."""

import os
from pathlib import Path


def default_location() -> str | Path:
    """A database URL, or the path of a SQLite file."""
    if url := os.environ.get("KERNELPICK_DB"):
        return url
    if not (home := os.environ.get("KERNELPICK_HOME")):
        import platformdirs

        home = platformdirs.user_data_dir("kernelpick")
    return Path(home).expanduser() / "kernelpick.db"


def bundle_location() -> Path | None:
    """The bundle that answers in place of the database, if there is one."""
    path = os.environ.get("KERNELPICK_BUNDLE")
    return Path(path).expanduser().absolute() if path else None
