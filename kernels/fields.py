"""Turns the spellings that users give for a field into one canonical value."""

import operator
import reprlib
from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np

from .errors import ProblemError

MAX_SIZE = 2**31 - 1


class Fields:
    """Reads fields on behalf of one action, which its errors name."""

    def __init__(self, action: str) -> None:
        self._action = action

    def reject(self, field: str, value: object, rule: str) -> NoReturn:
        shown = reprlib.repr(value)
        raise ProblemError(f"cannot {self._action} with {field}={shown}: {rule}", field)

    def size(self, field: str, value: Any, least: int, most: int = MAX_SIZE) -> int:
        number = value if type(value) is int else _integer(value)
        if number is None or not least <= number <= most:
            self.reject(field, value, f"{field} must be an integer from {least} to {most}")
        return number

    def sizes(self, field: str, value: Any, names: str, least: tuple[int, ...]) -> tuple[int, ...]:
        if not is_sequence(value) or len(value) != len(least):
            self.reject(field, value, f"{field} must be {len(least)} integers, {names}")
        numbers = []
        for item, low in zip(value, least, strict=True):
            number = item if type(item) is int else _integer(item)
            if number is None or not low <= number <= MAX_SIZE:
                rule = f"{reprlib.repr(item)} must be an integer from {low} to {MAX_SIZE}"
                self.reject(field, value, f"in {names}, {rule}")
            numbers.append(number)
        return tuple(numbers)

    def pair(self, field: str, value: Any, least: int, names: str = "(h, w)") -> tuple[int, int]:
        if type(value) is not int and is_sequence(value):
            first, second = self.sizes(field, value, names, (least, least))
            return first, second
        both = self.size(field, value, least)
        return both, both

    def flag(self, field: str, value: object) -> bool:
        if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
            self.reject(field, value, f"{field} must be true or false")
        return bool(value)

    def one_of(self, field: str, value: object, allowed: Collection[str]) -> str:
        if not isinstance(value, str) or (name := value.lower()) not in allowed:
            self.reject(field, value, f"{field} must be one of {', '.join(allowed)}")
        return name


def is_sequence(value: object) -> bool:
    return isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _integer(value: Any) -> int | None:
    if isinstance(value, bool):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None
