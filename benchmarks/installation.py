"""Times an installation of kernelpick in a process of its own, so that two can take turns.

That process runs this file. It uses only the public interface, which every release has.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from turns import Timer, burst, wait_for_idle

import kernelpick as kp

Description = dict[str, Any]  # A problem's `to_dict()`.


class Installation:
    """Its methods are those of `_Subject`, and run in the other process."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit(f"{self._process.args[0]} failed in {method}{arguments!s:.200}")
        return json.loads(reply)


@contextlib.contextmanager
def installation(python: str = sys.executable, *, tuned: bool = False) -> Iterator[Installation]:
    """Unless it is to be `tuned`, it has an empty database, and answers from its shipped model."""
    with tempfile.TemporaryDirectory() as home:
        environment = dict(os.environ)
        if not tuned:
            environment.pop("KERNELPICK_DB", None)
            environment["KERNELPICK_HOME"] = home
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([python, __file__], env=environment, **pipes) as process:
            yield Installation(process)


def _problem(description: Description) -> Any:
    fields = dict(description)
    return {"conv2d": kp.Conv2d, "matmul": kp.Matmul}[fields.pop("op")](**fields)


def _random(shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> Any:
    """On a cache line, with its axes in this memory order."""
    import torch

    order = order or tuple(range(len(shape)))
    return torch.empty_permuted(shape, order).uniform_(-1, 1).numpy()


class _Subject:
    _timer: Timer

    def source(self, description: Description, device: str | None) -> str:
        choice = kp.select(_problem(description), device)
        return f"model of {choice.borrowed_from}" if choice.borrowed_from else choice.source

    def selects(self, descriptions: list[Description], device: str | None) -> dict[str, float]:
        """Microseconds to make a problem, for its first select, and for a later one."""
        marks = [time.perf_counter()]
        problems = [_problem(description) for description in descriptions]
        marks.append(time.perf_counter())
        for _ in range(2):
            for problem in problems:
                kp.select(problem, device)
            marks.append(time.perf_counter())
        steps = enumerate(("make", "new", "cached"))
        return {step: (marks[i + 1] - marks[i]) / len(problems) * 1e6 for i, step in steps}

    def prepare_problem(self, description: Description) -> str:
        """Plans a float32 problem for `ms`, and returns the kernel's name."""
        p = _problem(description)
        if p.op == "conv2d":
            plan = kp.plan(p, _random(p.weight), _random(p.weight[:1]))
            inputs = [_random(p.input, (0, 2, 3, 1) if p.layout == "nhwc" else None)]
        else:
            a = _random((p.batch, p.m, p.k), (0, 2, 1) if p.trans_a else None)
            b = _random((p.batch, p.k, p.n), (0, 2, 1) if p.trans_b else None)
            a, b = (a[0], b[0]) if p.batch == 1 else (a, b)
            plan, inputs = (kp.plan(p, b), [a]) if p.constant_b else (kp.plan(p), [a, b])
        self._timer = burst(functools.partial(plan, *inputs, out=plan(*inputs)), 0.01)
        return plan.kernel

    def prepare_network(self, name: str) -> str:
        import torch
        from models.networks import build

        from kernelpick.torch import optimize

        torch.set_grad_enabled(False)
        model, x = build(name, 1)
        self._timer = burst(functools.partial(optimize(model, (x,)), x), 0.05)
        return ""

    def ms(self) -> float:
        """One call of what was prepared last. The threads have stopped spinning when it returns."""
        ms = self._timer()
        wait_for_idle()
        return ms


if __name__ == "__main__":
    subject = _Subject()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            result = getattr(subject, method)(*arguments)
        print(json.dumps(result), flush=True)
