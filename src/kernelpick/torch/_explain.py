"""`explain`: what each layer runs on, and what that gains."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.errors import OperandError
from ..kernels.problems import Problem
from ..selector.workloads.summary import label
from ._attention import Attention
from ._gradients import copied
from ._moves import MaxPool
from ._optimized import Optimized, as_inputs, inference, optimize
from ._program import SETTLE_AFTER, interceptor
from ._steps import Step
from ._tiny import elements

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

    @property
    def gain(self) -> float:
        return self.pytorch_ms / self.time_ms


def explain(model: nn.Module, example_inputs: Any = None) -> list[LayerReport]:
    """Prints and returns each layer's kernel, source, time and gain over eager PyTorch.

    `model` is what `optimize` or `torch.compile` returned, or a plain module. The inputs default to
    those given to `optimize`.
    """
    if example_inputs is not None:
        inputs = as_inputs(example_inputs)
    elif isinstance(model, Optimized):
        inputs = model._example
    else:
        raise OperandError("cannot explain this model without example_inputs")
    if not isinstance(model, Optimized):
        model = optimize(model, example_inputs)

    def run() -> None:
        model._infer(*copied(inputs))

    with inference(model):
        for _ in range(SETTLE_AFTER + 1):
            run()
        ours = time_steps(run, Step.__call__)
        theirs = time_steps(run, lambda step, *operands: step.operation.reference(*operands))
    reports = [_report(step, ms, theirs[step]) for step, ms in ours.items() if step in theirs]
    print(_table(reports))
    if reports and elements(*inputs) <= model._tiny:
        print("PyTorch runs inputs this small: entering the graph costs more than the layers gain.")
    return reports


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
    path = re.sub(r"^[LG]\['\w+'\]|\._modules|getattr\(|[\"')\]]", "", step.site.title)
    name, task = re.sub(r"\[|, ", ".", path).strip(".") or "model", step.task
    if task and task.plan and task.choice:
        # Attention is shown by its first product, whose prediction is not the layer's.
        whole = not isinstance(step.operation, Attention)
        answer = task.choice.kernel, task.choice.source, task.choice.predicted_ms if whole else None
        return LayerReport(name, task.plan.problem, *answer, time_ms, pytorch_ms)
    kind = "max_pool" if isinstance(step.operation, MaxPool) else "copy"
    return LayerReport(name, None, kind if task else "pytorch", None, None, time_ms, pytorch_ms)


def _table(reports: list[LayerReport]) -> str:
    if not reports:
        return "The whole model stays with PyTorch: it trains, or has no layer that kernels run."
    total = sum(r.time_ms for r in reports), sum(r.pytorch_ms for r in reports)
    rows = [("layer", "problem", "kernel", "source", "predicted ms", "ms", "PyTorch ms", "gain")]
    for r in (*reports, LayerReport("all layers", None, "", None, None, *total)):
        problem = label(r.problem) if r.problem else ""
        predicted = "" if r.predicted_ms is None else f"{r.predicted_ms:.3f}"
        times = f"{r.time_ms:.3f}", f"{r.pytorch_ms:.3f}", f"{r.gain:.2f}x"
        rows.append((r.name, problem, r.kernel, r.source or "", predicted, *times))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'<' if i < 4 else '>'}{width}}}" for i, width in enumerate(widths))
    return "\n".join(line.format(*row) for row in rows)
