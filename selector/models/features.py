"""What a model sees of problems. Each operation says what its features are."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ... import _native
from ...kernels.operations import OPERATIONS
from ...kernels.problems import Problem


def feature_names(op: str) -> list[str]:
    """An operation's problem.cpp, if it has one, stands in for its Python features."""
    return _native.feature_names(op) or list(OPERATIONS[op].feature_names)


def feature_row(problem: Problem, units: int) -> bytes:
    """Its float32 values. `units` is the device's threads or multiprocessors, or 0 if unknown."""
    return _native.features(problem, units)


def feature_matrix(op: str, problems: Iterable[Problem], units: int) -> NDArray[np.float32]:
    rows = b"".join(feature_row(problem, units) for problem in problems)
    return np.frombuffer(rows, np.float32).reshape(-1, len(feature_names(op)))
