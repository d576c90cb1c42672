"""Reports what each layer runs on, what that gains, and where the rest of a call's time goes."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..kernels import registry
from ..kernels.dtypes import spelled
from ..kernels.problems import Problem
from ..selector.workloads.summary import label
from ._account import Account
from ._moves import Join, MaxPool
from ._program import SETTLE_AFTER, interceptor
from ._reasons import layer_name
from ._steps import Step

_RUNS = 5


@dataclass(frozen=True)
class LayerReport:
    """A layer, with what is fused into it. Times are of one call, inside the running model."""

    name: str
    problem: Problem | None
    """None for pooling and concatenation, and for a layer that stays with PyTorch."""
    kernel: str
    source: str | None
    predicted_ms: float | None
    time_ms: float
    pytorch_ms: float
    arithmetic: str | None = None
    """What it multiplies in, such as `int16`. None for pooling and concatenation."""

    @property
    def gain(self) -> float:
        return self.pytorch_ms / self.time_ms


def report_layers(run: Callable[[], object]) -> list[LayerReport]:
    """Times the layers that `run` calls, on their kernels and on PyTorch."""
    for _ in range(SETTLE_AFTER + 1):
        run()
    ours = time_steps(run, Step.__call__)
    theirs = time_steps(run, lambda step, *operands: step.operation.reference(*operands))
    return [_report(step, ms, theirs[step]) for step, ms in ours.items() if step in theirs]


def time_steps(run: Callable[[], object], call: Callable[..., Tensor]) -> dict[Step, float]:
    """Each step's median milliseconds, with the caches as the steps before it leave them."""
    times: dict[Step, list[float]] = defaultdict(list)

    def timed(step: Step, *operands: Tensor) -> Tensor:
        start = _clock(operands[0])
        result = call(step, *operands)
        times[step].append((_clock(result) - start) * 1e3)
        return result

    token = interceptor.set(timed)
    try:
        for _ in range(_RUNS):
            run()
    finally:
        interceptor.reset(token)
    return {step: statistics.median(values) for step, values in times.items()}


def _clock(after: Tensor) -> float:
    if after.is_cuda:
        torch.cuda.synchronize(after.device)
    return time.perf_counter()


def _report(step: Step, time_ms: float, pytorch_ms: float) -> LayerReport:
    name, prepared = layer_name(step), step.prepared
    if prepared and prepared.plan and prepared.choice:
        answer = prepared.choice.kernel, prepared.choice.source, prepared.choice.predicted_ms
        problem = prepared.plan.problem
        arithmetic = registry.kernel(prepared.plan.kernel).arithmetic(problem)
        return LayerReport(name, problem, *answer, time_ms, pytorch_ms, arithmetic)
    kind = "max_pool" if isinstance(step.operation, MaxPool) else "copy"
    dtype = None if isinstance(step.operation, MaxPool | Join) else spelled(step.dtype)
    kernel = kind if prepared else "pytorch"
    return LayerReport(name, None, kernel, None, None, time_ms, pytorch_ms, dtype)


def describe_error(ours: object, theirs: object) -> str:
    """The relative L2 error of the worst of a model's results."""
    errors = [
        _relative_error(got.double(), wanted.double())
        for got, wanted in zip(tree_leaves(ours), tree_leaves(theirs), strict=True)
        if isinstance(wanted, Tensor) and wanted.is_floating_point() and not wanted.is_nested
    ]
    if not errors:
        return "The model returns no floating-point tensor, so its error is not measured."
    return f"The whole model's relative error here, against eager PyTorch: {max(errors):.1e}"


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    """Values that are not finite, such as masked logits, only have to be the same."""
    if got.shape != wanted.shape:
        return math.inf
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    distance = (got - wanted).masked_fill(same, 0).norm()
    error = float(distance / wanted.nan_to_num(0, 0, 0).norm()) if distance else 0.0
    return math.inf if math.isnan(error) else error


def format_table(reports: list[LayerReport]) -> str:
    if not reports:
        return "No layer runs in a graph of kernelpick's."
    total = sum(r.time_ms for r in reports), sum(r.pytorch_ms for r in reports)
    texts = "layer", "problem", "kernel", "arithmetic", "source"
    rows = [(*texts, "predicted ms", "ms", "PyTorch ms", "gain")]
    for r in (*reports, LayerReport("all layers", None, "", None, None, *total)):
        problem = label(r.problem) if r.problem else ""
        predicted = "" if r.predicted_ms is None else f"{r.predicted_ms:.3f}"
        times = f"{r.time_ms:.3f}", f"{r.pytorch_ms:.3f}", f"{r.gain:.2f}x"
        rows.append(
            (r.name, problem, r.kernel, r.arithmetic or "", r.source or "", predicted, *times)
        )
    return _aligned(rows, "<" * len(texts) + ">>>>")


def format_account(account: Account) -> str:
    total = sum(entry.time_ms for entry in account.entries)
    rows = [("part", "calls", "ms", "share", "runs on")]
    for part, calls, ms in account.entries:
        rows.append((part.name, str(calls), f"{ms:.3f}", f"{ms / total:.1%}", part.note))
    rows.append(("all parts", "", f"{total:.3f}", "100.0%", ""))
    breaks = [f"TorchDynamo ends a graph at {cause}" for cause in account.graph_breaks]
    whole = (
        f"With no part timed, a call takes {account.call_ms:.3f} ms, and eager PyTorch's "
        f"{account.eager_ms:.3f} ms: {account.eager_ms / account.call_ms:.2f}x"
    )
    return "\n".join([_aligned(rows, "<>>><"), *breaks, whole])


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(line.format(*row).rstrip() for row in rows)
