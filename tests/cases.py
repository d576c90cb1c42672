"""Problems that every kernel must get right, and the comparison with float64."""

import dataclasses

import numpy as np

from kernelpick.kernels import dtypes, registry
from kernelpick.kernels.operations import OPERATIONS, make_plan
from kernelpick.kernels.operations.operation import widened
from kernelpick.kernels.problems import Operand
from kernelpick.kernels.strides import has_strides, strides_of

# Each operation's folder holds its own.
CONVOLUTIONS, PRODUCTS = (OPERATIONS[op].cases for op in ("conv2d", "matmul"))


def layouts(problem):
    """The problem in each layout that it can have."""
    schema = OPERATIONS[problem.op].schema()["properties"]
    names = schema["layout"]["enum"] if "layout" in schema else ()
    return [dataclasses.replace(problem, layout=name) for name in names] or [problem]


def in_dtype_of(kernel, problem):
    """The problem, with another dtype if the kernel does not take its own."""
    if problem.dtype in kernel.dtypes:
        return problem
    return dataclasses.replace(problem, dtype=kernel.dtypes[0])


def random_operand(rng, operand):
    order = operand.order or range(len(operand.shape))
    values = rng.standard_normal([operand.shape[axis] for axis in order])
    return dtypes.narrow(values, operand.dtype).transpose(np.argsort(order))


def random_array(rng, shape, dtype):
    return random_operand(rng, Operand("any", shape, dtype))


def random_operands(rng, problem, options=()):
    """By name: the required operands, and the optional ones among `options`."""
    used = (each for each in problem.operands if not each.optional or each.name in options)
    return {operand.name: random_operand(rng, operand) for operand in used}


def planned(kernel, problem, device, arrays, activation=None):
    """A plan that holds the constant ones of `arrays`, and the others by name."""
    given = dict(arrays)
    bias = given.pop("bias", None)
    held = [given.pop(o.name) for o in problem.operands if o.constant and o.name in given]
    return make_plan(kernel, problem, device, held[0] if held else None, bias, activation), given


def assert_right(result, kernel, problem, arrays, activation=None):
    operation = OPERATIONS[problem.op]
    expected = operation.reference(problem, widened(arrays), activation)
    tail = 15 if kernel.exact else 40  # Winograd's error gathers in the corners of its tiles.
    error = kernel.error(problem)
    is_one_sum = problem.op not in ("attention", "mobile_block")
    if kernel.exact and kernel.backend == "cpu" and not kernel.counterpart and is_one_sum:
        # Its bound also covers equal terms, whose error is far larger than random ones'.
        varied = dtypes.varied_sum_error(problem.dtype, problem.depth)
        error = min(error, varied + dtypes.UNIT_ROUNDOFF[problem.dtype])
    assert_close(result, expected, error, operation.typical_size(problem), tail)


def assert_close(actual, expected, error, scale, tail=15):
    """Holds the whole to `error`, and each element to `tail` times that.

    `scale` is the size that a sum has unless it cancels, which a few outputs can do by chance.
    """
    assert actual.shape == expected.shape
    if expected.size == 0:
        return
    wrong = np.abs(dtypes.widen(actual) - expected)
    typical = max(scale, np.sqrt(np.mean(expected**2)))
    assert np.all(wrong <= error * (tail * typical + 2 * np.abs(expected))), wrong.max()
    assert np.sqrt(np.mean(wrong**2)) <= error * typical * (1 + 8 / np.sqrt(expected.size))


def check(kernel, problem, device, bias=True, activation=None, residual=False, seed=0):
    """Runs `kernel` on random data into a NaN-filled result, and compares it with float64.

    Optional operands other than the bias and the residual are always given. Only a problem that
    can have a bias gets the activation.
    """
    backend, rng = registry.backend(kernel.backend), np.random.default_rng(seed)
    wanted = {"bias": bias, "residual": residual}
    options = [each.name for each in problem.operands if wanted.get(each.name, True)]
    if all(each.name != "bias" for each in problem.operands):
        activation = None
    arrays = random_operands(rng, problem, options)
    nans = np.full_like(dtypes.widen(random_operand(rng, problem.result)), np.nan)
    out = backend.upload(dtypes.narrow(nans, problem.result.dtype))
    uploaded = {name: backend.upload(array) for name, array in arrays.items()}
    plan, given = planned(kernel, problem, device, uploaded, activation)
    plan(**given, out=out)
    result = backend.download(out)
    assert result.size == 0 or has_strides(result, strides_of(problem.result))
    assert_right(result, kernel, problem, arrays, activation)
    return plan
