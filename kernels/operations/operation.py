"""What every operation provides."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from ..problems import Problem, field_names

P = TypeVar("P", bound=Problem)


class Operation(Generic[P]):
    """All that the rest of the library knows about one kind of problem."""

    problem_class: type[P]

    feature_names: tuple[str, ...] = ()
    """A stored model lists those it was trained on, so they may only be appended to."""

    @functools.cached_property
    def name(self) -> str:
        return self.problem_class.op

    @functools.cached_property
    def fields(self) -> tuple[str, ...]:
        return field_names(self.problem_class)

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The fields that may be left out, with the values that they then have."""
        parameters = inspect.signature(self.problem_class).parameters
        return {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    def features(self, problem: P, units: int) -> Sequence[float]:
        """What a model sees of a problem, on a device with `units` threads or multiprocessors."""
        raise NotImplementedError
