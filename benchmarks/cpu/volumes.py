"""3-D layers and U-Nets, in float32 and with max_error=2e-3, against the other runtimes.

python benchmarks/cpu/volumes.py [layers] [NETWORK…] [--batch N] [--turns N] [--no-compile]
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import picks

sys.path.insert(0, str(Path(__file__).parents[1] / "models"))

# isort: split
import numpy as np
import peers
import runtimes
import timing
import torch
from torch import Tensor, nn
from torch.nn import functional
from turns import Turns, burst

from kernelpick.torch import optimize

MAX_ERROR = 2e-3
FLOAT32_TARGET, SIXTEEN_BIT_TARGET = 2.2, 1.9
OURS, OURS_16, AS_IT_COMES = "kernelpick", f"kernelpick at {MAX_ERROR}", "OpenVINO as it comes"
PEERS = ("eager", "torch.compile", "ONNX Runtime", "OpenVINO")

# C, D = H = W, K, filter, stride, groups.
LAYERS = [
    (1, 64, 32, 3, 1, 1),
    (16, 64, 16, 3, 1, 1),
    (32, 48, 32, 3, 1, 1),
    (64, 32, 64, 3, 1, 1),
    (128, 16, 128, 3, 1, 1),
    (256, 8, 256, 3, 1, 1),
    (32, 48, 64, 3, 2, 1),
    (32, 24, 32, 5, 1, 1),
    (96, 28, 96, 3, 1, 96),
]


class UNet3d(nn.Module):
    """With batch norm and pooling, or as in nnU-Net, with instance norm and strides."""

    def __init__(self, widths: tuple[int, ...], strided: bool = False) -> None:
        super().__init__()

        def block(c: int, k: int, stride: int = 1) -> nn.Module:
            layers: list[nn.Module] = []
            for inputs, step in ((c, stride), (k, 1)):
                norm = nn.InstanceNorm3d(k, affine=True) if strided else nn.BatchNorm3d(k)
                activation = nn.LeakyReLU(inplace=True) if strided else nn.ReLU(inplace=True)
                layers += [nn.Conv3d(inputs, k, 3, step, 1), norm, activation]
                nn.init.kaiming_normal_(layers[-3].weight)
            return nn.Sequential(*layers)

        self.strided = strided
        strides = [1] + [1 + strided] * (len(widths) - 1)
        self.down = nn.ModuleList(map(block, (1, *widths), widths, strides))
        self.widen = nn.ModuleList(nn.ConvTranspose3d(2 * k, k, 2, 2) for k in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * k, k) for k in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(x := block(x))
            x = x if self.strided else functional.max_pool3d(x, 2)
        x = self.down[-1](x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skips.pop(), widen(x)], dim=1))
        return self.head(x)


# Each with the edge of its input.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "unet": (partial(UNet3d, (32, 64, 128, 256)), 48),
    "narrow_unet": (partial(UNet3d, (16, 32, 64, 128)), 64),
    "nnunet": (partial(UNet3d, (32, 64, 128, 256), strided=True), 48),
}


def contenders(model: nn.Module, x: Tensor, compiled: bool) -> dict[str, runtimes.Call]:
    """Each has been run once, and gave eager PyTorch's result."""
    torch.compiler.reset()
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last_3d)
    last = x.contiguous(memory_format=torch.channels_last_3d)
    calls = {"eager/ncdhw": lambda: model(x), "eager/ndhwc": lambda: twin(last)}
    given = last if isinstance(model, nn.Conv3d) else x  # As a layer gets it inside a network.
    for name, limit in ((OURS, None), (OURS_16, MAX_ERROR)):
        calls[name] = partial(optimize(model, (given,), max_error=limit), given)
    with tempfile.TemporaryDirectory() as folder:
        calls |= runtimes.from_onnx(model, x, stem := Path(folder, "model"))
        exported = runtimes.exported(model, x, stem).read_bytes()
    request = peers.OpenVino(exported, x.numpy(), picks.HOST.threads, hint=None)
    calls[AS_IT_COMES] = lambda: request()()
    calls |= runtimes.inductor(model, x) if compiled else {}
    wanted = model(x).numpy()
    for name, call in calls.items():
        error = np.linalg.norm(np.asarray(call()) - wanted) / np.linalg.norm(wanted)
        if not error < {OURS_16: 2 * MAX_ERROR, AS_IT_COMES: 0.1}.get(name, 1e-4):
            raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}")
    return calls


def compare(title: str, calls: dict[str, runtimes.Call], turns: int) -> tuple[float, float]:
    """Prints a row, and returns the gains over the fastest in float32 and over OpenVINO's own."""
    times = Turns({name: burst(call) for name, call in calls.items()}, turns)
    forms = ([name for name in calls if name.partition("/")[0] == peer] for peer in PEERS)
    best = [min(names, key=times.ms, default="") for names in forms]
    fastest = min(filter(None, best), key=times.ms)
    gains = times.gain(OURS, fastest), times.gain(OURS_16, AS_IT_COMES)
    cells = (times.ms(name) if name else "" for name in (OURS, *best, OURS_16, AS_IT_COMES))
    timing.print_row([title, *cells, *gains])
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: layers {' '.join(NETWORKS)}")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--no-compile", action="store_true", help="leaves out torch.compile")
    options = parser.parse_args()
    parts = options.parts or ["layers", *NETWORKS]
    if unknown := set(parts) - {"layers", *NETWORKS}:
        parser.error(f"there is no network named {min(unknown)}")
    torch.manual_seed(0)
    print(f"{picks.HOST.name}: milliseconds a call at batch {options.batch}")
    timing.print_header("", OURS, *PEERS, OURS_16, AS_IT_COMES, "float32 gain", "16-bit gain")
    for c, edge, k, taps, stride, groups in LAYERS if "layers" in parts else ():
        layer = nn.Conv3d(c, k, taps, stride, taps // 2, groups=groups).eval()
        calls = contenders(layer, torch.randn(options.batch, c, edge, edge, edge), compiled=False)
        title = f"{c} → {k} on {edge}³, filter {taps}³, stride {stride}, groups {groups}"
        compare(title, calls, options.turns)
    gains = []
    for name in filter(NETWORKS.__contains__, parts):
        make, edge = NETWORKS[name]
        x = torch.randn(options.batch, 1, edge, edge, edge)
        calls = contenders(make().eval(), x, not options.no_compile)
        gains.append(compare(f"{name} on {edge}³", calls, options.turns))
    if gains:
        float32, sixteen_bit = zip(*gains, strict=True)
        met = timing.report_target("U-Nets in float32", float32, FLOAT32_TARGET)
        if "avx512_bf16" in picks.HOST.capabilities:
            met &= timing.report_target("against bfloat16", sixteen_bit, SIXTEEN_BIT_TARGET)
        sys.exit(not met)


if __name__ == "__main__":
    with torch.no_grad():
        main()
