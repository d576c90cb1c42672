"""Problems and workloads in a few words."""

from ...kernels.operations import OPERATIONS
from ...kernels.problems import Problem
from .workload import Workload


def label(problem: Problem) -> str:
    return OPERATIONS[problem.op].label(problem)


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
