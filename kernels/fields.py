"""Turns the spellings that users give for a field into one canonical value.

The rules are in native/reader.cpp, where a problem's own checks use them too.
"""

import reprlib
from collections.abc import Collection
from typing import NoReturn

from .. import _native
from .errors import ProblemError

MAX_SIZE = _native.MAX_SIZE

is_sequence = _native.is_sequence


class Fields:
    """Reads fields on behalf of one action, which its errors name."""

    def __init__(self, action: str) -> None:
        self._action = action

    def reject(self, field: str, value: object, rule: str) -> NoReturn:
        self.reject_shown(field, reprlib.repr(value), rule)

    def reject_shown(self, field: str, shown: str, rule: str) -> NoReturn:
        """As `reject`, for a value that is already text. The native rules call it."""
        raise ProblemError(f"cannot {self._action} with {field}={shown}: {rule}", field)

    def size(self, field: str, value: object, least: int, most: int = MAX_SIZE) -> int:
        return _native.read_size(self, field, value, least, most)

    def flag(self, field: str, value: object) -> bool:
        return _native.read_flag(self, field, value)

    def one_of(self, field: str, value: object, allowed: Collection[str]) -> str:
        return _native.read_word(self, field, value, tuple(allowed))
