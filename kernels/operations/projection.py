"""How a result is compared with its reference when a kernel is timed.

A full float64 reference can cost more than the timing. As in Freivalds's test, an operation that is
linear in its weights may project the result's channels on random signs: the reference then has only
a few channels, and every element still takes part.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..problems import Values

_DIRECTIONS = 2


class Projection(NamedTuple):
    expected: Values
    project: Callable[[Values], Values] = np.asarray
    """Turns a float64 result into what should equal `expected`."""
    width: int = 1
    """How many elements of the result are summed into each one of `expected`."""


def random_signs(width: int) -> Values:
    """A matrix of `width` rows, and a column for each direction to project on."""
    return np.random.default_rng(1).choice([-1.0, 1.0], (width, min(width, _DIRECTIONS)))
