"""What every operation provides."""

import contextlib
import dataclasses
import functools
import inspect
import math
import random
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from ..dtypes import ITEMSIZE, STORAGE, widen
from ..errors import ProblemError
from ..fields import MAX_SIZE
from ..plans import Plan
from ..problems import Problem, Values
from .projection import Projection
from .sampling import Changes
from .signature import Signature

P = TypeVar("P", bound=Problem)
Schema = dict[str, Any]

SIZE_SCHEMA: Schema = {"type": "integer", "minimum": 0, "maximum": MAX_SIZE}
_SCHEMAS: dict[object, Schema] = {
    int: SIZE_SCHEMA,
    bool: {"type": "boolean"},
    float: {"type": "number"},
    str: {"type": "string"},
}


class Operation(ABC, Generic[P]):
    """All that the rest of the library knows about one kind of problem.

    A subclass gives `problem_class`, `cases` and `reference`. The rest is derived from the
    problem's fields and operands, and is there to be overridden.
    """

    problem_class: type[P]
    cases: Mapping[str, P]
    """Small problems, by name, that the tests hold every kernel to."""
    plan_class: type[Plan] = Plan
    signature_class: type[Signature] = Signature

    @abstractmethod
    def reference(
        self, problem: P, arrays: Mapping[str, Values], activation: str | None = None
    ) -> Values:
        """The result in float64, of operands by name in float64. Absent ones are left out."""

    @functools.cached_property
    def name(self) -> str:
        return self.problem_class.op

    # Reading and writing a problem.

    released_fields: tuple[str, ...] = ()
    """Those that stored keys have always spelled out, even where they have their default."""
    field_schemas: Mapping[str, Schema] = MappingProxyType({})
    """JSON Schema for a field, over what its type says. In a form, its `title` labels it, and its
    `description` says what may be typed."""

    @functools.cached_property
    def fields(self) -> Mapping[str, Any]:
        """The type of each field of the problem."""
        types = typing.get_type_hints(self.problem_class)
        return {field.name: types[field.name] for field in dataclasses.fields(self.problem_class)}

    @functools.cached_property
    def defaults(self) -> Mapping[str, Any]:
        """The fields that may be left out, with the values that they then have."""
        parameters = inspect.signature(self.problem_class).parameters
        return {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    @property
    def example(self) -> P:
        """What a form or a document shows first."""
        return next(iter(self.cases.values()))

    def schema(self) -> Schema:
        """JSON Schema of what `problem_from_dict` takes."""
        properties: Schema = {"op": {"const": self.name}}
        for name, kind in self.fields.items():
            typed = {"enum": list(STORAGE)} if name == "dtype" else _SCHEMAS.get(kind, {})
            properties[name] = {"title": _title(name), **typed, **self.field_schemas.get(name, {})}
        return {
            "type": "object",
            "properties": properties,
            "required": ["op", *(name for name in self.fields if name not in self.defaults)],
            "additionalProperties": False,
        }

    def stored_fields(self, problem: P) -> dict[str, Any]:
        """`to_dict` without the fields at their default, so that adding one changes no key."""
        fields = problem.to_dict()
        for name, default in self.defaults.items():
            if name not in self.released_fields and (
                fields[name] == default or self._is_respelled_default(problem, fields, name)
            ):
                del fields[name]
        return fields

    def _is_respelled_default(self, problem: P, fields: Mapping[str, Any], name: str) -> bool:
        """A constructor may turn a default such as 1 or None into a canonical (1, 1)."""
        if isinstance(self.defaults[name], bool):
            return False
        with contextlib.suppress(ProblemError):
            others = {field: fields[field] for field in fields if field not in ("op", name)}
            return self.problem_class(**others) == problem
        return False

    @property
    def columns(self) -> Mapping[str, Any]:
        """The type of each of a problem's cells in a CSV table."""
        return self.fields

    def to_row(self, problem: P) -> dict[str, Any]:
        """The cells by column. Those that are left out stay empty."""
        return self.stored_fields(problem)

    def from_row(self, row: Mapping[str, Any]) -> P:
        """The inverse of `to_row`. Raises KeyError for a cell that must not be empty."""
        required = {name: row[name] for name in self.fields if name not in self.defaults}
        return self.problem_class(**{**row, **required})

    def label(self, problem: P) -> str:
        """The problem in a few words, such as `conv2d 1x64x56x56 * 64x64x3x3 pad 1 nhwc`."""
        dtype = [problem.dtype] * (problem.dtype != "float32")
        return " ".join([self.name, *self.words(problem), *dtype])

    def words(self, problem: P) -> list[str]:
        """The label between the op and the dtype. Defaults are left out."""
        return [
            name if value is True else f"{name}={value}".replace(" ", "")
            for name, value in self.stored_fields(problem).items()
            if name not in ("op", "dtype")
        ]

    @property
    def headline(self) -> str:
        """How the page shows the required fields, as a template with their names in braces."""
        return ", ".join(f"{name} {{{name}}}" for name in self.fields if name not in self.defaults)

    # Running and checking.

    @functools.cached_property
    def signature(self) -> Signature:
        return self.signature_class(self)

    bias_axis = -1
    """The axis of the result along which the operand named bias, if there is one, runs."""
    timed_options: tuple[str, ...] = ()
    """The optional operands that kernels are timed with."""

    def with_weight(self, problem: P) -> P:
        """The problem that a caller means who plans it with a weight."""
        return problem

    def with_layout(self, problem: P, layout: str) -> P:
        """The problem in `nchw` or `nhwc`, or in its counterpart of that, if it has a layout."""
        return dataclasses.replace(problem, layout=layout) if "layout" in self.fields else problem

    def declines_users_kernels(self, problem: P) -> str | None:
        """Why a user's function, followed by bias, residual and activation, cannot compute it."""
        return None

    def largest_bytes(self, problem: P) -> int:
        """What a limit on memory is compared with before the problem is run unasked."""
        return problem.nbytes

    def typical_size(self, problem: P) -> float:
        """Of an element of the result, if operands are standard normal and nothing cancels."""
        return math.sqrt(problem.depth)

    def projection(self, problem: P, arrays: Mapping[str, Values]) -> Projection:
        """What a timed kernel's result is checked against. `arrays` have the operands' dtypes."""
        return Projection(self.reference(problem, widened(arrays)))

    # Sampling.

    shares: Mapping[str, float] = MappingProxyType({})
    """Roughly the percentage of a tune's problems for each `kind` of the built-in networks."""
    arbitrary_share = 11.0
    """The same for `arbitrary` problems."""

    def kind(self, problem: P) -> str:
        """Such as `depthwise` or `1x1`. Layers of one kind tend to suit the same kernels."""
        return "all"

    def layer(self, problem: P) -> str:
        """What a layer keeps at every batch size, dtype and layout. Tests hold it out whole."""
        return repr([operand.shape for operand in problem.operands])

    def neighbour(self, problem: P, other: P, changes: Changes) -> P:
        """Some sizes are rescaled, and some traits are those of `other`. May raise ProblemError."""
        fields = {}
        for name, kind in self.fields.items():
            own, others = getattr(problem, name), getattr(other, name)
            fields[name] = changes.size(own) if kind is int else changes.trait(own, others)
        return self.problem_class(**fields)

    def arbitrary(self, rng: random.Random, dtype: str) -> P:
        """A problem from no network. May raise ProblemError."""
        problem, other = rng.choices(list(self.cases.values()), k=2)
        for _ in range(3):
            problem = self.neighbour(problem, other, Changes(rng))
        return dataclasses.replace(problem, dtype=dtype)

    # Learning and reporting.

    axes = ("elements of a result", "products summed into each")
    """The titles of `position`, in the report's chart of winners."""

    def position(self, problem: P) -> tuple[float, float]:
        return math.prod(problem.output), problem.depth

    @functools.cached_property
    def feature_names(self) -> Sequence[str]:
        """They include flops and bytes. Stored models list them, so they may only be added to."""
        return [name for name, _ in self._numbers(self.example)]

    def features(self, problem: P, units: int) -> Sequence[float]:
        """What a model sees of a problem, on a device with `units` threads or multiprocessors."""
        return [float(value) for _, value in self._numbers(problem)]

    def _numbers(self, problem: P) -> Iterator[tuple[str, float]]:
        yield from {"flops": problem.flops, "bytes": problem.nbytes, "depth": problem.depth}.items()
        yield "itemsize", ITEMSIZE[problem.dtype]
        yield "bfloat16", problem.dtype == "bfloat16"
        for name in self.fields:
            yield from _flattened(name, getattr(problem, name))


def _title(name: str) -> str:
    """A single letter, such as m, is a symbol and keeps its case."""
    if name == "dtype":
        return "Type"
    return name if len(name) == 1 else name.replace("_", " ").capitalize()


def _flattened(name: str, value: object) -> Iterator[tuple[str, float]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _flattened(f"{name}_{index}", item)
    elif isinstance(value, int | float):
        yield name, value


def widened(arrays: Mapping[str, Values]) -> dict[str, Values]:
    return {name: widen(array) for name, array in arrays.items()}


def array_schema(items: Schema, length: int) -> Schema:
    return {"type": "array", "items": items, "minItems": length, "maxItems": length}


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
