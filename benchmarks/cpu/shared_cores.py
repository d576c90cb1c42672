"""How processes fare that run kernels on the same cores.

Each is compared with processes whose OpenMP threads sleep at once, which is the best that waiting
can do on shared cores, and the worst on free ones.

python benchmarks/cpu/shared_cores.py
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import timing

import kernelpick as kp

SECONDS, MOST_SLOWDOWN = 1.5, 1.5


def plan() -> Callable[[], object]:
    layer = kp.Conv2d((1, 64, 28, 28), (64, 64, 3, 3), padding=1, layout="nhwc")
    x = np.ones((1, 28, 28, 64), np.float32).transpose(0, 3, 1, 2)
    planned = kp.plan(layer, np.ones(layer.weight, np.float32))
    return lambda: planned(x)


def plan_beside_torch() -> Callable[[], object]:
    import torch  # noqa: F401

    return plan()


def network() -> Callable[[], object]:
    import torch

    from kernelpick.torch import optimize

    torch.set_grad_enabled(False)
    layers = [f for _ in range(8) for f in (torch.nn.Conv2d(64, 64, 3, 1, 1), torch.nn.ReLU())]
    x = torch.ones(1, 64, 28, 28)
    fast = optimize(torch.nn.Sequential(*layers).eval(), x)
    return lambda: fast(x)


def work(name: str) -> None:
    """For each line that it is sent, it answers with the milliseconds of a call."""
    call = globals()[name]()
    print(flush=True)
    for _ in sys.stdin:
        calls, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < SECONDS:
            call()
            calls += 1
        print(seconds / calls * 1e3, flush=True)


def alone_and_together(name: str, **settings: str) -> tuple[float, float]:
    environment = {k: v for k, v in os.environ.items() if k != "OMP_WAIT_POLICY"} | settings
    command, pipe = [sys.executable, __file__, name], subprocess.PIPE
    pair = [
        subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True, bufsize=1)
        for _ in range(2)
    ]
    for process in pair:
        process.stdout.readline()

    def turn(processes: list[subprocess.Popen[str]]) -> float:
        for process in processes:
            process.stdin.write("\n")
        return statistics.fmean(float(process.stdout.readline()) for process in processes)

    times = turn(pair[:1]), turn(pair)
    for process in pair:
        process.communicate()
    return times


def main() -> None:
    timing.print_header("work", "alone, ms", "passive", "two processes, ms", "passive", "ratio")
    ratios = {}
    for name in ("plan", "plan_beside_torch", "network"):
        baseline = "plan_beside_torch" if name == "plan" else name
        ours = alone_and_together(name)
        passive = alone_and_together(baseline, OMP_WAIT_POLICY="passive")
        ratios[name] = ours[1] / passive[1]
        timing.print_row([name, ours[0], passive[0], ours[1], passive[1], ratios[name]])
    raise SystemExit(ratios["plan"] > MOST_SLOWDOWN)  # The others' threads are PyTorch's.


if __name__ == "__main__":
    work(sys.argv[1]) if sys.argv[1:] else main()
