"""A throwaway PostgreSQL server, on a Unix socket in a temporary folder."""

import contextlib
import glob
import importlib.util
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


def unavailable(what):
    """Skips the test, except in CI, which must run everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def server_programs():
    """Debian keeps them off the PATH."""
    found = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))[::-1], shutil.which("initdb")]
    return found[0] and Path(found[0]).resolve().parent


class Postgres(contextlib.AbstractContextManager):
    def __init__(self):
        self._programs = server_programs()
        self._folder = Path(tempfile.mkdtemp(prefix="kernelpick-pg-"))
        self._numbers = itertools.count()
        self._process = None
        self._options = {"cwd": self._folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # The server refuses to run as root.
            shutil.chown(self._folder, "nobody")
            self._options["user"] = "nobody"
        initdb = [self._programs / "initdb", "-D", "data", "-U", "test", "-A", "trust", "--no-sync"]
        subprocess.run([*initdb, "-E", "UTF8", "--no-locale"], check=True, **self._options)
        self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def _client(self, program, *arguments):
        where = ["-h", self._folder, "-p", "5432", "-U", "test"]
        return subprocess.run([self._programs / program, *where, *arguments], **self._options)

    def start(self):
        if self._process:
            return
        command = [self._programs / "postgres", "-D", "data", "-F", "-h", "", "-p", "5432"]
        self._process = subprocess.Popen(
            [*command, "-k", self._folder], stderr=subprocess.DEVNULL, **self._options
        )
        while self._client("pg_isready", "-d", "postgres").returncode:
            assert self._process.poll() is None, "PostgreSQL did not start"
            time.sleep(0.05)

    def stop(self):
        """Breaks off every open connection."""
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait()
            self._process = None

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self.start()
        self._client("createdb", name).check_returncode()
        return f"postgresql://test@/{name}?host={self._folder}&port=5432&connect_timeout=300"


@pytest.fixture(scope="session")
def postgres():
    if not server_programs() or not importlib.util.find_spec("psycopg"):
        unavailable("PostgreSQL's server, or psycopg,")
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """The location of an empty database of each kind."""
    if request.param == "sqlite":
        return tmp_path / "store.db"
    return request.getfixturevalue("postgres").new_database()
