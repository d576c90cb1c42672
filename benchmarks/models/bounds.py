"""Holds each int16 kernel to its error bound, on the real activations of pretrained models.

python benchmarks/models/bounds.py [MODEL…]

Every layer is run alone, without its bias and activation, and compared with float64.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import timing
import torch
from real_models import REAL_MODELS
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.kernels.problems import Problem


class Layer(NamedTuple):
    problem: Problem
    weight: Tensor | None
    inputs: tuple[Tensor, ...]
    wanted: Tensor


class Finding(NamedTuple):
    share: float
    """Of the bound."""
    error: float
    layer: str


def convolution(x: Tensor, weight: Tensor, _bias: Any, *geometry: Any) -> Iterator[Layer]:
    if x.ndim == 3:
        x, weight, (stride, padding, dilation, groups) = x[:, :, None], weight[:, :, None], geometry
        geometry = (1, *stride), (0, *padding), (1, *dilation), groups
    problem = kp.Conv2d(x.shape, weight.shape, *geometry, layout="nhwc")
    yield Layer(
        problem, weight, (x,), functional.conv2d(x.double(), weight.double(), None, *geometry)
    )


def linear(x: Tensor, weight: Tensor, _bias: Any = None) -> Iterator[Layer]:
    """Also by its first row alone, which other kernels take."""
    for rows in (x.flatten(0, -2), x.flatten(0, -2)[:1]):
        problem = kp.Matmul(len(rows), *weight.shape, trans_b=True, constant_b=True)
        yield Layer(problem, weight.T, (rows,), rows.double() @ weight.double().T)


def attention(q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Iterator[Layer]:
    """The two products of the first sample."""
    weights = (q[0] @ k[0].mT * (options.get("scale") or q.shape[-1] ** -0.5)).softmax(-1)
    for a, b in ((q[0], k[0].mT), (weights, v[0])):
        problem = kp.Matmul(a.shape[1], b.shape[2], a.shape[2], len(a))
        yield Layer(problem, None, (a, b), a.double() @ b.double())


READERS = {
    torch.conv1d: convolution,
    torch.conv2d: convolution,
    functional.linear: linear,
    functional.scaled_dot_product_attention: attention,
}


class Checker(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.findings: dict[str, list[Finding]] = defaultdict(list)

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in READERS:
            for layer in READERS[function](*args, **kwargs or {}):
                self.check(layer)
        return function(*args, **kwargs or {})

    def check(self, layer: Layer) -> None:
        problem, wanted = layer.problem, layer.wanted
        for kernel in map(registry.kernel, kp.candidates(problem, max_error=1)):
            if kernel.arithmetic(problem) == "int16":
                result = kp.plan(problem, layer.weight, kernel=kernel.name, max_error=1)(
                    *layer.inputs
                )
                error = float((result - wanted).norm() / wanted.norm())
                label = OPERATIONS[problem.op].label(problem)
                self.findings[kernel.name].append(
                    Finding(error / kernel.error(problem), error, label)
                )


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(REAL_MODELS):
        sys.exit(f"there is no model named {min(unknown)}: choose from {', '.join(REAL_MODELS)}")
    timing.print_header("model", "kernel", "layers", "beyond", "worst share", "error", "where")
    kept = True
    for name in sys.argv[1:] or REAL_MODELS:
        real = REAL_MODELS[name]()
        with torch.no_grad(), Checker() as checker:
            real.module(real.x[:1])
        kept &= bool(checker.findings)
        for kernel, findings in checker.findings.items():
            worst, beyond = max(findings), sum(not each.share <= 1 for each in findings)
            cells = len(findings), beyond, worst.share, f"{worst.error:.1e}", worst.layer
            timing.print_row([name, kernel, *cells])
            kept &= not beyond
    sys.exit(not kept)


if __name__ == "__main__":
    main()
