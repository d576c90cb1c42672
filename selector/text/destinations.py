"""Opens what a path names for writing: a file, a link to one, a pipe or a device."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def descriptor_of(path: Path) -> int | None:
    """The open descriptor that a path such as /dev/stdout or /dev/fd/63 stands for."""
    if not path.exists():  # Nor does a loop of links, so the walk below ends.
        return None
    while path.parent.resolve() != Path("/dev/fd").resolve():
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name) if path.name.isdecimal() else None


def open_destination(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A file appears whole or not at all. Anything else is written to as it is."""
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if (descriptor := descriptor_of(path)) is not None:
        # Opening the path again would truncate a file that the shell appends to.
        return open(descriptor, "wb", closefd=False)
    if old and not stat.S_ISREG(old.st_mode):
        return path.open("wb")
    if old and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return _swapped_in(path.resolve(), old)


@contextlib.contextmanager
def _swapped_in(target: Path, old: os.stat_result | None) -> Iterator[IO[bytes]]:
    partial = target.with_name(f".kernelpick-{os.urandom(8).hex()}")
    file = partial.open("xb")
    try:
        with file:
            if old:
                # Only root may give a file away, and some file systems have no owners or modes.
                for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
                    with contextlib.suppress(OSError):
                        os.fchown(file.fileno(), owner, group)
                if os.fstat(file.fileno()).st_mode != old.st_mode:
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
