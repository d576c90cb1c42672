"""The operations that run on a selected kernel, with what follows them fused in."""

import dataclasses
import functools
import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels import registry
from ..kernels.activations import activate_tensor
from ..kernels.constraints import DEFAULT, Constraints
from ..kernels.cpu.arrays import from_torch
from ..kernels.errors import OperandError, ProblemError
from ..kernels.operations import Conv2d, Conv3d, Matmul, make_plan
from ..kernels.operations.matmul.broadcasting import Broadcast, broadcast
from ..kernels.plans import Plan
from ..kernels.problems import Problem, Shape
from ..kernels.strides import dense_strides, strides_of
from . import _choosing, _devices
from ._moves import channels_last_strides
from ._operations import FusedOp, PreparedCall

# A network repeats its layers, and checking a problem costs more than looking it up.
_conv2d = functools.lru_cache(1024)(Conv2d)
_conv3d = functools.lru_cache(1024)(Conv3d)
_matmul = functools.lru_cache(1024)(Matmul)

# Training leaves some channels with a scale of nearly zero. Folded in, it would make weights or
# sums subnormal, which some processors compute a hundred times more slowly.
_DEAD_GAIN, _LEAST_WEIGHT = 2.0**-60, 2.0**-110


class Norm(NamedTuple):
    """Batch normalisation by running statistics."""

    mean: Tensor
    variance: Tensor
    scale: Tensor | None
    shift: Tensor | None
    eps: float


@dataclass(eq=False, kw_only=True)
class Layer(FusedOp):
    """activation(affine(norm(product + bias)) + residual), then pooled."""

    weight: Any = None
    bias: Tensor | None = None
    norm: Norm | None = None
    affine: tuple[tuple[str, Tensor | float], ...] = ()
    """Functions of `torch`, in order, each with a number or one value for each output channel."""
    activation: str | None = None
    constraints: Constraints = DEFAULT

    def __post_init__(self) -> None:
        self._forms: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._plans: weakref.WeakValueDictionary[Hashable, Plan] = weakref.WeakValueDictionary()

    @property
    def eager(self) -> _choosing.Eager:
        return _choosing.PRODUCTS

    @abstractmethod
    def _multiply(self, *operands: Tensor) -> Tensor:
        """PyTorch's convolution or product, with the bias."""

    @abstractmethod
    def problem(self, *operands: Tensor) -> Problem | None: ...

    @abstractmethod
    def _result(self, problem: Any, *operands: Tensor) -> tuple[Shape, Shape]:
        """The shape that the graph expects, and strides that lay it out as the problem does."""

    @abstractmethod
    def _arrange(self, problem: Any, *operands: Tensor) -> tuple[Tensor, Tensor | None]:
        """The operands as a kernel's runner takes them."""

    def _folded(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """All that scales and shifts, folded into the bias and a weight whose first axis is the
        outputs'."""
        steps: list[tuple[str, Tensor | float]] = []
        if self.norm is not None:
            mean, variance, scale, shift, eps = self.norm
            deviation = (variance.double() + eps).sqrt()
            normed = ("sub", mean), ("div", deviation), ("mul", scale), ("add", shift)
            steps += [(name, value) for name, value in normed if value is not None]
        steps += self.affine
        if not steps:
            return weight, self.bias
        gain = weight.new_ones(len(weight), dtype=torch.float64)
        bias = torch.zeros_like(gain) if self.bias is None else self.bias.double()
        for name, value in steps:
            apply = getattr(torch, name)
            each = value.flatten() if isinstance(value, Tensor) else value
            gain, bias = apply(gain, each) if name in ("mul", "div") else gain, apply(bias, each)
        if any(name in ("mul", "div") for name, _ in steps):
            wide = gain.to(torch.promote_types(weight.dtype, torch.float32))
            weight = (weight * wide.view(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)
            if weight.dtype != torch.float64 and gain.abs().min() < _DEAD_GAIN:
                weight = weight.masked_fill(weight.abs() < _LEAST_WEIGHT, 0)
        return weight, bias.to(weight.dtype)

    def _constants(self) -> tuple[Any, Tensor | None]:
        """The weight and bias that plans are made of."""
        return None, None

    def _finish(self, y: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.norm is not None:
            y = functional.batch_norm(y, *self.norm[:4], eps=self.norm.eps)
        for name, value in self.affine:
            y = getattr(torch, name)(y, value)
        if residual is not None:
            y = y.add_(residual) if y.shape == residual.shape else y + residual
        return activate_tensor(y, self.activation) if self.activation else y

    def reference(self, *operands: Tensor) -> Tensor:
        return self._finish(self._multiply(*operands))

    @functools.cached_property
    def _held(self) -> tuple[Any, ...]:
        """What each plan is made of. On the CPU, NumPy's arrays are the quickest to check."""
        arrays = (from_torch(t) if t is not None and t.is_cpu else t for t in self._constants())
        return *arrays, self.activation, self._forms

    def prepare(self, operands: Sequence[Tensor], reuse_weights: bool) -> PreparedCall | None:
        first = operands[0]
        backend = registry.backend_of(first)
        try:
            problem = self.problem(*operands)
            if problem is None or problem.flops == 0:
                return None
            with backend.scope(first):
                device, running = _devices.current_devices(backend.name)
                packed = self._plans if reuse_weights else ()
                pick = _choosing.choose(problem, device, self.constraints, packed, self.eager)
                if pick is None:
                    return None
                if running is not device and self.constraints.exclusion(
                    pick.kernel, problem, running
                ):
                    running = device  # The kernel needs the threads that it was chosen for.
                plan = make_plan(pick.kernel, problem, running, *self._held)
        except ProblemError:
            return None  # PyTorch computes it, or says in its own words what is wrong.
        if self.weight is not None:
            self._plans[pick.kernel.packing] = plan
        direct = runs_directly(pick.kernel)
        return PreparedCall(
            *self._result(problem, *operands),
            run=plan.runner if direct else _through(plan),
            takes_arrays=direct,
            arrange=functools.partial(self._arrange, problem),
            target=functools.partial(_as_planned, problem),
            plan=plan,
            choice=pick.choice,
            provisional=pick.provisional,
        )


def _as_planned(problem: Problem, result: Tensor) -> Tensor:
    """The result's memory, with the shape that the problem gives it."""
    if result.shape == problem.output:
        return result
    itemsize = result.element_size()
    return result.as_strided(problem.output, [s // itemsize for s in strides_of(problem.result)])


def runs_directly(kernel: Any) -> bool:
    """Whether its runner needs no stream, and always fills the array that it is given."""
    return bool(kernel.backend == "cpu" and kernel.family != "vendor")


def _through(plan: Plan) -> Callable[..., Any]:
    """A call of the plan that takes what its runner does."""
    names = [*(operand.name for operand in plan.problem.runner_inputs), "out"]
    return lambda *arrays: plan(**dict(zip(names, arrays, strict=True)))


def channels_last(images: Tensor) -> Tensor:
    """1-D data becomes images of one row."""
    if images.ndim == 3:
        images = images.unsqueeze(2)
    order = torch.channels_last if images.ndim == 4 else torch.channels_last_3d
    return images.contiguous(memory_format=order)


def _planar(images: Tensor) -> Tensor:
    return (images.unsqueeze(2) if images.ndim == 3 else images).contiguous()


@dataclass(eq=False, kw_only=True)
class Convolution(Layer):
    """In one, two or three dimensions. Its operands are x and, if one is fused, a residual."""

    stride: Shape
    padding: Shape | str
    dilation: Shape
    groups: int
    max_pool: bool = False
    margins: Shape = ()
    """Zeros around x beyond the padding, as `pad` takes them: from the last axis."""
    planar: bool = False
    """Whether its images have PyTorch's default layout. Otherwise their channels are last."""

    @functools.cached_property
    def sides(self) -> Any:
        """The zeros before and after each axis, margins included, or the padding's name."""
        if isinstance(self.padding, str):
            return self.padding
        margins = (*self.margins, *[0] * (2 * len(self.padding) - len(self.margins)))
        axes = zip(self.padding, margins[-2::-2], margins[::-2], strict=True)
        return tuple((own + before, own + after) for own, before, after in axes)

    @functools.cached_property
    def as_planar(self) -> "Convolution":
        return dataclasses.replace(self, planar=True)

    @property
    def eager(self) -> _choosing.Eager:
        return _choosing.VOLUMES if self.weight.ndim == 5 else _choosing.CONVOLUTIONS

    def _multiply(self, *operands: Tensor) -> Tensor:
        convolve = getattr(functional, f"conv{self.weight.ndim - 2}d")
        geometry = self.stride, self.padding, self.dilation, self.groups
        x = functional.pad(operands[0], self.margins) if self.margins else operands[0]
        return convolve(x, self.weight, self.bias, *geometry)

    def reference(self, *operands: Tensor) -> Tensor:
        y = self._finish(self._multiply(*operands), *operands[1:])
        return functional.max_pool2d(y, 2) if self.max_pool else y

    def _constants(self) -> tuple[Any, Tensor | None]:
        weight, bias = self._folded(self.weight)
        return (weight.unsqueeze(2) if weight.ndim == 3 else weight).contiguous(), bias

    def problem(self, *operands: Tensor) -> Problem | None:
        x, *residual = operands
        shapes = tuple(x.shape), tuple(self.weight.shape)
        stride, padding, dilation = self.stride, self.sides, self.dilation
        if x.ndim == 3:
            shapes = tuple((*shape[:2], 1, shape[2]) for shape in shapes)  # type: ignore[assignment]
            stride, dilation = (1, *stride), (1, *dilation)
            padding = padding if isinstance(padding, str) else (0, *padding)
        geometry = stride, padding, dilation, self.groups
        problem: Problem
        if x.ndim == 5:
            problem = _conv3d(*shapes, *geometry, x.dtype, "ndhwc")
        else:
            layout = "nchw" if self.planar else "nhwc"
            problem = _conv2d(*shapes, *geometry, x.dtype, layout, max_pool=self.max_pool)
        broadcasts = residual and residual[0].shape != self._result(problem, x)[0]
        return None if broadcasts else problem

    def _result(self, problem: Any, *operands: Tensor) -> tuple[Shape, Shape]:
        shape = problem.output
        strides = dense_strides(shape, 1) if self.planar else channels_last_strides(shape)
        if operands[0].ndim == 3:
            return (*shape[:2], shape[3]), (*strides[:2], strides[3])
        return shape, strides

    def _arrange(self, problem: Any, *operands: Tensor) -> tuple[Tensor, Tensor | None]:
        laid_out = _planar if self.planar else channels_last
        return laid_out(operands[0]), laid_out(operands[1]) if operands[1:] else None


@dataclass(eq=False, kw_only=True)
class Upsampling(Layer):
    """A transposed convolution whose stride is its filter's size, so that no outputs overlap.

    That is a 1x1 convolution to each pixel of a block. The result is (N, K, H, R, W, S), or
    for volumes (N, K, D, T, H, R, W, S). A volume goes through as one tall image.
    """

    eager = _choosing.CONVOLUTIONS

    def _multiply(self, *operands: Tensor) -> Tensor:
        block = self.weight.shape[2:]
        convolve = getattr(functional, f"conv_transpose{len(block)}d")
        return convolve(operands[0], self.weight, self.bias, block)

    def reference(self, *operands: Tensor) -> Tensor:
        return super().reference(*operands).view(self._result(None, *operands)[0])

    def _constants(self) -> tuple[Any, Tensor | None]:
        c, _, *block = self.weight.shape
        weight, bias = self._folded(self.weight.transpose(0, 1))
        weight = weight.flatten(2).permute(2, 0, 1).reshape(-1, c, 1, 1).contiguous()
        return weight, None if bias is None else bias.repeat(math.prod(block))

    def problem(self, *operands: Tensor) -> Problem | None:
        [x], (c, *block) = operands, self.weight.shape
        images = (*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1])
        return _conv2d(images, (math.prod(block), c, 1, 1), dtype=x.dtype, layout="nhwc")

    def _result(self, problem: Any, *operands: Tensor) -> tuple[Shape, Shape]:
        (n, _, *extents), (_, k, *block) = operands[0].shape, self.weight.shape
        image, *steps, _ = dense_strides((n, *extents, *block, k), 1)
        strides = _alternating(steps[: len(block)], steps[len(block) :])
        return (n, k, *_alternating(extents, block)), (image, 1, *strides)

    def _arrange(self, problem: Any, *operands: Tensor) -> tuple[Tensor, Tensor | None]:
        return channels_last(operands[0]).flatten(2, -2), None


def _alternating(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


@dataclass(eq=False, kw_only=True)
class Linear(Layer):
    def _multiply(self, *operands: Tensor) -> Tensor:
        return functional.linear(operands[0], self.weight, self.bias)

    def _constants(self) -> tuple[Any, Tensor | None]:
        weight, bias = self._folded(self.weight)
        return weight.t(), bias

    def problem(self, *operands: Tensor) -> Problem | None:
        [x], (n, k) = operands, self.weight.shape
        m, trans_b = math.prod(x.shape[:-1]), self.weight.stride(1) == 1
        fits = x.shape[-1] == k
        return _matmul(m, n, k, 1, False, trans_b, x.dtype, constant_b=True) if fits else None

    def _result(self, problem: Any, *operands: Tensor) -> tuple[Shape, Shape]:
        shape = (*operands[0].shape[:-1], problem.n)
        return shape, dense_strides(shape, 1)

    def _arrange(self, problem: Any, *operands: Tensor) -> tuple[Tensor, Tensor | None]:
        return operands[0].contiguous().view(1, problem.m, problem.k), None


@dataclass(eq=False, kw_only=True)
class Product(Layer):
    """Of two stacks of matrices, which both change from call to call."""

    def _multiply(self, *operands: Tensor) -> Tensor:
        return torch.matmul(*operands)

    def problem(self, *operands: Tensor) -> Problem | None:
        a, b = operands
        try:
            shapes = _shapes(a, b)
        except OperandError:
            return None
        trans_a, trans_b = (each.stride(-2) == 1 != each.stride(-1) for each in operands)
        if shapes.shares_b and a.is_contiguous():
            shapes, trans_a = shapes.folded(), False
        return _matmul(shapes.m, shapes.n, shapes.k, shapes.batch, trans_a, trans_b, a.dtype)

    def _result(self, problem: Any, *operands: Tensor) -> tuple[Shape, Shape]:
        shape = _shapes(*operands).output
        return shape, dense_strides(shape, 1)

    def _arrange(self, problem: Any, *operands: Tensor) -> tuple[Tensor, Tensor | None]:
        a, b = operands
        stack = _shapes(a, b).stack
        if problem.m != a.shape[-2]:
            a, b, stack = a.reshape(problem.m, problem.k), b.reshape(problem.k, problem.n), ()
        return _matrices(a, stack, problem.trans_a), _matrices(b, stack, problem.trans_b)


def _shapes(a: Tensor, b: Tensor) -> Broadcast:
    return broadcast(tuple(a.shape), tuple(b.shape))


def _matrices(operand: Tensor, stack: Shape, transposed: bool) -> Tensor:
    """With three axes and contiguous rows or columns; copied only if it must be."""
    stored = operand.mT if transposed else operand
    size = stored.shape[-2:]
    stored = stored.expand(*stack, *size).reshape(-1, *size)
    if stored.stride(2) != 1 or stored.stride(1) < size[1]:
        stored = stored.contiguous()
    return stored.mT if transposed else stored
