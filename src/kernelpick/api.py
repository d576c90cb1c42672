"""Runs convolutions and products, on the kernel that the selector picks or the caller forces."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .kernels import registry
from .kernels.backend import Backend
from .kernels.constraints import Constraints, constraints_of
from .kernels.devices import Device
from .kernels.errors import NoKernelError
from .kernels.fields import Fields
from .kernels.kernel import Array, Kernel
from .kernels.operations import (
    OPERATIONS,
    Attention,
    Conv2d,
    Conv3d,
    ConvTranspose2d,
    Matmul,
    checked_problem,
    make_plan,
)
from .kernels.operations.attention import arranging
from .kernels.operations.conv_transpose2d.problem import CropLike
from .kernels.operations.matmul.broadcasting import Broadcast, broadcast
from .kernels.plans import Plan, borrow_out
from .kernels.problems import PaddingLike, PairLike, Problem, Shape
from .kernels.strides import dense_strides, has_strides, is_transposed, layout_of
from .selector.choosing import first_use
from .selector.choosing.dispatch import default_selector

# Making these costs more than a small product does. A plan for a GPU belongs to that one GPU.
_product = functools.lru_cache(256)(Matmul)
_kept_plan = functools.lru_cache(256)(make_plan)


def candidates(
    problem: Problem,
    device: str | None = None,
    max_workspace: int | None = None,
    max_error: float | None = None,
    exact: bool = False,
) -> list[str]:
    """The names of the kernels that can run `problem` here. `device` is "cpu" or "cuda"."""
    checked_problem("list candidates", problem)
    constraints = constraints_of(max_workspace, max_error, exact)
    here = _backend_named(device or "cpu").device()
    return [
        name
        for name, kernel in registry.kernels(here.backend, problem.op).items()
        if not (kernel.missing() or constraints.exclusion(kernel, problem, here))
        and (here.name, name) not in first_use.FAILED
    ]


def plan(
    problem: Problem,
    weight: Any = None,
    bias: Any = None,
    kernel: str | None = None,
    *,
    activation: str | None = None,
    device: str | None = None,
    max_workspace: int | None = None,
    max_error: float | None = None,
    exact: bool = False,
) -> Plan:
    """Prepares `problem` for many calls, with a snapshot of `weight` and `bias`.

    A product planned with a weight holds it as `b`. The plan runs where its weight or bias lies;
    without them, on `device` ("cpu" or "cuda"), or where the forced kernel runs.
    """
    checked_problem("plan", problem)
    constraints = constraints_of(max_workspace, max_error, exact)
    if weight is not None:
        problem = OPERATIONS[problem.op].with_weight(problem)
    constant = bias if weight is None else weight
    if device is not None:
        backend = _backend_named(device)
    elif constant is None and kernel is not None:
        backend = registry.backend(registry.kernel(kernel).backend)
    else:
        backend = registry.backend_of(constant)
    with backend.scope(constant):
        here = backend.device()
        chosen = _kernel_for(problem, here, constraints, kernel, one_shot=False)
        return make_plan(chosen, problem, here, weight, bias, activation)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PairLike = 1,
    padding: PaddingLike = 0,
    dilation: PairLike = 1,
    groups: int = 1,
    kernel: str | None = None,
    *,
    activation: str | None = None,
    out: Any = None,
    max_workspace: int | None = None,
    max_error: float | None = None,
    exact: bool = False,
) -> Any:
    """Convolves (N, C, H, W) images. The result has the kind, dtype and memory order of `x`.

    Every call prepares the weights anew, and the choice of kernel counts that. For many calls
    with the same weights, `plan` is faster.
    """
    constraints = constraints_of(max_workspace, max_error, exact)
    geometry = (stride, padding, dilation, groups)
    return _convolve(Conv2d, x, weight, bias, geometry, kernel, activation, out, constraints)


def conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: PaddingLike = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    kernel: str | None = None,
    *,
    activation: str | None = None,
    out: Any = None,
    max_workspace: int | None = None,
    max_error: float | None = None,
    exact: bool = False,
) -> Any:
    """Convolves (N, C, D, H, W) volumes, as `conv2d` does images."""
    constraints = constraints_of(max_workspace, max_error, exact)
    geometry = (stride, padding, dilation, groups)
    return _convolve(Conv3d, x, weight, bias, geometry, kernel, activation, out, constraints)


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PairLike = 1,
    padding: CropLike = 0,
    output_padding: PairLike = 0,
    groups: int = 1,
    dilation: PairLike = 1,
    kernel: str | None = None,
    *,
    activation: str | None = None,
    out: Any = None,
    max_workspace: int | None = None,
    max_error: float | None = None,
    exact: bool = False,
) -> Any:
    """The transposed convolution of (N, C, H, W) images by a (C, K/groups, R, S) weight.

    The arguments up to `dilation` are PyTorch's, in its order. All else is as in `conv2d`.
    """
    constraints = constraints_of(max_workspace, max_error, exact)
    geometry = (stride, padding, output_padding, groups, dilation)
    return _convolve(
        ConvTranspose2d, x, weight, bias, geometry, kernel, activation, out, constraints
    )


def _convolve(
    problem_class: Callable[..., Problem],
    x: Any,
    weight: Any,
    bias: Any,
    geometry: Sequence[Any],
    kernel: str | None,
    activation: str | None,
    out: Any,
    constraints: Constraints,
) -> Any:
    backend = registry.backend_of(x)
    with backend.scope(x):
        images, filters = backend.borrow(x, "x"), backend.borrow(weight, "weight")
        # The problem checks the shapes before the layout, so it names any other rank as the fault.
        layout = layout_of(images) if images.ndim in (4, 5) else ""
        dtype = backend.dtype(images)
        problem = problem_class(images.shape, filters.shape, *geometry, dtype, layout)
        here = backend.device()
        chosen = _kernel_for(problem, here, constraints, kernel, one_shot=True)
        return make_plan(chosen, problem, here, weight, bias, activation)(x, out)


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    kernel: str | None = None,
    *,
    max_workspace: int | None = None,
    max_error: float | None = None,
    exact: bool = False,
) -> Any:
    """The matrix product, with the shapes and broadcasting of `numpy.matmul`."""
    constraints = constraints_of(max_workspace, max_error, exact)
    backend = registry.backend_of(a)
    with backend.scope(a):
        left, right = backend.borrow(a, "a"), backend.borrow(b, "b")
        shapes = broadcast(left.shape, right.shape)
        shape, turned = shapes.output, kernel is None and shapes.folds_a
        if turned:
            left, right = _turned(backend, shapes, left, right)
        else:
            left, right = _as_stacks(backend, shapes, left, right, fold=kernel is None)
        (batch, m, k), n, dtype = left.shape, right.shape[2], backend.dtype(left)
        problem = _product(m, n, k, batch, is_transposed(left), is_transposed(right), dtype)
        here = backend.device()
        chosen = _kernel_for(problem, here, constraints, kernel, one_shot=True)
        run = (_kept_plan if backend.name == "cpu" else make_plan)(chosen, problem, here)
        target = None if out is None else borrow_out(backend, out, "matmul", shape, dtype)
        if turned and shapes.n > 1:
            result = run(left, right).reshape(*shapes.stack, shapes.n, shapes.m).swapaxes(-1, -2)
            if target is None:
                return backend.lend(_dense(backend, result), a)
            backend.copy(target, result)
        elif target is None:
            return backend.lend(run(left, right).reshape(shape), a)
        elif has_strides(target, dense_strides(shape, target.itemsize)):
            run(left, right, target.reshape(problem.output))
        else:
            backend.copy(target, run(left, right).reshape(shape))
        return out


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    kernel: str | None = None,
    *,
    out: Any = None,
    max_workspace: int | None = None,
    max_error: float | None = None,
    exact: bool = False,
) -> Any:
    """softmax(scale * q @ k.T + mask) @ v, as PyTorch's `scaled_dot_product_attention`.

    The last axes are (heads, tokens, width), and any before them broadcast. `k` and `v` may have
    fewer heads than `q`. A boolean `mask` is true where a key is seen. With `causal`, query i sees
    keys 0 to i. A query that sees no key gives zeros.
    """
    constraints = constraints_of(max_workspace, max_error, exact)
    backend = registry.backend_of(q)
    with backend.scope(q):
        given = backend.borrow(q, "q"), backend.borrow(k, "k"), backend.borrow(v, "v")
        dtype = backend.dtype(given[0])
        shape, inputs = arranging.with_four_axes(backend, *given, mask, dtype)
        layout = arranging.layout_of(inputs[0].shape, inputs[0].strides)
        query, key, value = (each.shape for each in inputs[:3])
        problem = Attention(query, key, value, mask is not None, causal, scale, dtype, layout)
        here = backend.device()
        chosen = _kernel_for(problem, here, constraints, kernel, one_shot=True)
        run = (_kept_plan if backend.name == "cpu" else make_plan)(chosen, problem, here)
        if out is None:
            return backend.lend(run(*inputs).reshape(shape), q)
        target = borrow_out(backend, out, "attention", shape, dtype)
        if len(shape) == 4:
            run(*inputs, out=target)
        else:
            backend.copy(target, run(*inputs).reshape(shape))
        return out


def _turned(backend: Backend, shapes: Broadcast, a: Array, b: Array) -> tuple[Array, Array]:
    """The operands of the one product that gives a stack's results transposed, if it `folds_a`."""
    columns = _dense(backend, b.swapaxes(-1, -2)).reshape(1, shapes.batch * shapes.n, shapes.k)
    return columns, a.reshape(1, shapes.m, shapes.k).swapaxes(1, 2)


def _dense(backend: Backend, array: Array) -> Array:
    strides = dense_strides(array.shape, array.itemsize)
    if has_strides(array, strides):
        return array
    copy = backend.empty(array.shape, strides, backend.dtype(array))
    backend.copy(copy, array)
    return copy


def _as_stacks(
    backend: Backend, shapes: Broadcast, a: Array, b: Array, fold: bool
) -> tuple[Array, Array]:
    """Both operands with three axes. With `fold`, a batch that shares `b` becomes one tall
    product, where that takes no copy."""
    shared = fold and shapes.stack and shapes.shares_b
    if shared and has_strides(a, dense_strides(a.shape, a.itemsize)):
        shapes = shapes.folded()
    left = _stacked(backend, a, shapes.left, shapes.stack)
    return left, _stacked(backend, b, shapes.right, shapes.stack)


def _stacked(backend: Backend, array: Array, shape: Shape, stack: Shape) -> Array:
    size = shape[-2:]
    if shape[:-2] != stack:
        array = backend.broadcast(array.reshape(shape), (*stack, *size))
    return array.reshape(math.prod(stack), *size)


def _kernel_for(
    problem: Problem, device: Device, constraints: Constraints, name: str | None, one_shot: bool
) -> Kernel[Any]:
    if name is None:
        select = default_selector().select
        if device.backend != "cpu":
            select = functools.partial(first_use.select_to_run, default_selector())
        choice = select(problem, device, constraints, one_shot=one_shot)
        return registry.kernel(choice.kernel)
    kernel = registry.kernel(name)
    reason = kernel.missing() or constraints.exclusion(kernel, problem, device)
    if not reason and device.backend != "cpu":
        reason = first_use.failure(default_selector(), kernel, problem, device)
    if reason:
        raise NoKernelError(f"cannot run {problem.op} with kernel={name}: {reason}")
    return kernel


def _backend_named(device: object) -> Backend:
    return registry.backend(Fields("run").one_of("device", device, registry.BACKENDS))
