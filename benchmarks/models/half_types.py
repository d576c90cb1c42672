"""Models in bfloat16 and float16, and under CPU autocast, against eager PyTorch in the same type.

python benchmarks/models/half_types.py [MODEL…] [--modes MODE…] [--batch N…] [--turns N]

None may be slower than eager. Weights are random. MiniLM needs `transformers`.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import timing
import torch
from networks import NETWORKS, build
from torch import Tensor, nn
from turns import Turns, burst

from kernelpick.kernels.plans import OBSERVERS, Plan
from kernelpick.torch import optimize

MODES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "autocast": torch.float32}


def minilm(batch: int) -> tuple[nn.Module, Tensor]:
    import transformers

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    model = transformers.BertModel(transformers.BertConfig(**sizes, return_dict=False))
    return model.eval(), torch.randint(1000, (batch, 32))


def compare(name: str, mode: str, batches: list[int], turns: int) -> bool:
    model, inputs = minilm(max(batches)) if name == "minilm" else build(name, max(batches))
    model.to(MODES[mode])
    if inputs.is_floating_point():  # Eager PyTorch gets its better layout.
        model.to(memory_format=torch.channels_last)
        inputs = inputs.to(MODES[mode], memory_format=torch.channels_last)
    gains = []
    with torch.autocast("cpu", enabled=mode == "autocast"):
        fast = optimize(model, inputs[: batches[0]])
        for x in (inputs[:batch] for batch in batches):
            plans: list[Plan] = []
            OBSERVERS.append(plans.append)
            ours = fast(x)[0].float()
            OBSERVERS.pop()
            wanted = model(x)[0].float()
            error = float((ours - wanted).norm() / wanted.norm())
            timers = {
                "kernelpick": burst(lambda x=x: fast(x)),
                "eager": burst(lambda x=x: model(x)),
            }
            times = Turns(timers, turns)
            gains.append(times.gain("kernelpick", "eager"))
            row = [name, mode, len(x), len(plans), f"{error:.1e}"]
            timing.print_row([*row, *map(times.ms, timers), gains[-1]])
    return min(gains) >= 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="default: minilm resnet50")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.models) - {"minilm", *NETWORKS}:
        parser.error(f"there is no model named {min(unknown)}")
    print(f"Milliseconds a call, {torch.get_num_threads()} threads")
    columns = "layers on kernels", "difference", "kernelpick", "eager", "gain"
    timing.print_header("model", "mode", "batch", *columns)
    with torch.no_grad():
        met = [
            compare(name, mode, options.batch, options.turns)
            for name in options.models or ("minilm", "resnet50")
            for mode in options.modes
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
