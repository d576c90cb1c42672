"""Layers with max_error=2e-3, against oneDNN's and OpenVINO's bfloat16 and our own float32.

python benchmarks/cpu/sixteen_bit.py [3x3] [dense] [skinny] [--short]

Our operands and results are float32. The peers' are bfloat16, as they would be inside a network.
Errors are against our float32 result.
On a processor without bfloat16 the peers run in float32, and no target is judged.
"""

import argparse
import statistics
from functools import partial
from typing import Any

import numpy as np
import picks

# isort: split
import peers
import timing
import torch
from convolutions import RESNET, UNET, VGG16, layer
from turns import Timer, Turns, burst

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.kernels.problems import Problem
from kernelpick.kernels.vendor.bfloat16 import has_bfloat16

MAX_ERROR = 2e-3
MOST_PEER_ERROR = 2e-2
BFLOAT16 = has_bfloat16(picks.HOST)
PEERS, FLOAT32 = "the better peer", "our float32"

# C, H = W, K.
POINTWISE = [(64, 56, 256), (256, 56, 64), (128, 28, 512), (512, 28, 128), (256, 14, 1024)]
POINTWISE += [(1024, 14, 256), (512, 14, 2048)]
# Rows, outputs, inputs.
LINEAR = [(64, 768, 768), (128, 3072, 768), (197, 2304, 768), (197, 768, 3072), (512, 1536, 384)]
LINEAR += [(1500, 384, 1536), (256, 4096, 4096)]
SKINNY = [(m, n, k) for n, k in ((3072, 768), (768, 3072), (4096, 4096)) for m in (1, 2, 4, 8)]


def linear(m: int, n: int, k: int) -> kp.Matmul:
    return kp.Matmul(m, n, k, trans_b=True, constant_b=True)


SUITES: dict[str, list[Problem]] = {
    "3x3": [layer(n, *sizes, 3) for n in (1, 8) for sizes in VGG16 + RESNET + UNET],
    "dense": [layer(1, *sizes, 1) for sizes in POINTWISE] + [linear(*sizes) for sizes in LINEAR],
    "skinny": [linear(*sizes) for sizes in SKINNY],
}
TARGETS = {"3x3": {PEERS: 2.6}, "dense": {PEERS: 1.0, FLOAT32: 1.7}, "skinny": {FLOAT32: 1.8}}


def operands(problem: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if isinstance(problem, kp.Conv2d):
        return picks.conv_operands(problem)
    m, n, k = problem.m, problem.n, problem.k
    return picks.random((m, k)), picks.random((n, k)).T, picks.random((n,))


def peer_calls(
    problem: Problem, x: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> peers.Calls:
    """Each is named with the precision that it computes in."""
    threads, precision = picks.HOST.threads, "bfloat16" if BFLOAT16 else "float32"
    request = partial(peers.OpenVino, threads=threads, hint=None, narrow_ends=BFLOAT16)
    settings = bias, threads, getattr(torch, precision)
    if isinstance(problem, kp.Matmul):
        onednn = peers.pytorch_linear(x, weight.T, *settings)
        call = compiled = request(peers.linear_model(problem.m, weight.T, bias), x)
    else:
        onednn = peers.pytorch(problem, x, weight, *settings)
        model = peers.conv_model(problem, weight, bias, channels_last=True)
        compiled = request(model, x.transpose(0, 2, 3, 1))

        def call() -> Any:
            result = compiled()
            return lambda: result().transpose(0, 3, 1, 2)

    return {f"oneDNN {precision}": onednn["PyTorch"], f"OpenVINO {compiled.precision}": call}


def from_memory(plan: Any, x: np.ndarray) -> Timer:
    """The profiler's stopwatch drives the weights out of the caches before each call."""
    stopwatch = registry.backend("cpu").stopwatch(plan, [x])
    return lambda: statistics.median(stopwatch(1) for _ in range(7))


def compare(problem: Problem, suite: str, turns: int) -> dict[str, float]:
    """Prints a row, and returns our gains."""
    x, weight, bias = operands(problem)
    ours = kp.plan(problem, weight, bias, max_error=MAX_ERROR)
    wide = kp.plan(problem, weight, bias, picks.own_pick(problem))
    theirs = peer_calls(problem, x, weight, bias) if PEERS in TARGETS[suite] else {}
    results = {"ours": ours(x)} | {name: call()() for name, call in theirs.items()}
    wanted = wide(x)
    errors = {n: np.linalg.norm(y - wanted) / np.linalg.norm(wanted) for n, y in results.items()}
    for name, error in errors.items():
        if not error <= (MAX_ERROR if name == "ours" else MOST_PEER_ERROR):
            raise SystemExit(f"{name} is wrong on {problem}: its relative error is {error:.1e}")
    timer = from_memory if suite == "skinny" else lambda plan, x: burst(partial(plan, x))
    timers = {"ours": timer(ours, x), FLOAT32: timer(wide, x)}
    times = Turns(timers | {name: burst(call) for name, call in theirs.items()}, turns)
    gains = {FLOAT32: times.gain("ours", FLOAT32)}
    row = [OPERATIONS[problem.op].label(problem), picks.short(ours.kernel), f"{errors['ours']:.1e}"]
    row += [times.ms("ours"), gains[FLOAT32]]
    if theirs:
        best = min(theirs, key=partial(times.gain, "ours"))
        gains[PEERS] = times.gain("ours", best)
        row += [best, f"{errors[best]:.1e}", gains[PEERS]]
    timing.print_row(row)
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: {' '.join(SUITES)}")
    parser.add_argument("--short", action="store_true", help="7 turns, and fewer layers")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite named {min(unknown)}: choose from {', '.join(SUITES)}")
    capabilities, met = ", ".join(picks.HOST.capabilities) or "neither VNNI nor bfloat16", True
    print(f"{picks.HOST.name}, with {capabilities}")
    for suite in options.suites or SUITES:
        problems, turns = (SUITES[suite][:16], 7) if options.short else (SUITES[suite], 15)
        of_peers = (PEERS, "its error", "over it") if PEERS in TARGETS[suite] else ()
        timing.print_header("layer", "pick", "error", "ms", f"over {FLOAT32}", *of_peers)
        rows = [compare(problem, suite, turns) for problem in problems]
        for rival, target in TARGETS[suite].items():
            title, gains = f"{suite}, over {rival}", [row[rival] for row in rows]
            if BFLOAT16:
                met &= timing.report_target(title, gains, target)
            else:
                print(
                    f"{title}: {statistics.geometric_mean(gains):.2f}; target {target}: not judged"
                )
    if not BFLOAT16:
        print(
            "\nThis processor has no bfloat16: the peers ran in float32, and no target is judged."
        )
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
