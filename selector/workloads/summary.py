"""Problems and workloads in a few words."""

from collections.abc import Callable
from typing import Any

from ...kernels.operations import Conv2d, Matmul
from ...kernels.problems import Problem
from .workload import Workload


def _times(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def _conv2d_words(problem: Conv2d) -> list[str]:
    words = [_times(problem.input), "*", _times(problem.weight)]
    for name, values, default in (
        ("stride", problem.stride, 1),
        ("pad", problem.padding[0] + problem.padding[1], 0),
        ("dilation", problem.dilation, 1),
        ("groups", (problem.groups,), 1),
    ):
        if set(values) != {default}:
            words += [name, ",".join(map(str, values[:1] if len(set(values)) == 1 else values))]
    return words + ["max_pool"] * problem.max_pool + ["nhwc"] * (problem.layout == "nhwc")


def _matmul_words(problem: Matmul) -> list[str]:
    stack = (problem.batch,) if problem.batch != 1 else ()
    words = [_times((*stack, problem.m, problem.k)), "@", _times((*stack, problem.k, problem.n))]
    return words + [flag for flag in ("trans_a", "trans_b", "constant_b") if getattr(problem, flag)]


_WORDS: dict[str, Callable[[Any], list[str]]] = {"conv2d": _conv2d_words, "matmul": _matmul_words}

# For each op, its kinds of layer. A problem is of the first kind whose test it passes.
_KINDS: dict[str, dict[str, Callable[[Any], bool]]] = {
    "conv2d": {
        "depthwise": lambda p: p.groups > 1 and p.weight[1] == 1,
        "grouped": lambda p: p.groups > 1,
        "up to 4 input channels": lambda p: p.input[1] <= 4,
        "1x1": lambda p: p.weight[2:] == (1, 1),
        "dilated": lambda p: p.dilation != (1, 1),
        "strided": lambda p: p.stride != (1, 1),
        "3x3": lambda p: p.weight[2:] == (3, 3),
        "other filters": lambda p: True,
    },
    "matmul": {
        "batched, sides up to 64": lambda p: p.batch > 1 and max(p.m, p.n, p.k) <= 64,
        "batched, larger": lambda p: p.batch > 1,
        "up to 16 rows or columns": lambda p: min(p.m, p.n) <= 16,
        "linear layer": lambda p: p.constant_b,
        "other products": lambda p: True,
    },
}


def label(problem: Problem) -> str:
    """Such as `conv2d 1x64x56x56 * 64x64x3x3 pad 1 nhwc`. Defaults are left out."""
    dtype = [problem.dtype] * (problem.dtype != "float32")
    return " ".join([problem.op, *_WORDS[problem.op](problem), *dtype])


def kind_of_layer(problem: Problem) -> str:
    """Such as `depthwise` or `1x1`. Layers of one kind tend to suit the same kernels."""
    return next(kind for kind, fits in _KINDS[problem.op].items() if fits(problem))


def summary(workload: Workload) -> str:
    """The problems by their share of the arithmetic."""
    flops = {problem: count * problem.flops for problem, count in workload.counts.items()}
    total = sum(flops.values())
    lines = [f"{'calls':>8}  {'FLOPs':>6}  problem"]
    for problem in sorted(flops, key=flops.__getitem__, reverse=True):
        share = flops[problem] / (total or 1)
        lines.append(f"{workload.counts[problem]:>8}  {share:>6.1%}  {label(problem)}")
    calls, skipped = workload.counts.total(), workload.skipped.total()
    lines.append(
        f"{len(flops)} problems, {calls} calls, {total / 1e9:,.2f} GFLOP; {skipped} skipped"
    )
    return "\n".join(lines)
