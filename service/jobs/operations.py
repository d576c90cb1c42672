"""The protocol's two models: the problem that a request poses, known from its shapes alone."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ...kernels.errors import OperandError
from ...kernels.operations import Conv2d, Matmul
from ...kernels.operations.matmul.broadcasting import broadcast
from ...kernels.problems import Problem, Shape
from ..http.messages import Conv2dParameters
from ..http.refusals import Refusal

Values = NDArray[Any]
Arrange = Callable[[Values], Values]


@dataclass(frozen=True)
class ArrangedProblem:
    problem: Problem
    operands: Mapping[str, Arrange]
    """How each input of a call becomes what the plan takes."""
    weight: tuple[str, Arrange] | None
    result: Arrange
    copies: Mapping[str, Shape]
    """The shapes to which broadcasting expands inputs in memory."""
    stack: Shape = ()
    """The leading axes of a product, along which its weight is broadcast."""


def conv2d(shapes: Mapping[str, Shape], dtype: str, given: Conv2dParameters) -> ArrangedProblem:
    _check_names("conv2d", shapes, "x", "weight")
    last = given.channels_last and len(shapes["x"]) == 4
    inward, outward = ((0, 3, 1, 2), (0, 2, 3, 1)) if last else ((0, 1, 2, 3), (0, 1, 2, 3))
    problem = Conv2d(
        [shapes["x"][axis] for axis in inward] if last else shapes["x"],
        shapes["weight"],
        (_first(given.stride_h, given.stride), _first(given.stride_w, given.stride)),
        _padding(given),
        (_first(given.dilation_h, given.dilation), _first(given.dilation_w, given.dilation)),
        given.groups,
        dtype,
        _first(given.layout, "nhwc" if last else "nchw"),
        max_pool=given.max_pool,
    )
    _check_bias(shapes, problem.weight[0])
    operands = {"x": lambda x: x.transpose(inward)}
    return ArrangedProblem(
        problem, operands, ("weight", np.asarray), lambda y: y.transpose(outward), {}
    )


def matmul(shapes: Mapping[str, Shape], dtype: str, holds_b: bool, fold: bool) -> ArrangedProblem:
    """Shapes broadcast as in `numpy.matmul`. With `fold`, a batch sharing `b` is one product."""
    _check_names("matmul", shapes, "a", "b")
    try:
        product = broadcast(tuple(shapes["a"]), tuple(shapes["b"]))
    except OperandError as error:
        _reject(str(error), "b" if shapes["a"] else "a")
    if fold and product.shares_b:
        product = product.folded()
    (m, n, k, stack, left, right, shape), batch = product, product.batch
    _check_bias(shapes, n)
    copies = {}

    def stacked(name: str, own: Shape) -> Arrange:
        count, size = math.prod(own[:-2]), own[-2:]
        if count in (1, batch):
            return lambda array: array.reshape(count, *size)
        copies[name] = (batch, *size)
        return lambda array: np.broadcast_to(array, (*stack, *size)).reshape(batch, *size)

    operands = {"a": stacked("a", left), "b": stacked("b", right)}
    weight = ("b", operands.pop("b")) if holds_b else None
    problem = Matmul(m, n, k, batch, dtype=dtype, constant_b=holds_b)
    return ArrangedProblem(problem, operands, weight, lambda y: y.reshape(shape), copies, stack)


def _padding(given: Conv2dParameters) -> Any:
    sides = (given.pad_h, given.pad_bottom, given.pad_w, given.pad_right)
    if isinstance(given.padding, str):
        if any(side is not None for side in sides):
            _reject(f"cannot run conv2d with padding={given.padding} and pad_* as well", "padding")
        return given.padding
    top, left = (_first(side, given.padding or 0) for side in (given.pad_h, given.pad_w))
    return (top, _first(given.pad_bottom, top)), (left, _first(given.pad_right, left))


def _check_names(op: str, shapes: Mapping[str, Shape], first: str, second: str) -> None:
    rule = f"its inputs are {first}, {second} and, optionally, bias"
    for name in shapes:
        if name not in (first, second, "bias"):
            _reject(f"cannot run {op} with input {name}: {rule}", name)
    for name in (first, second):
        if name not in shapes:
            _reject(f"cannot run {op} without input {name}: {rule}", name)


def _check_bias(shapes: Mapping[str, Shape], width: int) -> None:
    if shapes.get("bias", (width,)) != (width,):
        _reject(f"cannot add a bias of shape {list(shapes['bias'])}: it must be [{width}]", "bias")


def _first(value: Any, default: Any) -> Any:
    return default if value is None else value


def _reject(message: str, field: str) -> NoReturn:
    raise Refusal(422, message, field)
