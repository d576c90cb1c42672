"""What runs in place of a module's `forward`, on inputs of any size and with no trace."""

import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import plans
from ..kernels.constraints import Constraints
from ..kernels.cpu.arrays import from_torch
from ..kernels.errors import DeviceError, KernelpickError, NoKernelError
from ..kernels.operations import Matmul, make_plan
from ..kernels.plans import Plan
from . import _choosing, _devices, _formulas
from ._shadows import Forward
from ._weights import shared_forms

_MOST_SIZES = 64
"""Numbers of rows whose plans a layer keeps."""
_matmul = functools.lru_cache(1024)(Matmul)

Report = Callable[[KernelpickError], None]


def stand_in_for(module: nn.Module, limits: Constraints, report: Report) -> Forward | None:
    """For a module without children, in eval mode. `report` is told why no kernel can run."""
    if type(module).forward is nn.Dropout.forward:
        return _unchanged
    formula = _formulas.formula_of(module)
    if isinstance(formula, _formulas.Affine):
        return _LinearLayer(formula, module.forward, limits, report).forward
    if isinstance(formula, _formulas.TanhGelu):
        return functools.partial(_in_float32, _formulas.tanh_gelu, module.forward)
    if isinstance(formula, _formulas.RmsNorm):
        return functools.partial(_in_float32, formula.apply, module.forward)
    return None


def _in_float32(formula: Forward, eager: Forward, *args: Any, **kwargs: Any) -> Any:
    """In a half type, where the model rounds would show in its tokens."""
    if len(args) == 1 and not kwargs and _is_plain(x := args[0]) and x.dtype == torch.float32:
        return formula(x)
    return eager(*args, **kwargs)


def _is_plain(x: Any) -> bool:
    return type(x) is Tensor and x.is_cpu and not x.is_nested and not torch.is_grad_enabled()


def _unchanged(input: Tensor) -> Tensor:
    return input


class _Products:
    """The plans of one matrix, for any number of rows."""

    def __init__(self, affine: _formulas.Affine, limits: Constraints, report: Report) -> None:
        self._affine, self._limits, self._report = affine, limits, report
        self._forms = shared_forms(affine.matrix)
        self._packed: dict[Hashable, Plan] = {}
        """A plan of each form of the weights, which keeps that form."""
        self._lock = threading.Lock()
        self.plans: dict[tuple[int, int], Plan | None] = {}
        """By rows and threads. None leaves those to PyTorch."""

    def add(self, key: tuple[int, int]) -> Plan | None:
        with self._lock:
            if not self.plans:
                # Most of the time goes to single tokens, so they decide the form of the weights.
                self.plans[1, key[1]] = self._plan(1)
            if len(self.plans) > _MOST_SIZES:
                del self.plans[next(iter(self.plans))]
            if key not in self.plans:
                self.plans[key] = self._plan(key[0])
            return self.plans[key]

    def _plan(self, rows: int) -> Plan | None:
        matrix, bias = self._affine
        (k, n), trans_b = matrix.shape, matrix.stride(0) == 1
        problem = _matmul(rows, n, k, 1, False, trans_b, matrix.dtype, constant_b=True)
        try:
            device, running = _devices.current_devices("cpu")
            limits, eager = self._limits, _choosing.PRODUCTS
            if not (pick := _choosing.choose(problem, device, limits, self._packed, eager)):
                return None
        except (NoKernelError, DeviceError) as error:
            self._report(error)
            return None
        if running is not device and limits.exclusion(pick.kernel, problem, running):
            running = device  # The kernel needs the threads that it was chosen for.
        held = from_torch(matrix), None if bias is None else from_torch(bias)
        plan = make_plan(pick.kernel, problem, running, *held, None, self._forms)
        self._packed.setdefault(pick.kernel.packing, plan)
        return plan


class _LinearLayer:
    def __init__(
        self, affine: _formulas.Affine, eager: Forward, limits: Constraints, report: Report
    ) -> None:
        self._affine, self._eager, self._settings = affine, eager, (limits, report)
        self._depth, self._width = affine.matrix.shape
        self._dtype = affine.matrix.dtype
        self._products = {self._dtype: _Products(affine, limits, report)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not _is_plain(x := args[0]):
            return self._eager(*args, **kwargs)
        dtype, shape = self._dtype, x.shape
        if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
            dtype = torch.get_autocast_dtype("cpu")
            x = self._cast(x, dtype)
        if x.dtype != dtype or not shape or shape[-1] != self._depth or 0 in shape:
            return self._eager(*args)  # It says in its own words what is wrong.
        products, rows = self._products[dtype], math.prod(shape) // self._depth
        key = rows, torch.get_num_threads()
        try:
            plan = products.plans[key]
        except KeyError:
            plan = products.add(key)
        if plan is None:
            return self._eager(*args)
        y = x.new_empty((*shape[:-1], self._width))
        a, out = from_torch(x.contiguous()).reshape(1, rows, -1), from_torch(y).reshape(1, rows, -1)
        for observe in plans.OBSERVERS:
            observe(plan)
        plans.deliver(plan.runner(a, None, out), out)
        return y

    def _cast(self, x: Tensor, half: torch.dtype) -> Tensor:
        """As autocast does, but the weights only once."""
        if half not in self._products:
            matrix, bias = self._affine
            cast = _formulas.Affine(matrix.to(half), None if bias is None else bias.to(half))
            self._products.setdefault(half, _Products(cast, *self._settings))
        return x.to(half) if x.is_floating_point() and x.dtype != torch.float64 else x
