"""What a plan's call adds to its kernel, and how time and workspace grow with the batch.

python benchmarks/cpu/scaling.py
"""

import dataclasses
from functools import partial

import picks

# isort: split
import timing
from turns import Turns

import kernelpick as kp
from kernelpick.kernels import registry

LAYERS = [
    kp.Conv2d((2, 64, 56, 56), (64, 64, 3, 3), padding=1, layout="nhwc"),
    kp.Conv2d((2, 256, 14, 14), (256, 256, 3, 3), padding=1, layout="nchw"),
    kp.Conv2d((2, 3, 224, 224), (64, 3, 7, 7), 2, 3, layout="nhwc"),
    kp.Conv2d((2, 1024, 14, 14), (256, 1024, 1, 1), layout="nhwc"),
    kp.Conv2d((8, 144, 56, 56), (144, 1, 3, 3), padding=1, groups=144, layout="nhwc"),
]
PRODUCTS = [kp.Matmul(8, 8, 8, 100_000), kp.Matmul(64, 64, 64, 1000)]
NOISE = 1.1


def overhead() -> float:
    """The call of a plan on the smallest of layers bounds all that it adds to any kernel."""
    layer = dataclasses.replace(LAYERS[0], input=(1, 64, 56, 56))
    tiny = kp.Conv2d((1, 1, 16, 16), (16, 1, 1, 1), layout="nhwc")
    calls = {}
    for name, problem in (("layer", layer), ("tiny", tiny)):
        x, weight, bias = picks.conv_operands(problem)
        calls[name] = partial(kp.plan(problem, weight, bias, picks.own_pick(problem)), x)
    times = Turns.of_calls(calls)
    share = times.gain("layer", "tiny")
    micros = times.ms("tiny") * 1e3
    print(f"{micros:.1f} µs: {share:.1%} of {picks.describe(layer)}; target under 2%")
    return share


def growth(problem: kp.Conv2d | kp.Matmul) -> float:
    if isinstance(problem, kp.Conv2d):
        title = f"{picks.describe(problem)}, {problem.layout}"
        larger = dataclasses.replace(problem, input=(10 * problem.input[0], *problem.input[1:]))
    else:
        title = f"{problem.batch} products of size {problem.m}"
        larger = dataclasses.replace(problem, batch=10 * problem.batch)
    calls, spaces = {}, []
    for name, p in (("small", problem), ("large", larger)):
        pick = picks.own_pick(p)
        spaces.append(registry.kernel(pick).workspace(p, picks.HOST))
        if isinstance(p, kp.Conv2d):
            x, weight, bias = picks.conv_operands(p)
            out = picks.random(p.output, layout=p.layout)
            calls[name] = partial(kp.plan(p, weight, bias, pick), x, out)
        else:
            calls[name] = partial(kp.plan(p, kernel=pick), *map(picks.random, [p.output] * 3))
    times = Turns.of_calls(calls)
    factors = times.gain("small", "large"), spaces[1] / max(spaces[0], 1)
    timing.print_row([title, times.ms("small"), times.ms("large"), factors[0], *spaces])
    return max(factors)


def main() -> None:
    print(picks.HOST.name)
    share = overhead()
    timing.print_header("problem", "ms", "at 10x the batch", "factor", "workspace, B", "at 10x")
    worst = max(map(growth, LAYERS + PRODUCTS))
    raise SystemExit(share >= 0.02 or worst > 10 * NOISE)


if __name__ == "__main__":
    main()
