"""A convolution's call. The protocol's parameters are scalars, so each axis and side has one."""

import functools
from collections.abc import Mapping
from typing import Any

from ...problems import Operand
from ..signature import ArrangedProblem, Call, InputError, Parameter, Signature, check_bias
from .problem import Conv2d

_SIDES = ("pad_h", "pad_w", "pad_bottom", "pad_right")
_UNSET = Parameter(int | None)
_PARAMETERS = {
    "stride": Parameter(int, 1),
    "stride_h": _UNSET,
    "stride_w": _UNSET,
    "padding": Parameter(int | str | None),
    **dict.fromkeys(_SIDES, _UNSET),
    "dilation": Parameter(int, 1),
    "dilation_h": _UNSET,
    "dilation_w": _UNSET,
    "groups": Parameter(int, 1),
    "max_pool": Parameter(bool, False),
    "channels_last": Parameter(bool, False),
    "layout": Parameter(str | None),
}


class Conv2dSignature(Signature):
    parameters = _PARAMETERS

    @functools.cached_property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(each for each in self._operation.example.operands if each.name != "residual")

    def arrange(self, call: Call) -> ArrangedProblem:
        given, x = call.parameters, call.shapes["x"]
        last = given["channels_last"] and len(x) == 4
        problem = Conv2d(
            (x[0], x[3], x[1], x[2]) if last else x,
            call.shapes["weight"],
            _by_axis(given, "stride"),
            _padding(given),
            _by_axis(given, "dilation"),
            given["groups"],
            call.dtype,
            _first(given["layout"], "nhwc" if last else "nchw"),
            max_pool=given["max_pool"],
        )
        check_bias(call, problem.weight[0])
        if not last:
            return ArrangedProblem(problem)
        inputs = {"x": lambda x: x.transpose(0, 3, 1, 2)}
        return ArrangedProblem(problem, inputs, lambda y: y.transpose(0, 2, 3, 1))


def _by_axis(given: Mapping[str, Any], name: str) -> tuple[int, int]:
    return _first(given[f"{name}_h"], given[name]), _first(given[f"{name}_w"], given[name])


def _padding(given: Mapping[str, Any]) -> Any:
    padding = given["padding"]
    if isinstance(padding, str):
        if any(given[side] is not None for side in _SIDES):
            message = f"cannot run conv2d with padding={padding} and pad_* as well"
            raise InputError(message, "padding")
        return padding
    top, left = (_first(given[side], padding or 0) for side in ("pad_h", "pad_w"))
    return (top, _first(given["pad_bottom"], top)), (left, _first(given["pad_right"], left))


def _first(value: Any, default: Any) -> Any:
    return default if value is None else value
