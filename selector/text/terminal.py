"""Keeps text from files and databases from being obeyed by a terminal."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO

# Control characters other than tab and newline, overrides of the writing direction, and the
# surrogates that stand for bytes of a file's name that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Spells out what a terminal would act on, as in `\x1b[2J`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


@contextlib.contextmanager
def printable_on_terminal(file: IO[str]) -> Iterator[IO[str]]:
    """For data, which a file or a pipe must receive unchanged."""
    if not file.isatty():
        yield file
        return
    text = io.StringIO()
    yield text
    file.write(printable(text.getvalue()))
