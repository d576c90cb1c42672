"""What cannot be used gets a status and a message that names the cause."""

import ctypes
import dataclasses
import math
import threading
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest
from c_interface import abi, calls
from c_interface.calls import Failure, Plan, lib

import kernelpick as kp

HERE = calls.context(threads=1, bundle=b"")
CONV = kp.Conv2d((1, 4, 8, 8), (4, 4, 3, 3), padding=1)
PRODUCT = kp.Matmul(4, 4, 4)
ATTENTION = kp.Attention((1, 1, 4, 4), (1, 1, 4, 4))
X, WEIGHT, MATRIX = (np.ones(shape, "f") for shape in (CONV.input, CONV.weight, (1, 4, 4)))


@pytest.mark.parametrize(
    ("problem", "changes"),
    [
        (CONV, {"groups": 3}),
        (CONV, {"stride": (0, 1)}),
        (CONV, {"input": (1, 4, 2**31, 8)}),
        (CONV, {"padding": ((0, -1), (0, 0))}),
        (CONV, {"max_pool": 2}),
        (PRODUCT, {"m": -(2**63)}),
        (PRODUCT, {"m": 2**30, "n": 2**30}),
        (ATTENTION, {"scale": math.inf}),
        (ATTENTION, {"key": (1, 1, 4, 5)}),
    ],
)
def test_a_bad_field_gets_pythons_message(problem, changes):
    with pytest.raises(kp.ProblemError) as expected:
        dataclasses.replace(problem, **changes)
    with pytest.raises(Failure) as found:
        calls.problem_of(problem, **changes)
    assert str(found.value) == f"INVALID_PROBLEM: {expected.value}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": -1}, "INVALID_PROBLEM: .* dtype=-1: dtype must be one of float32"),
        ({"layout": 1}, "INVALID_PROBLEM: .* layout='nhwc': layout must be one of bhld"),
        ({"reserved": 1}, "INVALID_ARGUMENT: .* reserved must be 0"),
        ({"size": 0}, "INVALID_ARGUMENT: cannot use a kp_attention with size=0"),
        ({"size": 2**32 - 8}, "INVALID_ARGUMENT: .* size=4294967288"),
    ],
)
def test_bad_constants_and_sizes(changes, message):
    with pytest.raises(Failure, match=message):
        calls.problem_of(ATTENTION, **changes)


def test_a_later_headers_structs_work_unless_they_set_a_new_field():
    class Later(ctypes.Structure):
        _fields_ = (("limits", abi.Limits), ("new", ctypes.c_int64))

    class LaterChoice(ctypes.Structure):
        _fields_ = (("choice", abi.Choice), ("new", ctypes.c_int64))

    limits, count = Later(abi.Limits(size=ctypes.sizeof(Later))), c_size_t()
    choices = (LaterChoice * 2)(*[(abi.Choice(size=ctypes.sizeof(LaterChoice)), 7)] * 2)
    arguments = HERE, calls.problem_of(CONV), byref(limits), choices, 2, byref(count)
    calls.check(lib.kp_rank(*arguments))
    expected = [(choice.kernel, 0) for choice in calls.rank(HERE, CONV, 2)]
    assert [(each.choice.kernel, each.new) for each in choices] == expected
    limits.new = 1
    with pytest.raises(Failure, match="newer than this library"):
        calls.check(lib.kp_rank(*arguments))
    assert count.value == 0


def test_each_null_is_refused():
    problem, plan, place = calls.problem_of(PRODUCT), Plan(HERE, PRODUCT), c_void_p()
    inputs, out = (abi.Tensor * 2)(*[calls.tensor(MATRIX, False)] * 2), MATRIX.copy()
    # Those that may be NULL already are.
    valid = {
        "kp_context_create": (None, byref(place)),
        "kp_problem_matmul": (byref(calls.fields_of(PRODUCT)), byref(place)),
        "kp_select": (HERE, problem, None, byref(abi.Choice())),
        "kp_rank": (HERE, problem, None, byref(abi.Choice()), 1, byref(c_size_t())),
        "kp_plan_create": (HERE, problem, None, byref(place)),
        "kp_plan_run": (plan, inputs, 2, out.ctypes.data, None, 0),
    }
    for name, arguments in valid.items():
        function = getattr(lib, name)
        calls.check(function(*arguments))
        for i in (i for i, argument in enumerate(arguments) if argument):
            nothing = 0 if function.argtypes[i] is c_size_t else None
            with pytest.raises(Failure, match="INVALID_ARGUMENT"):
                calls.check(function(*arguments[:i], nothing, *arguments[i + 1 :]))


def test_functions_without_a_status_take_null():
    for name, (result, *arguments) in abi.FUNCTIONS.items():
        if result != "int32_t" and arguments:
            assert not getattr(lib, name)(*(0 if each == "size_t" else None for each in arguments))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": -1}, "INVALID_ARGUMENT: cannot use -1 threads"),
        ({"threads": 1025}, "INVALID_ARGUMENT: cannot use 1025 threads"),
        ({"pool": 8}, "INVALID_ARGUMENT: .* without its parallel_for"),
        ({"bundle": b"no such file"}, "INVALID_BUNDLE: .*no such file"),
        ({"bundle": __file__.encode()}, "INVALID_BUNDLE: .*test_refusals"),
    ],
)
def test_bad_context_options(options, message):
    with pytest.raises(Failure, match=message):
        calls.context(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": -1}, "INVALID_ARGUMENT: .* max_error=-1"),
        ({"max_workspace": math.nan}, "INVALID_ARGUMENT: .* max_workspace=nan"),
        ({"exact": 2}, "INVALID_ARGUMENT: .* exact=2"),
        ({"max_error": 0}, r"NO_KERNEL: .* ruled out \(cpu[\w.]+: its error"),
        ({"kernel": "cpu.nothing"}, "NO_KERNEL: .* has no kernel of that name"),
        ({"kernel": "cpu.gemm.packed"}, "NO_KERNEL: .* it computes matmul"),
        ({"kernel": "cpu.vendor.onednn"}, 'NO_KERNEL: .*"vendor": false'),
        ({"kernel": "cuda.direct"}, "NO_KERNEL: .* GPU"),
        ({"weight": None}, "INVALID_ARGUMENT: weight is required"),
        ({"weight": WEIGHT[::-1]}, r"INVALID_ARGUMENT: .* \(-36, 9, 3, 1\): none may be negative"),
    ],
)
def test_bad_plan_options(options, message):
    with pytest.raises(Failure, match=message):
        Plan(HERE, CONV, **{"weight": WEIGHT} | options)


@pytest.mark.parametrize("options", [{"weight": X}, {"bias": X}, {"activation": "relu"}])
def test_a_constant_that_the_problem_lacks_is_not_ignored(options):
    with pytest.raises(Failure, match=f"{next(iter(options))}: the problem has none"):
        Plan(HERE, ATTENTION, **options)


def test_an_activation_must_be_a_constant():
    options = abi.PlanOptions(activation=6)
    with pytest.raises(Failure, match="activation=6"):
        calls.Handle("plan", lib.kp_plan_create, HERE, calls.problem_of(PRODUCT), byref(options))


def test_bad_runs_write_nothing():
    conv, product, attention = Plan(HERE, CONV, WEIGHT), Plan(HERE, PRODUCT), Plan(HERE, ATTENTION)
    pooled = Plan(HERE, dataclasses.replace(CONV, max_pool=True), WEIGHT)
    out, room, q = np.zeros_like(X), np.zeros(conv.scratch_bytes, np.uint8), MATRIX[None]
    misaligned = np.frombuffer(bytes(X.nbytes + 1), "f", offset=1).reshape(X.shape)
    repeated = np.broadcast_to(MATRIX[:, :1], MATRIX.shape)
    for plan, inputs, scratch, message in [
        (conv, [None], None, "x is required"),
        (conv, [misaligned], None, "x's address must be a multiple of 4"),
        (conv, [X.swapaxes(2, 3)], None, r"dense .* as with \(0, 64, 8, 1\)"),
        (conv, [X, out], None, "residual must overlap neither"),
        (conv, [X], room[1:], f"this plan needs {room.size}"),
        (conv, [room[: X.nbytes].view("f").reshape(X.shape)], room, "x must overlap neither"),
        (pooled, [X, X], None, "2 inputs: this plan takes only x"),
        (product, [MATRIX], None, "b is required"),
        (product, [MATRIX, repeated], None, "that of axis 1 at least 4"),
        (attention, [q, q.swapaxes(2, 3), q], None, "the stride of axis 3 must be 1"),
        (attention, [q, q, q, q], None, "takes only q, k, v"),
    ]:
        with pytest.raises(Failure, match=f"INVALID_ARGUMENT: .*{message}"):
            plan(*inputs, out=out, scratch=scratch)
    assert not out.any()


def test_a_weight_that_no_memory_holds_gives_a_status():
    problem = kp.Conv2d((1, 2**24, 1, 1), (2**24, 2**24, 1, 1))
    with pytest.raises(Failure, match="OUT_OF_MEMORY"):
        Plan(HERE, problem, np.broadcast_to(np.float32(1), problem.weight), max_error=math.inf)


def test_each_thread_has_its_own_message():
    lib.kp_problem_matmul(None, None)
    own, other = lib.kp_last_error(), threading.Thread(target=lib.kp_select, args=[None] * 4)
    other.start()
    other.join()
    assert lib.kp_last_error() == own == b"the place for the new handle must not be NULL"
