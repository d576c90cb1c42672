"""How the picks for networks' layers divide their work among 16, 64 and 128 threads.

It counts, and times nothing, so it runs on any machine.

python benchmarks/cpu/many_threads.py
"""

import statistics

import picks

# isort: split
import shares
import timing

from kernelpick.kernels.cpu.host import with_threads
from kernelpick.selector.choosing.dispatch import Selector
from kernelpick.training_data.networks import NETWORKS

NAMES = "resnet50 mobilenet-v2 unet yolo-v5s bert-base gpt2-decode hifi-gan-v2 cyclegan nnunet"
MOST_IMBALANCE, MOST_WORKSPACE = 1.3, 256 << 20  # The median's, and any layer's.


def main() -> None:
    networks = [NETWORKS[name] for name in NAMES.split()]
    layers = list(dict.fromkeys(p for each in networks for p in each.layers(1, each.sizes[0])))
    print(f"{len(layers)} layers, with {picks.HOST.isa}")
    timing.print_header("threads", "layers on fewer", "median imbalance", "over 1.5", "most MiB")
    selector, missed = Selector(None), False
    for threads in (16, 64, 128):
        device = with_threads(picks.HOST, threads)
        kernels = [selector.select(layer, device, vendor=False).kernel for layer in layers]
        counted = [shares.count(*pair, device) for pair in zip(kernels, layers, strict=True)]
        imbalances = [each.imbalance for each in counted]
        median, most = statistics.median(imbalances), max(each.workspace for each in counted)
        fewer = sum(each.threads < threads for each in counted)
        uneven = sum(each > 1.5 for each in imbalances)
        timing.print_row([threads, fewer, median, uneven, most >> 20])
        missed |= median > MOST_IMBALANCE or most > MOST_WORKSPACE
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
