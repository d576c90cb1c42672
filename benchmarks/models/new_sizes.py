"""ResNet-50 on ever new image sizes: what the first call at a size costs, and what memory does.

python benchmarks/models/new_sizes.py [--sizes 200] [--edges 400 599]
"""

import argparse
import random
import resource
import sys
import time

import numpy as np
import torch
from networks import build

from kernelpick.torch import optimize

# The most that a first call may take over a later one: in the median, and for 95% of the sizes.
TARGET, TARGET_95 = 1.15, 1.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=200)
    parser.add_argument("--edges", type=int, nargs=2, default=[400, 599], help="least and most")
    parser.add_argument("--later", type=int, default=2, help="calls after the first")
    options = parser.parse_args()
    edges = range(options.edges[0], options.edges[1] + 1)
    sizes = random.Random(0).sample([(h, w) for h in edges for w in edges], options.sizes)
    model, example = build("resnet50", 1)
    fast, first, later, peaks = optimize(model, (example,)), [], [], []
    with torch.no_grad():
        for size in sizes:
            x, stamps = torch.randn(1, 3, *size), []
            for _ in range(options.later + 1):
                stamps.append(time.perf_counter())
                fast(x)
            times = np.diff([*stamps, time.perf_counter()]) * 1e3
            first.append(times[0])
            later.append(np.median(times[1:]))
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    ratios = np.divide(first, later)
    median, high = np.percentile(ratios, [50, 95])
    print(f"first call {np.median(first):.1f} ms, later calls {np.median(later):.1f} ms (medians)")
    print(f"first over later: median {median:.2f}, 95% {high:.2f}, worst {ratios.max():.2f}")
    met = median <= TARGET and high <= TARGET_95
    print(f"targets: median {TARGET}, 95% {TARGET_95}: {'met' if met else 'MISSED'}")
    quarters = ", ".join(f"{peaks[len(peaks) * part // 4 - 1]:.0f}" for part in range(1, 5))
    print(f"peak resident MiB after each quarter of the sizes: {quarters}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
