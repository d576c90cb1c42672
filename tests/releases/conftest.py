import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from servers import Server

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/contents.json"))


class Release:
    """The files that one release wrote, and what it said of them and of itself."""

    def __init__(self, folder):
        self.folder = folder
        self.contents = json.loads((folder / "contents.json").read_text())
        self.interface = json.loads((folder / "interface.json").read_text())

    def copy_database(self, home):
        """Opening a database may migrate it, so tests get a copy."""
        home.mkdir(exist_ok=True)
        path = shutil.copyfile(self.folder / "kernelpick.db", home / "kernelpick.db")
        # Demand is forgotten after a week, and the release's is older.
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE demand SET last_asked = date() || substr(last_asked, 11)")
        return home


@pytest.fixture(scope="session", params=FOLDERS, ids=lambda folder: folder.name)
def release(request):
    return Release(request.param)


@pytest.fixture
def old_database(release, home):
    release.copy_database(home)


@pytest.fixture
def old_service(release, tmp_path):
    with Server(release.copy_database(tmp_path / "service")) as server:
        yield server
