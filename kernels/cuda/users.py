"""Runs a user's own kernel on CuPy arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..errors import OperandError
from ..kernel import Array, Constants, Runner
from ..operations import OPERATIONS
from ..problems import Problem
from . import interop
from .arrays import GpuArray
from .elementwise import copy, dense_copy, epilogue_of, finish
from .snapshots import on_any_stream


def runner(
    name: str, prepare: Callable[..., Any], problem: Problem, constants: Constants
) -> Runner:
    """`prepare` is as `register_kernel` takes it. The epilogue stays on the GPU."""
    weight, bias = (
        None if c is None else dense_copy(c) for c in (constants.weight, constants.bias)
    )
    constants = dataclasses.replace(constants, weight=None, bias=bias)
    inputs, axis = problem.runner_inputs, OPERATIONS[problem.op].bias_axis
    held = {each.name: weight.broadcast(each.shape) for each in inputs if each.constant and weight}
    has_weight = any(operand.name == "weight" for operand in problem.operands)
    compute = prepare(problem, _exposed(weight)) if has_weight else prepare(problem)

    def run(*arrays: Array) -> Array:
        *given, result = arrays
        named = {each.name: array for each, array in zip(inputs, given, strict=True)} | held
        residual = named.pop("residual", None)
        made = interop.borrow(compute(*map(_exposed, named.values())), f"result of {name}")
        if (made.shape, made.dtype) != (result.shape, result.dtype):
            found, wanted = (f"{array.dtype} of shape {array.shape}" for array in (made, result))
            raise OperandError(f"cannot run {name}: it returned {found}, not {wanted}")
        copy(result, made)
        finish(result, result, epilogue_of(constants, residual), axis)
        return result

    return run if weight is None and bias is None else on_any_stream(run)


def _exposed(array: GpuArray | None) -> Any:
    return None if array is None else interop.as_cupy(array, array.dtype)
