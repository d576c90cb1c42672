"""Enrols every CUDA kernel in the shared cases, with dtypes, layouts and epilogues in rotation."""

import itertools
from collections import Counter

import cases
import numpy as np
import pytest

from kernelpick.kernels import dtypes
from kernelpick.kernels.constraints import ANY_ERROR
from kernelpick.kernels.cuda import BACKEND, arrays
from kernelpick.kernels.kernel import ACTIVATIONS
from kernelpick.kernels.operations import OPERATIONS, Conv2d, Matmul, problem_from_dict
from kernelpick.kernels.operations.operation import widened
from kernelpick.kernels.strides import strides_of

DESCRIBED = {device.name: device for device in BACKEND.described()}
TURING, HOPPER = DESCRIBED["tesla-t4"], DESCRIBED["nvidia-h100-80gb-hbm3"]

KERNELS = {kernel.name: kernel for kernel in BACKEND.kernels()}
MATMUL = [name for name, kernel in KERNELS.items() if kernel.op == "matmul"]
CONV = [name for name, kernel in KERNELS.items() if kernel.op == "conv2d"]

# Sizes that take the paths of aligned operands, which few of the shared cases do.
PRODUCTS = cases.PRODUCTS | {
    "aligned past every tile": Matmul(136, 264, 168, 2),
    "aligned and transposed": Matmul(72, 136, 136, trans_a=True, trans_b=True),
    "aligned and deep": Matmul(40, 72, 1096, trans_b=True),
    "aligned, deep and transposed": Matmul(24, 40, 520, 2, trans_a=True),
    "aligned vectors": Matmul(3, 21, 520, 2, trans_b=True),
    "whole blocks of small matrices": Matmul(8, 8, 8, 259, trans_b=True),
    "unequal small matrices": Matmul(33, 20, 47, 3, trans_a=True),
    "the largest small matrices": Matmul(64, 64, 64, 3),
}
CONVOLUTIONS = cases.CONVOLUTIONS | {
    "3x3 in many steps": Conv2d((1, 136, 5, 8), (24, 136, 3, 3), padding=1),
    "3x3 in many steps, pooled": Conv2d((1, 130, 6, 7), (9, 130, 3, 3), max_pool=True),
    "3x3 on many small images": Conv2d((11, 8, 4, 4), (8, 8, 3, 3), padding=1),
    "3x3 on a wide image": Conv2d((1, 8, 16, 32), (8, 8, 3, 3), padding=1),
    "1x1 in groups": Conv2d((3, 32, 4, 4), (16, 16, 1, 1), groups=2),
    "deep in groups": Conv2d((2, 128, 4, 4), (16, 64, 3, 3), padding=1, groups=2),
}


def changed(problem, **fields):
    return problem_from_dict(problem.to_dict() | fields)


def accepts(kernel, problem, device):
    return ANY_ERROR.exclusion(kernel, problem, device) is None


def forms(kernel, problem, device):
    """The problem in each dtype and layout in which the kernel takes it."""
    every = (changed(form, dtype=d) for d in dtypes.STORAGE for form in cases.layouts(problem))
    return [form for form in every if accepts(kernel, form, device)]


def enrolled(kernel, device):
    """(name, problem, options of `check`) for one form of each case that the kernel takes."""
    table = {"matmul": PRODUCTS, "conv2d": CONVOLUTIONS}.get(kernel.op, OPERATIONS[kernel.op].cases)
    taken = ((name, forms(kernel, problem, device)) for name, problem in table.items())
    activations = itertools.cycle((*ACTIVATIONS, None, None))
    used = Counter()
    for turn, (name, choices) in enumerate(item for item in taken if item[1]):
        first = (turn + len(kernel.name)) % len(choices)
        problem = min(choices[first:] + choices[:first], key=lambda form: used[form.dtype])
        used[problem.dtype] += 1
        residual = turn % 3 == 0 and not getattr(problem, "max_pool", False)
        options = {"bias": turn % 5 != 4, "activation": next(activations), "residual": residual}
        yield name, problem, options


def takers(problem, device):
    """Every kernel that takes the problem."""
    found = [kernel for kernel in KERNELS.values() if accepts(kernel, problem, device)]
    assert found
    return found


def taken_by(name, problem, device):
    """The kernel, and the problem in the first dtype and layout in which it takes it."""
    kernel = KERNELS[name]
    choices = [problem] if accepts(kernel, problem, device) else forms(kernel, problem, device)
    if not choices:
        pytest.skip(f"{device.name} cannot run it: {ANY_ERROR.exclusion(kernel, problem, device)}")
    return kernel, choices[0]


# From the cheapest. All have sizes for which kernels take their aligned paths.
_SMALL = [
    *(Matmul(size, size, size, 2, trans_b=True) for size in (8, 16, 64)),
    Matmul(4, 8, 520, 2, trans_b=True),
    *(Conv2d((1, c, 6, 8), (8, c, 3, 3), padding=1, layout="nhwc") for c in (8, 3, 128)),
    Conv2d((1, 8, 6, 8), (8, 1, 3, 3), padding=1, groups=8, layout="nhwc"),
]


def smallest(name, device):
    """The kernel, and a small problem that it takes."""
    kernel = KERNELS[name]
    for problem in (*_SMALL, *OPERATIONS[kernel.op].cases.values()):
        if problem.op == kernel.op and forms(kernel, problem, device):
            return taken_by(name, problem, device)
    return pytest.skip(f"{device.name} cannot run it")


class Call:
    """A plan with random operands. `disguise` changes how each array lies in the GPU's memory."""

    def __init__(self, kernel, problem, device, disguise=lambda array: array):
        self.kernel, self.problem = kernel, problem
        self._named = cases.random_operands(np.random.default_rng(0), problem, ["bias"])
        self.hosts = list(self._named.values())
        on_gpu = {name: disguise(BACKEND.upload(array)) for name, array in self._named.items()}
        self.plan, given = cases.planned(kernel, problem, device, on_gpu)
        self.operands, self.bias = list(given.values()), on_gpu.pop("bias", None)
        self.weight = next((array for name, array in on_gpu.items() if name not in given), None)
        result = problem.result
        self.out = disguise(arrays.allocate(result.shape, strides_of(result), result.dtype))

    def __call__(self):
        return dtypes.widen(BACKEND.download(self.plan(*self.operands, out=self.out)))

    def reference(self, first):
        named = self._named | {self.problem.operands[0].name: first}
        return OPERATIONS[self.problem.op].reference(self.problem, widened(named))

    def check(self, result, scale=1):
        """`scale` is what the first operand was multiplied by."""
        expected = self.reference(dtypes.widen(self.hosts[0]) * scale)
        size = abs(scale) * np.sqrt(self.problem.depth)
        cases.assert_close(result, expected, self.kernel.error(self.problem), size, tail=40)


def check_all(kernel, device, trials):
    if not trials:
        pytest.skip(f"{device.name} cannot run it")
    for name, problem, options in trials:
        try:
            cases.check(kernel, problem, device, **options)
        except Exception as error:
            error.add_note(f"{name}: {problem}, {options}")
            raise
