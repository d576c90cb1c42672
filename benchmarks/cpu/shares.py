"""Counts how a plan divides its work among threads, of which this machine need not have so many."""

from dataclasses import dataclass

import numpy as np

from kernelpick.kernels import registry
from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import make_plan
from kernelpick.kernels.problems import Operand, Problem
from kernelpick.kernels.strides import strides_of


@dataclass(frozen=True)
class Shares:
    threads: int
    """The most that were asked for at once."""
    busiest: int
    """The results that the busiest thread wrote, summed over the times that the threads met."""
    workspace: int
    result: np.ndarray

    @property
    def imbalance(self) -> float:
        """The busiest thread's work over an even share, before any thread helps another."""
        return self.busiest * self.threads / self.result.size


def count(kernel: str, problem: Problem, device: Device) -> Shares:
    """Runs the threads' parts in turn on float32 operands, and sees which results each writes."""
    random = np.random.default_rng(0)

    def drawn(operand: Operand) -> np.ndarray:
        array = registry.backend("cpu").empty(operand.shape, strides_of(operand), operand.dtype)
        array[...] = random.random(operand.shape, np.float32) - 0.5
        return array

    weights = [drawn(each) for each in problem.operands if each.constant and not each.optional]
    runner = make_plan(registry.kernel(kernel), problem, device, *weights).runner
    inputs = [
        None if each.constant or each.optional else drawn(each) for each in problem.runner_inputs
    ]
    result = drawn(problem.result)
    before, meetings = result.copy(order="K"), []

    def after(part: int, parts: int) -> None:
        if part == 0:
            meetings.append([])
        meetings[-1].append(np.count_nonzero(result != before))
        before[...] = result

    runner.in_turns(after, *inputs, result)
    alone = np.count_nonzero(result != before)
    threads = max(map(len, meetings), default=1)
    return Shares(threads, alone + sum(map(max, meetings)), runner.workspace, result)
