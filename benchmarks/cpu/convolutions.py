"""Layers against PyTorch, ONNX Runtime, OpenVINO and ncnn.

python benchmarks/cpu/convolutions.py {3x3,other} [--every]
"""

import argparse
from functools import partial

import picks

# isort: split
import peers
import timing
from turns import Turns

import kernelpick as kp

FIRST_THREE = ("PyTorch", "ONNX Runtime", "OpenVINO")


def layer(n, c, size, k, taps, stride=1, dilation=1, groups=1):
    padding = 0 if taps == stride else dilation * (taps // 2)
    weight = (k, c // groups, taps, taps)
    return kp.Conv2d((n, c, size, size), weight, stride, padding, dilation, groups, layout="nhwc")


# C, H = W, K.
VGG16 = [(64, 224, 64), (64, 112, 128), (128, 112, 128), (128, 56, 256), (256, 56, 256)]
VGG16 += [(256, 28, 512), (512, 28, 512), (512, 14, 512)]
RESNET = [(64, 56, 64), (128, 28, 128), (256, 14, 256), (512, 7, 512)]
UNET = [(128, 128, 64), (256, 64, 128), (512, 32, 256), (1024, 16, 512)]

# C, H = W, K, filter, stride, dilation, groups.
OTHER = [
    (3, 224, 64, 7, 2),
    (3, 224, 32, 3, 2),
    (3, 224, 96, 4, 4),
    (64, 56, 128, 3, 2),
    (256, 28, 256, 3, 2),
    (256, 56, 512, 1, 2),
    (64, 56, 256, 1),
    (1024, 14, 256, 1),
    (24, 56, 144, 1),
    (512, 7, 2048, 1),
    (144, 56, 144, 3, 1, 1, 144),
    (96, 112, 96, 3, 2, 1, 96),
    (672, 14, 672, 5, 1, 1, 672),
    (192, 28, 192, 7, 1, 1, 192),
    (64, 27, 192, 5),
    (48, 35, 64, 5),
    (256, 33, 256, 3, 1, 2),
    (512, 33, 256, 3, 1, 12),
    (128, 56, 128, 3, 1, 1, 32),
    (512, 14, 512, 3, 1, 1, 32),
]

SUITES = {
    "3x3": [layer(n, *sizes, 3) for n in (1, 8) for sizes in VGG16 + RESNET + UNET],
    "other": [layer(n, *sizes) for n in (1, 8) for sizes in OTHER],
}


def compare(problem: kp.Conv2d, every: bool) -> tuple[float, float]:
    """Prints a row, and returns the speed-ups over the first three peers and over ncnn."""
    x, weight, bias = picks.conv_operands(problem)
    pick = picks.own_pick(problem)
    names = {pick, *(picks.own_kernels(problem, 2) if every else ())}
    ours = {name: partial(kp.plan(problem, weight, bias, name), x) for name in names}
    theirs = {}
    for peer in (peers.pytorch, peers.onnx_runtime, peers.open_vino, peers.ncnn_net):
        theirs |= peer(problem, x, weight, bias, picks.HOST.threads)
    expected = ours[pick]()
    for name, call in theirs.items():
        picks.expect_same(name, call()(), expected)
    times = Turns.of_calls(ours | theirs)
    best = [times.fastest(n for n in theirs if n.startswith(p)) for p in (*FIRST_THREE, "ncnn")]
    ratios = times.gain(pick, times.fastest(best[:3])), times.gain(pick, best[3])
    row = [picks.describe(problem), picks.short(pick), *map(times.ms, (pick, *best)), *ratios]
    timing.print_row(row + [picks.ranking(times.ms, names)] * every)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--every", action="store_true", help="also rank our other kernels")
    options = parser.parse_args()
    print(picks.HOST.name)
    timing.print_header(
        "layer", "pick", "ours, ms", *FIRST_THREE, "ncnn", "over three", "over ncnn"
    )
    three, ncnn = zip(*(compare(p, options.every) for p in SUITES[options.suite]), strict=True)
    if options.suite == "3x3":
        met = [
            timing.report_target("over the fastest of three", three, 2.7),
            timing.report_target("over ncnn", ncnn, 1.5),
        ]
    else:
        met = [
            timing.report_target("over the fastest of three", three, 1.15),
            timing.report_target("the worst layer", [min(three)], 0.85),
        ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
