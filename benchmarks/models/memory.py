"""What `optimize` adds to a process, with and without `free_weights`. It needs Linux.

python benchmarks/models/memory.py [NETWORK…] [--max-error E]
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import timing
import torch
from networks import NETWORKS, build

from kernelpick.torch import optimize


def resident_mb() -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmRSS"].split()[0]) / 1024


@torch.no_grad()
def growth_mb(name: str, options: dict[str, object] | None) -> float:
    """From before the model is built until it has run at two sizes. Without options, in PyTorch."""
    optimize(torch.nn.Conv2d(3, 3, 3).eval(), torch.ones(1, 3, 8, 8))  # It loads the libraries.
    before = resident_mb()
    model, x = build(name, 2)
    module = model if options is None else optimize(model, x[:1], **options)
    for batch in (2, 1):
        module(x[:batch])
    return resident_mb() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", help="default: resnet50 vit_b16")
    parser.add_argument("--max-error", type=float)
    options = parser.parse_args()
    if unknown := set(options.networks) - set(NETWORKS):
        parser.error(f"there is no network named {min(unknown)}")
    limits = {"max_error": options.max_error}
    ways = {"eager": None, "optimize": limits, "free_weights": limits | {"free_weights": True}}
    print("Resident megabytes that a model adds to a process")
    timing.print_header("network", *ways)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in options.networks or ("resnet50", "vit_b16"):
            timing.print_row([name, *pool.map(growth_mb, [name] * len(ways), ways.values())])


if __name__ == "__main__":
    main()
