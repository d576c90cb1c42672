"""The im2win kernels against im2col + OpenBLAS, on the twelve layers of Lu et al. (2023).

python benchmarks/cpu/im2win.py [--batch N]
"""

import argparse
import dataclasses
from functools import partial

import picks

# isort: split
import timing
from turns import Turns

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.training_data.networks import im2win_layers

PEER = "cpu.vendor.numpy_im2col"


def compare(problem: kp.Conv2d) -> tuple[float, float]:
    """The selector picks among the im2win kernels. The peer gets its better layout."""
    choice = kp.select(problem, explain=True)
    ranked = [choice.kernel, *(other.kernel for other in choice.alternatives)]
    pick = next(name for name in ranked if registry.kernel(name).family == "im2win")
    x, weight, bias = picks.conv_operands(problem)
    planar = dataclasses.replace(problem, layout="nchw")
    calls = {
        pick: partial(kp.plan(problem, weight, bias, pick), x),
        "nhwc": partial(kp.plan(problem, weight, bias, PEER), x),
        "nchw": partial(kp.plan(planar, weight, bias, PEER), x.copy(order="C")),
    }
    picks.expect_same(pick, calls[pick](), calls["nchw"]())
    times = Turns.of_calls(calls, 5)
    theirs = times.fastest(("nhwc", "nchw"))
    gain = times.gain(pick, theirs)
    spaces = [registry.kernel(name).workspace(problem, picks.HOST) / 1e6 for name in (pick, PEER)]
    timing.print_row([picks.describe(problem), times.ms(pick), times.ms(theirs), gain, *spaces])
    return gain, spaces[1] / spaces[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    print(f"{picks.HOST.name}; {picks.blas()}")
    timing.print_header("layer", "im2win, ms", "im2col, ms", "speed-up", "im2win, MB", "im2col, MB")
    speed, space = zip(*map(compare, im2win_layers(parser.parse_args().batch)), strict=True)
    met = [timing.report_target("speed", speed, 1.5), timing.report_target("workspace", space, 2)]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
