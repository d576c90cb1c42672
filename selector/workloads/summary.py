"""Problems and workloads in a few words."""

from ...kernels.operations import Matmul
from ...kernels.problems import Problem
from .workload import Workload


def _times(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def label(problem: Problem) -> str:
    """Such as `conv2d 1x64x56x56 * 64x64x3x3 pad 1 nhwc`. Defaults are left out."""
    words: list[object] = [problem.op]
    if isinstance(problem, Matmul):
        stack = (problem.batch,) if problem.batch != 1 else ()
        words += [
            _times((*stack, problem.m, problem.k)),
            "@",
            _times((*stack, problem.k, problem.n)),
        ]
        words += [flag for flag in ("trans_a", "trans_b", "constant_b") if getattr(problem, flag)]
    else:
        words += [_times(problem.input), "*", _times(problem.weight)]
        for name, values, default in (
            ("stride", problem.stride, 1),
            ("pad", problem.padding[0] + problem.padding[1], 0),
            ("dilation", problem.dilation, 1),
            ("groups", (problem.groups,), 1),
        ):
            if set(values) != {default}:
                words += [name, values[0] if len(set(values)) == 1 else ",".join(map(str, values))]
        words += ["max_pool"] * problem.max_pool + ["nhwc"] * (problem.layout == "nhwc")
    return " ".join(map(str, words + [problem.dtype] * (problem.dtype != "float32")))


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
