"""Whole models with max_error=2e-3, against OpenVINO as it comes and ONNX Runtime's int8.

python benchmarks/models/sixteen_bit.py [speed] [error] [--short] [--cache FOLDER]

`speed` times networks with random weights. `error` runs pretrained ones on real inputs. The targets
are against bfloat16, so they are judged only where OpenVINO computes in it.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import peers
import runtimes
import timing
import torch
from networks import build
from real_models import REAL_MODELS
from torch import Tensor, nn
from turns import Turns, burst

from kernelpick.kernels import registry
from kernelpick.kernels.plans import OBSERVERS, Plan
from kernelpick.torch import optimize

MAX_ERROR = 2e-3
# Over OpenVINO's bfloat16: in speed, and how many times smaller the error must be.
SPEED_TARGETS = {"vgg16": 2.2, "unet": 1.8, "resnet18": 1.4, "resnet50": 1.05}
ERROR_TARGET = 5
SHORT_MODELS = ("ResNet-50", "Whisper")
OURS, OPENVINO, INT8 = CONTENDERS = "kernelpick", "OpenVINO", "ONNX Runtime int8"


class Field(NamedTuple):
    """The contenders, ready to run one model on one input."""

    calls: dict[str, Callable[[], Any]]
    arithmetic: str
    """Ours, with each kind's share of the layers' multiplications."""
    precision: str
    """OpenVINO's."""

    def result(self, contender: str) -> Tensor:
        return torch.from_numpy(np.array(np.asarray(self.calls[contender]())))

    def verdict(self, target: object, met: bool) -> str:
        if "bfloat16" not in self.precision:
            return f"{target}: not judged"
        return f"{target}: {'met' if met else 'MISSED'}"


def field(model: nn.Module, x: Tensor, calibration: Tensor | None, stem: Path) -> Field:
    torch.compiler.reset()
    fast, threads = optimize(model, (x,), max_error=MAX_ERROR), torch.get_num_threads()
    path = runtimes.exported(model, x, stem)
    request = peers.OpenVino(path.read_bytes(), x.numpy(), threads, hint=None)
    int8 = runtimes.quantized(path, calibration).read_bytes()
    calls = {
        OURS: lambda: fast(x),
        OPENVINO: lambda: request()(),
        INT8: peers.onnx_runtime_session(int8, x.numpy(), threads),
    }
    return Field(calls, arithmetic_of(calls[OURS]), request.precision)


def arithmetic_of(call: Callable[[], Any]) -> str:
    flops: Counter[str] = Counter()

    def count(plan: Plan) -> None:
        flops[registry.kernel(plan.kernel).arithmetic(plan.problem)] += plan.problem.flops

    OBSERVERS.append(count)
    call()
    OBSERVERS.remove(count)
    return ", ".join(f"{name} {own / flops.total():.0%}" for name, own in flops.most_common())


def error_of(result: Tensor, wanted: Tensor) -> float:
    return float((result.double() - wanted).norm() / wanted.double().norm())


def compare_speed(name: str, turns: int, cache: Path) -> str:
    model, x = build(name, 1)
    contenders = field(model, x, torch.randn_like(x), cache / f"{name}_1")
    wanted = model(x)
    errors = [f"{error_of(contenders.result(each), wanted):.1e}" for each in CONTENDERS]
    times = Turns({each: burst(call, 0.1) for each, call in contenders.calls.items()}, turns)
    gain, target = times.gain(OURS, OPENVINO), SPEED_TARGETS[name]
    verdict = contenders.verdict(target, gain >= target)
    cells = [
        f"{times.ms(each):.1f} ({error})" for each, error in zip(CONTENDERS, errors, strict=True)
    ]
    row = [name, contenders.arithmetic, contenders.precision, *cells]
    timing.print_row([*row, times.gain(OURS, INT8), gain, verdict])
    return verdict


def compare_error(name: str, cache: Path) -> str:
    real = REAL_MODELS[name]()
    stem = cache / f"pretrained_{REAL_MODELS[name].__name__}"
    contenders = field(real.module, real.x, real.calibration, stem)
    wanted = real.module(real.x)
    classes, errors, same = real.classes(wanted), {}, {}
    for each in CONTENDERS:
        result = contenders.result(each)
        errors[each], same[each] = (
            error_of(result, wanted),
            int((real.classes(result) == classes).sum()),
        )
    ratio = errors[OPENVINO] / errors[OURS]
    verdict = contenders.verdict(
        ERROR_TARGET, ratio >= ERROR_TARGET and same[OURS] == classes.numel()
    )
    cells = [f"{errors[each]:.1e} ({same[each]}/{classes.numel()})" for each in CONTENDERS]
    timing.print_row([name, contenders.arithmetic, contenders.precision, *cells, ratio, verdict])
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="default: speed error")
    parser.add_argument("--short", action="store_true", help="5 turns, and 2 pretrained models")
    parser.add_argument("--cache", type=Path, help="keeps the peers' converted models")
    options = parser.parse_args()
    tables = options.tables or ["speed", "error"]
    if unknown := set(tables) - {"speed", "error"}:
        parser.error(f"there is no table named {min(unknown)}: choose from speed and error")
    host, verdicts = registry.backend("cpu").device(), []
    print(f"{host.name}, with {', '.join(host.capabilities) or 'neither VNNI nor bfloat16'}")
    precisions = "our arithmetic", "OpenVINO's"
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        cache = options.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        if "speed" in tables:
            print("\nMilliseconds a call at batch 1 (relative error against eager float32)")
            gains = "over int8", "over OpenVINO"
            timing.print_header("network", *precisions, *CONTENDERS, *gains, "target")
            turns = 5 if options.short else 15
            verdicts += [compare_speed(name, turns, cache) for name in SPEED_TARGETS]
        if "error" in tables:
            print("\nRelative error against eager float32 (top classes that are the same)")
            timing.print_header("model", *precisions, *CONTENDERS, "times less", "target")
            names = SHORT_MODELS if options.short else REAL_MODELS
            verdicts += [compare_error(name, cache) for name in names]
    if any("not judged" in verdict for verdict in verdicts):
        print("\nOpenVINO did not compute in bfloat16 here, so those targets are not judged.")
    sys.exit(any("MISSED" in verdict for verdict in verdicts))


if __name__ == "__main__":
    main()
