"""Whole models against the fastest of eager PyTorch, torch.compile, ONNX Runtime and OpenVINO.

python benchmarks/models/whole_models.py [NETWORK…] [--batch N…] [--cache FOLDER]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import runtimes
import timing
import torch
from networks import NETWORKS, build

from kernelpick.torch import optimize

# Over the fastest peer. The other networks must not be slower than eager PyTorch.
TARGETS = {"vgg16": 2.3, "unet": 1.8, "resnet18": 1.4, "resnet50": 1.1}
PEERS = ("eager", "torch.compile", "ONNX Runtime", "OpenVINO")
COLUMNS = ("kernelpick", *PEERS, "ncnn")
MAX_ERROR = 1e-4


def contenders(name: str, batch: int, cache: Path) -> dict[str, runtimes.Call]:
    """Each has been run once, and gave eager PyTorch's result."""
    model, x = build(name, batch)
    torch.compiler.reset()
    fast = optimize(model, (x,))
    calls = {"kernelpick": lambda: fast(x)} | runtimes.eager(model, x) | runtimes.inductor(model, x)
    calls |= runtimes.from_onnx(model, x, cache / f"{name}_{batch}")
    if name != "vit_b16":  # Its attention does not convert.
        calls |= runtimes.from_pnnx(model, x, cache / name)
    wanted = model(x).numpy()
    for contender, call in calls.items():
        error = np.linalg.norm(np.asarray(call()) - wanted) / np.linalg.norm(wanted)
        if not error < MAX_ERROR:
            raise SystemExit(f"{contender} is wrong on {name}: its relative error is {error:.1e}")
    return calls


def measure(name: str, batch: int, calls: dict[str, runtimes.Call], rounds: int) -> bool:
    ms: dict[str, float] = {}
    for contender, time_ms in timing.race(calls, rounds, burst_s=0.1).items():
        runtime = contender.partition("/")[0]
        ms[runtime] = min(time_ms, ms.get(runtime, time_ms))
    gain = min(ms[peer] for peer in PEERS) / ms["kernelpick"]
    met = gain >= TARGETS[name] if name in TARGETS else ms["kernelpick"] <= ms["eager"]
    target = f"{TARGETS.get(name, 'eager')}: {'met' if met else 'MISSED'}"
    times = (f"{ms[c]:.{1 if ms[c] < 100 else 0}f}" if c in ms else "" for c in COLUMNS)
    timing.print_row([name, batch, *times, f"{gain:.2f}", target])
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", help=f"default: {', '.join(NETWORKS)}")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=5, help="0 only fills the cache")
    parser.add_argument("--cache", type=Path, help="keeps the peers' converted models")
    options = parser.parse_args()
    if unknown := set(options.networks) - set(NETWORKS):
        parser.error(f"there is no network named {min(unknown)}")
    met = True
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        cache = (options.cache or Path(scratch)).resolve()
        cache.mkdir(parents=True, exist_ok=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
        print(f"Milliseconds a call, float32, {torch.get_num_threads()} threads")
        timing.print_header("network", "batch", *COLUMNS, "gain", "target")
        for name in options.networks or NETWORKS:
            for batch in options.batch:
                calls = contenders(name, batch, cache)
                met &= not options.rounds or measure(name, batch, calls, options.rounds)
    sys.exit(not met)


if __name__ == "__main__":
    main()
