"""An operation as a function of named arrays, which is how the service runs it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import OperandError, ProblemError
from ..problems import Operand, Problem, Shape, Values

if TYPE_CHECKING:
    from .operation import Operation

Arrange = Callable[[Values], Values]


class InputError(OperandError):
    """The inputs of a call pose no problem. `field` names the input or parameter at fault."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


class Parameter(NamedTuple):
    type: Any
    default: Any = None


class Call(NamedTuple):
    """What is known of a call before any of its arrays is read."""

    shapes: Mapping[str, Shape]
    dtype: str
    parameters: Mapping[str, Any]
    """A value for each of the signature's parameters."""
    holds_weight: bool = False
    """Whether the weight was stored beforehand, so that a plan may hold it."""
    forces_kernel: bool = False
    """If so, the problem must be posed as it is given: the kernel may decline an equal one."""


@dataclass(frozen=True)
class ArrangedProblem:
    """The problem that a call poses, and how its arrays differ from the problem's operands."""

    problem: Problem
    inputs: Mapping[str, Arrange] = field(default_factory=dict)
    """How an input becomes what the plan takes. Those that are left out go as they are."""
    result: Arrange = lambda result: result
    copies: Mapping[str, Shape] = field(default_factory=dict)
    """The shapes to which arranging expands inputs in memory."""
    stack: Shape = ()
    """The axes along which the weight is broadcast. Calls that differ in them share no plan."""


class Signature:
    """The inputs and parameters of a call, and the problem that follows from them.

    Unless a subclass says otherwise, the inputs are the problem's operands. A field that is the
    size of an input's axis, or its whole shape, is read from that input. Any other is a parameter.
    """

    def __init__(self, operation: "Operation[Any]") -> None:
        self._operation = operation

    @functools.cached_property
    def inputs(self) -> tuple[Operand, ...]:
        """Those of a typical call, for their names, ranks and dtypes."""
        operands: tuple[Operand, ...] = self._operation.example.operands
        return operands

    @functools.cached_property
    def output(self) -> Operand:
        result: Operand = self._operation.example.result
        return result

    @functools.cached_property
    def weight(self) -> str | None:
        """The name of the input that may be stored beforehand, alone or with the bias."""
        return weight_name(self._operation.with_weight(self._operation.example))

    @functools.cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """The problem's constructor checks their values, so only scalars are given a type here."""
        parameters = {}
        for name, kind in self._operation.fields.items():
            if name != "dtype" and name not in self.shape_fields:
                default = self._operation.defaults.get(name)
                is_scalar = kind in (int, bool, float, str) and default is not None
                parameters[name] = Parameter(kind if is_scalar else Any, default)
        return parameters

    @functools.cached_property
    def shape_fields(self) -> Mapping[str, tuple[str, int | slice]]:
        """The input and the axes from which a field is read. They are found by looking for the
        sizes that follow the field, as it varies over the operation's cases."""
        axes: list[tuple[str, int | slice]] = [
            (operand.name, axis)
            for operand in self.inputs
            if not operand.optional
            for axis in (*range(len(operand.shape)), slice(None))
        ]
        shapes = [{o.name: o.shape for o in problem.operands} for problem in self._samples]
        found = {}
        for name in self._operation.fields:
            values = [getattr(problem, name) for problem in self._samples]
            if len(set(values)) > 1 and not isinstance(values[0], bool):
                for source, axis in axes:
                    if values == [_sizes(each[source], axis) for each in shapes]:
                        found[name] = source, axis
                        break
        return found

    @functools.cached_property
    def _samples(self) -> list[Problem]:
        """The cases, and the example with each size doubled: few cases might agree by chance."""
        example = self._operation.example
        samples = [example, *self._operation.cases.values()]
        for name, kind in self._operation.fields.items():
            if kind is int:
                with contextlib.suppress(ProblemError):
                    doubled = {name: 2 * getattr(example, name) or 1}
                    samples.append(dataclasses.replace(example, **doubled))
        return samples

    @functools.cached_property
    def _differently_typed(self) -> Collection[str]:
        """The operands that need not have the problem's dtype, such as a bias in a wider one."""
        return {o.name for case in self._samples for o in case.operands if o.dtype != case.dtype}

    def common_dtype(self, dtypes: Mapping[str, str]) -> str:
        """The problem's, from those of the inputs by name."""
        alike = [pair for pair in dtypes.items() if pair[0] not in self._differently_typed]
        first, dtype = alike[0] if alike else ("", "float32")
        for name, other in alike:
            if other != dtype:
                rule = f"cannot use {name}, which is {other}, with {first} in {dtype}"
                raise InputError(rule, name)
        return dtype

    def check_names(self, names: Collection[str]) -> None:
        op = self._operation.name
        required = [operand.name for operand in self.inputs if not operand.optional]
        optional = [operand.name for operand in self.inputs if operand.optional]
        rule = f"its inputs are {', '.join(required)}"
        if optional:
            rule += f" and, optionally, {' and '.join(optional)}"
        for name in names:
            if name not in (*required, *optional):
                raise InputError(f"cannot run {op} with input {name}: {rule}", name)
        for name in required:
            if name not in names:
                raise InputError(f"cannot run {op} without input {name}: {rule}", name)

    def arrange(self, call: Call) -> ArrangedProblem:
        """For a call whose names have passed `check_names`. Raises InputError or ProblemError."""
        operation, fields = self._operation, dict(call.parameters)
        for name, value in fields.items():
            if value is None and name not in operation.defaults:
                raise InputError(f"cannot run {operation.name} without parameter {name}", name)
        for name, (source, axis) in self.shape_fields.items():
            fields[name] = _sizes(call.shapes[source], axis)
            if fields[name] is None:
                raise self._misshapen(call, source, f"it needs an axis {axis}, for {name}")
        if "dtype" in operation.fields:
            fields["dtype"] = call.dtype
        problem = operation.problem_class(**fields)
        for operand in problem.operands:
            if call.shapes.get(operand.name, operand.shape) != operand.shape:
                raise self._misshapen(call, operand.name, f"it must be {list(operand.shape)}")
        return ArrangedProblem(operation.with_weight(problem) if call.holds_weight else problem)

    def _misshapen(self, call: Call, name: str, rule: str) -> InputError:
        given = f"{name} of shape {list(call.shapes[name])}"
        return InputError(f"cannot run {self._operation.name} with {given}: {rule}", name)


def weight_name(problem: Problem) -> str | None:
    """Of the operand that a plan holds beside the bias, if there is one."""
    return next((o.name for o in problem.operands if o.constant and o.name != "bias"), None)


def check_bias(call: Call, width: int) -> None:
    if (shape := call.shapes.get("bias", (width,))) != (width,):
        raise InputError(f"cannot add a bias of shape {list(shape)}: it must be [{width}]", "bias")


def _sizes(shape: Shape, axis: int | slice) -> int | Shape | None:
    """None if the shape has no such axis."""
    return shape[axis] if isinstance(axis, slice) or axis < len(shape) else None
