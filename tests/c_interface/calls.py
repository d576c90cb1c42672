"""Calls the installed C library with Python's problems and NumPy's arrays."""

import ctypes
import weakref
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from c_interface import abi
from cases import random_operand

from kernelpick import _native

PACKAGE = Path(_native.__file__).parent
LIBRARY = PACKAGE / "lib/libkernelpick.so"
lib = abi.load(LIBRARY)


class Failure(Exception):
    """Its text is the status's name, and then the message."""


def check(status):
    if status:
        raise Failure(f"{abi.STATUSES[status]}: {lib.kp_last_error().decode()}")


class Handle:
    def __init__(self, kind, create, *arguments):
        self._as_parameter_ = handle = c_void_p(1)
        status = create(*arguments, byref(handle))
        assert bool(status) == (not handle)
        check(status)
        self.destroy = weakref.finalize(self, getattr(lib, f"kp_{kind}_destroy"), handle)


def context(**options):
    return Handle("context", lib.kp_context_create, byref(abi.ContextOptions(**options)))


def warnings(where):
    found = []
    while text := lib.kp_context_warning(where, len(found)):
        found.append(text.decode())
    return found


def fields_of(problem, **changes):
    words = {"dtype": abi.DTYPES, "layout": abi.LAYOUTS, "between": abi.ACTIVATIONS}
    fields = {name: getattr(problem, name) for name in problem.to_dict() if name != "op"}
    numbers = {name: words[name].index(fields[name]) for name in words if name in fields}
    return abi.STRUCTS[problem.op](**fields | numbers | changes)


def problem_of(problem, **changes):
    create = getattr(lib, f"kp_problem_{problem.op}")
    return Handle("problem", create, byref(fields_of(problem, **changes)))


def select(where, problem, **limits):
    choice = abi.Choice()
    check(lib.kp_select(where, problem_of(problem), byref(abi.Limits(**limits)), byref(choice)))
    return choice


def rank(where, problem, capacity=200, **limits):
    choices, count = (abi.Choice * capacity)(abi.Choice()), c_size_t()
    question = where, problem_of(problem), byref(abi.Limits(**limits))
    check(lib.kp_rank(*question, choices, capacity, byref(count)))
    return choices[: count.value]


def tensor(array, strided=True):
    if array is None:
        return abi.Tensor()
    axes = zip(array.shape, array.strides, strict=True)
    numbers = (step // array.itemsize if size > 1 else 0 for size, step in axes)
    steps = (ctypes.c_int64 * array.ndim)(*numbers)
    strides = ctypes.cast(steps, c_void_p) if strided else None
    made = abi.Tensor(array.ctypes.data if array.size else None, strides)
    made.kept = array, steps
    return made


class Plan(Handle):
    def __init__(self, where, problem, weight=None, bias=None, activation=None, **options):
        self.problem, self.strided = problem, options.pop("strided", True)
        kernel, held = options.pop("kernel", None), tensor(weight, self.strided)
        limits = abi.Limits(**options)
        given = abi.PlanOptions(
            activation=abi.ACTIVATIONS.index(activation),
            weight=held,
            bias=tensor(bias).data,
            kernel=kernel and kernel.encode(),
            limits=ctypes.addressof(limits),
        )
        super().__init__("plan", lib.kp_plan_create, where, problem_of(problem), byref(given))
        self.kernel = lib.kp_plan_kernel(self).decode()
        self.scratch_bytes = lib.kp_plan_scratch_bytes(self)

    def __call__(self, *inputs, out=None, scratch=None):
        if out is None:
            out = random_operand(np.random.default_rng(1), self.problem.result)
        tensors = [tensor(array, self.strided) for array in inputs]
        listed = (abi.Tensor * len(inputs))(*tensors)
        room = (None, 0) if scratch is None else (scratch.ctypes.data, scratch.nbytes)
        check(lib.kp_plan_run(self, listed, len(inputs), tensor(out).data, *room))
        return out
