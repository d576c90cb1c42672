"""The table of operations. Each folder here holds all that is particular to one of them."""

from collections.abc import Iterator, Mapping
from typing import Any

from .. import registry
from ..devices import Device
from ..errors import ProblemError
from ..fields import Fields
from ..kernel import Kernel
from ..plans import Plan, Shared
from ..problems import Problem
from .attention import AttentionOperation
from .attention.problem import Attention
from .conv2d import Conv2dOperation
from .conv2d.problem import Conv2d
from .conv3d import Conv3dOperation
from .conv3d.problem import Conv3d
from .conv_transpose2d import ConvTranspose2dOperation
from .conv_transpose2d.problem import ConvTranspose2d
from .matmul import MatmulOperation
from .matmul.problem import Matmul
from .mobile_block import MobileBlockOperation
from .operation import Operation

__all__ = [
    "OPERATIONS",
    "Attention",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "Matmul",
    "Operation",
    "checked_problem",
    "make_plan",
    "problem_from_dict",
    "register_operation",
]

_READER = Fields("read a problem")
_registered: dict[str, Operation[Any]] = {}


class _Table(Mapping[str, Operation[Any]]):
    """The operations by name. Installed packages may add some, and are loaded when it matters."""

    def __getitem__(self, name: str) -> Operation[Any]:
        if name not in _registered:
            registry.load_entry_points()
        return _registered[name]

    def __iter__(self) -> Iterator[str]:
        registry.load_entry_points()
        return iter(_registered)

    def __len__(self) -> int:
        registry.load_entry_points()
        return len(_registered)


OPERATIONS: Mapping[str, Operation[Any]] = _Table()


def register_operation(operation: Operation[Any]) -> None:
    if operation.name in _registered:
        raise ProblemError(f"cannot register {operation.name}: an operation has that name", "op")
    _registered[operation.name] = operation
    for observer in registry.observers:
        observer()


def problem_from_dict(description: Mapping[str, Any]) -> Problem:
    """The inverse of a problem's `to_dict`. Fields with a default may be left out."""
    if not isinstance(description, (dict, Mapping)):
        _READER.reject("problem", description, "a problem is an object with an op and its fields")
    arguments = dict(description)
    op = arguments.pop("op", None)
    if type(op) is not str or op not in _registered:
        op = _READER.one_of("op", op, OPERATIONS)
    try:
        problem: Problem = _registered[op].problem_class(**arguments)
    except TypeError:
        _check_names(_registered[op], arguments)
        raise
    return problem


def _check_names(operation: Operation[Any], arguments: Mapping[str, Any]) -> None:
    """Says which field is unknown or missing, once the constructor has refused the arguments."""
    op, fields = operation.name, operation.fields
    for field, value in arguments.items():
        if field not in fields:
            _READER.reject(field, value, f"the fields of {op} are {', '.join(fields)}")
    for field in fields:
        if field not in arguments and field not in operation.defaults:
            raise ProblemError(f"cannot read a {op} problem: {field} is required", field)


def checked_problem(action: str, problem: object) -> Problem:
    """What a caller gave as a problem, if it is one."""
    if not isinstance(problem, Problem) or getattr(problem, "op", None) not in OPERATIONS:
        classes = " or ".join(f"a {each.problem_class.__name__}" for each in OPERATIONS.values())
        Fields(action).reject("problem", problem, f"problem must be {classes}")
    return problem


def make_plan(
    kernel: Kernel[Any],
    problem: Problem,
    device: Device,
    weight: Any = None,
    bias: Any = None,
    activation: str | None = None,
    shared: Shared = None,
) -> Plan:
    """Prepares a kernel that does not decline the problem.

    Plans that are given one `shared` mapping transform their weights once. They must have the same
    weight, bias, dtype, stride and groups, and may differ in all else.
    """
    plan_class = OPERATIONS[problem.op].plan_class
    return plan_class(kernel, problem, device, weight, bias, activation, shared)


register_operation(Conv2dOperation())
register_operation(MatmulOperation())
register_operation(AttentionOperation())
register_operation(Conv3dOperation())
register_operation(MobileBlockOperation())
register_operation(ConvTranspose2dOperation())
