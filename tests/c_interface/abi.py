"""Version 1 of the C interface, as programs that were built against it call it.

Nothing here is read from the header, and nothing here may change: later versions only add.
"""

import ctypes
from ctypes import c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint32, c_void_p

UNSET = -1e308
STATUSES = ("OK", "INVALID_ARGUMENT", "INVALID_PROBLEM", "NO_KERNEL", "INVALID_BUNDLE")
STATUSES += ("OUT_OF_MEMORY", "INTERNAL_ERROR")
DTYPES = ("float32", "float64", "float16", "bfloat16")
LAYOUTS = ("nchw", "nhwc", "ncdhw", "ndhwc", "bhld", "blhd")
ACTIVATIONS = (None, "relu", "relu6", "silu", "gelu", "hardswish")
SOURCES = ("pinned", "measured", "model", "heuristic")

TASK = ctypes.CFUNCTYPE(None, c_void_p, c_int32)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, c_void_p, c_int32, TASK, c_void_p)


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("strides", c_void_p))


STRUCTS = {}


def struct(name, defaults, **fields):
    """`defaults` are the fields that its KP_..._INIT does not leave zero."""

    class Struct(ctypes.Structure):
        _fields_ = (("size", c_uint32), *fields.items())

        def __init__(self, **given):
            super().__init__(**{"size": ctypes.sizeof(self)} | defaults | given)

    STRUCTS[name] = Struct
    return Struct


four, pair = c_int64 * 4, c_int64 * 2
five, three = c_int64 * 5, c_int64 * 3
plain = {"stride": (1, 1), "dilation": (1, 1), "groups": 1}

# fmt: off
ContextOptions = struct(
    "context_options", {}, threads=c_int32, bundle=c_char_p, parallel_for=PARALLEL_FOR,
    pool=c_void_p)
struct(
    "conv2d", plain, dtype=c_int32, input=four, weight=four, stride=pair, padding=pair * 2,
    dilation=pair, groups=c_int64, layout=c_int32, max_pool=c_int32)
struct(
    "conv3d", {"stride": (1, 1, 1), "dilation": (1, 1, 1), "groups": 1, "layout": 2},
    dtype=c_int32, input=five, weight=five, stride=three, padding=pair * 3, dilation=three,
    groups=c_int64, layout=c_int32, reserved=c_int32)
struct(
    "conv_transpose2d", plain, dtype=c_int32, input=four, weight=four, stride=pair,
    padding=pair * 2, output_padding=pair, dilation=pair, groups=c_int64, layout=c_int32,
    reserved=c_int32)
struct(
    "matmul", {"batch": 1}, dtype=c_int32, m=c_int64, n=c_int64, k=c_int64, batch=c_int64,
    trans_a=c_int32, trans_b=c_int32, constant_b=c_int32, reserved=c_int32)
struct(
    "attention", {"scale": UNSET, "layout": 4}, dtype=c_int32, query=four, key=four, value=four,
    scale=c_double, mask=c_int32, causal=c_int32, layout=c_int32, reserved=c_int32)
struct(
    "mobile_block", {"window": 3, "stride": 1, "padding": (1, 1), "between": 2}, dtype=c_int32,
    input=four, expanded=c_int64, projected=c_int64, window=c_int64, stride=c_int64, padding=pair,
    between=c_int32, reserved=c_int32)
Limits = struct(
    "limits", {"max_error": UNSET, "max_workspace": UNSET}, exact=c_int32, max_error=c_double,
    max_workspace=c_double)
Choice = struct(
    "choice", {"predicted_ms": UNSET, "confidence": UNSET}, source=c_int32, kernel=c_char_p,
    predicted_ms=c_double, confidence=c_double, borrowed_from=c_char_p,
    out_of_distribution=c_int32, reserved=c_int32)
PlanOptions = struct(
    "plan_options", {}, activation=c_int32, weight=Tensor, bias=c_void_p, kernel=c_char_p,
    limits=c_void_p)

OPERATIONS = ("conv2d", "conv3d", "conv_transpose2d", "matmul", "attention", "mobile_block")
QUESTION = ("const kp_context*", "const kp_problem*")
# The result's type, and then the arguments'.
FUNCTIONS = {
    "kp_last_error": ("const char*",),
    "kp_version": ("const char*",),
    "kp_context_create": ("int32_t", "const kp_context_options*", "kp_context**"),
    "kp_context_destroy": ("void", "kp_context*"),
    "kp_context_device": ("const char*", "const kp_context*"),
    "kp_context_warning": ("const char*", "const kp_context*", "size_t"),
    **{f"kp_problem_{op}": ("int32_t", f"const kp_{op}*", "kp_problem**") for op in OPERATIONS},
    "kp_problem_destroy": ("void", "kp_problem*"),
    "kp_problem_output_shape": ("const int64_t*", "const kp_problem*", "size_t*"),
    "kp_problem_output_bytes": ("size_t", "const kp_problem*"),
    "kp_select": ("int32_t", *QUESTION, "const kp_limits*", "kp_choice*"),
    "kp_rank": ("int32_t", *QUESTION, "const kp_limits*", "kp_choice*", "size_t", "size_t*"),
    "kp_plan_create": ("int32_t", *QUESTION, "const kp_plan_options*", "kp_plan**"),
    "kp_plan_destroy": ("void", "kp_plan*"),
    "kp_plan_kernel": ("const char*", "const kp_plan*"),
    "kp_plan_scratch_bytes": ("size_t", "const kp_plan*"),
    "kp_plan_run": (
        "int32_t", "const kp_plan*", "const kp_tensor*", "size_t", "void*", "void*", "size_t"),
}
# fmt: on


def load(path):
    library = ctypes.CDLL(str(path))
    types = {"void": None, "int32_t": c_int32, "size_t": c_size_t, "const char*": c_char_p}
    types["const int64_t*"] = ctypes.POINTER(c_int64)
    for name, signature in FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, *function.argtypes = (types.get(each, c_void_p) for each in signature)
    return library
