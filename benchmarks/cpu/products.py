"""Single products against OpenBLAS (NumPy's) and MKL (PyTorch's).

python benchmarks/cpu/products.py {large,skinny} [--every]
"""

import argparse
from functools import partial

import numpy as np
import picks

# isort: split
import timing
import torch
from turns import Turns

import kernelpick as kp

PEERS = ("OpenBLAS", "MKL")
TARGETS = {4096: 1.1, 8192: 1.2}
SUITES = {
    "large": [kp.Matmul(n, n, n) for n in (1024, 2048, *TARGETS)],
    "skinny": [kp.Matmul(m, 4096, 4096, trans_b=t) for t in (False, True) for m in (1, 4, 16)],
}


def compare(problem: kp.Matmul, every: bool) -> float:
    m, n, k = problem.m, problem.n, problem.k
    a, c = picks.random((m, k)), picks.random((m, n))
    b = picks.random((n, k)).T if problem.trans_b else picks.random((k, n))
    pick = picks.own_pick(problem)
    names = {pick, *(picks.own_kernels(problem, 1.5) if every else ())}
    calls = {name: partial(kp.plan(problem, kernel=name), a, b, c) for name in names}
    picks.expect_same(pick, calls[pick]()[-64:], a[-64:] @ b)
    calls["OpenBLAS"] = partial(np.matmul, a, b, out=c)
    calls["MKL"] = partial(torch.mm, *map(torch.from_numpy, (a, b)), out=torch.from_numpy(c))
    times = Turns.of_calls(calls, 3 if problem.flops > 1e12 else 7)
    ratio = times.gain(pick, times.fastest(PEERS))
    title = f"{m}x{n}x{k}" + ", b transposed" * problem.trans_b
    row = [title, picks.short(pick), *map(times.ms, (pick, *PEERS)), ratio]
    timing.print_row(row + [picks.ranking(times.ms, names)] * every)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--every", action="store_true", help="also rank our other kernels")
    options = parser.parse_args()
    torch.set_num_threads(picks.HOST.threads)
    print(f"{picks.HOST.name}; {picks.blas()}")
    timing.print_header("m x n x k", "pick", "ours, ms", *PEERS, "over both")
    ratios = {problem.m: compare(problem, options.every) for problem in SUITES[options.suite]}
    met = [
        timing.report_target(f"N = {n}", [ratios[n]], TARGETS[n]) for n in ratios if n in TARGETS
    ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
