"""Whole models of every kind, against eager PyTorch and other engines.

python benchmarks/models/every_kind.py [NETWORK…] [--batch N] [--compile] [--ncnn] [--cache FOLDER]

In float32 the gain is over the fastest of eager PyTorch, ONNX Runtime, OpenVINO and, if asked for,
torch.compile and ncnn. With max_error=2e-3 it is over OpenVINO as it comes. The targets
are for a run without ncnn.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import peers
import runtimes
import timing
import torch
from more_networks import NETWORKS, build
from turns import Turns, burst

from kernelpick.torch import optimize

# In float32, and with max_error=2e-3.
TARGETS = {
    **dict.fromkeys(("mobilenet_v2", "efficientnet_b0", "whisper"), (1.15, 1.0)),
    **dict.fromkeys(("minilm", "bert", "vit_b16"), (1.08, 1.0)),
    **dict.fromkeys(("resnet50", "detector"), (1.35, 1.2)),
    "vgg16": (2.3, 2.2),
    "unet": (1.8, 1.8),
    "resnet18": (1.4, 1.4),
    "vocoder": (1.3, 1.15),
    "vae_decoder": (2.2, 1.9),
}
OURS, NARROW, AS_IT_COMES = "kernelpick", "max_error=2e-3", "OpenVINO as it comes"
PEERS = ("eager", "torch.compile", "ONNX Runtime", "OpenVINO", "ncnn")
FOR_NCNN = ("vgg16", "unet", "resnet18", "resnet50", "mobilenet_v2")
MOST_ERROR = {NARROW: 2e-2, AS_IT_COMES: 0.5}


def contenders(name: str, options: argparse.Namespace, cache: Path) -> dict[str, runtimes.Call]:
    """Each has been run once, and gave eager PyTorch's result."""
    model, x = build(name, options.batch)
    torch.compiler.reset()
    fast, narrow = optimize(model, (x,)), optimize(model, (x,), max_error=2e-3)
    stem = cache / f"{name}_{options.batch}"
    graph = runtimes.exported(model, x, stem).read_bytes()
    request = peers.OpenVino(graph, x.numpy(), torch.get_num_threads(), hint=None)
    calls = {OURS: lambda: fast(x), NARROW: lambda: narrow(x), AS_IT_COMES: lambda: request()()}
    calls |= runtimes.eager(model, x) if x.ndim == 4 else {"eager": lambda: model(x)}
    calls |= runtimes.from_onnx(model, x, stem)
    calls |= runtimes.inductor(model, x) if options.compile else {}
    calls |= runtimes.from_pnnx(model, x, cache / name) if options.ncnn and name in FOR_NCNN else {}
    wanted = model(x).numpy()
    for contender, call in calls.items():
        error = np.linalg.norm(np.asarray(call()) - wanted) / np.linalg.norm(wanted)
        if not error < MOST_ERROR.get(contender, 1e-4):
            raise SystemExit(f"{contender} is wrong on {name}: its relative error is {error:.1e}")
    return calls


def measure(name: str, calls: dict[str, runtimes.Call], turns: int) -> bool:
    times = Turns({contender: burst(call, 0.04) for contender, call in calls.items()}, turns)
    best = {}
    for contender in sorted(calls, key=times.ms, reverse=True):
        best[contender.partition("/")[0]] = contender
    rival = times.fastest(best[peer] for peer in PEERS if peer in best)
    gains = times.gain(OURS, rival), times.gain(NARROW, AS_IT_COMES)
    met = [gain >= target for gain, target in zip(gains, TARGETS[name], strict=True)]
    verdicts = [
        f"{gain:.2f} ({target}: {'met' if reached else 'MISSED'})"
        for gain, target, reached in zip(gains, TARGETS[name], met, strict=True)
    ]
    wide = (times.ms(best[column]) if column in best else "" for column in (OURS, *PEERS))
    timing.print_row([name, *wide, verdicts[0], *map(times.ms, (NARROW, AS_IT_COMES)), verdicts[1]])
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", help=f"default: {', '.join(NETWORKS)}")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="adds a minute for each network")
    parser.add_argument("--ncnn", action="store_true")
    parser.add_argument("--cache", type=Path, help="keeps the peers' converted models")
    options = parser.parse_args()
    if unknown := set(options.networks) - set(NETWORKS):
        parser.error(f"there is no network named {min(unknown)}")
    met = True
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        cache = (options.cache or Path(scratch)).resolve()
        cache.mkdir(parents=True, exist_ok=True)
        print(f"Milliseconds a call at batch {options.batch}, {torch.get_num_threads()} threads")
        timing.print_header("network", OURS, *PEERS, "gain", NARROW, AS_IT_COMES, "gain")
        for name in options.networks or NETWORKS:
            met &= measure(name, contenders(name, options, cache), options.turns)
    sys.exit(not met)


if __name__ == "__main__":
    main()
