"""Whole models in ONNX Runtime, with the kernels and without, in paired turns.

python benchmarks/models/onnx_runtime.py [MODEL…] [--cache FOLDER] [--turns N] [--threads N]

The pretrained models come from the Hugging Face hub. A MODEL may also be any network of
more_networks.py, or an .onnx file with its inputs in an .npz file of the same name.
"""

import argparse
import functools
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import onnx
import onnxruntime
from turns import Turns

import kernelpick.onnx
from kernelpick.selector.workloads.onnx_samples import observe

onnxruntime.disable_telemetry_events()

Feed = dict[str, np.ndarray]

# Over ONNX Runtime: in float32, and with the error budget, which needs VNNI to reach its own.
TARGETS = {
    "unet": (2.2, 3.3),
    "resnet18": (1.5, 2.3),
    "resnet50": (1.25, 2.0),
    "mobilenet_v2": (1.05, 1.5),
    "minilm": (1.05, 1.5),
    "minilm_int8": (0.97, 0.97),
    "piper": (1.25, 1.8),
    "kokoro": (0.97, 0.97),
}
ANY_OTHER = 0.97, 0.97
BUDGET = 2e-3
MAX_ERRORS = {"float32": 1e-4, "budget": 1e-2}
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SPOKEN = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001


def _tokens(count: int, low: int, high: int) -> np.ndarray:
    return np.random.default_rng(0).integers(low, high, (1, count))


def _sentence() -> Feed:
    ids = _tokens(128, 1000, 30000)
    return {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def _phonemes() -> Feed:
    """With no noise, so that two runs can be compared."""
    codes = json.loads(_download("rhasspy/piper-voices", f"{VOICE}.json").read_bytes())
    ids = np.array([[codes["phoneme_id_map"][each][0] for each in "_".join(f"^{SPOKEN}$")]])
    scales = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}


def _styled_phonemes() -> Feed:
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    return {"input_ids": _tokens(12, 43, 69), "style": style, "speed": np.ones(1, np.float32)}


PRETRAINED: dict[str, tuple[str, str, Callable[[], Feed]]] = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", _sentence),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", _sentence),
    "piper": ("rhasspy/piper-voices", VOICE, _phonemes),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", _styled_phonemes),
}


def model_and_inputs(name: str, cache: Path) -> tuple[Path, Feed]:
    if name in PRETRAINED:
        repository, file, inputs = PRETRAINED[name]
        return _download(repository, file), inputs()
    path = Path(name) if name.endswith(".onnx") else cache / f"{name}.onnx"
    if not name.endswith(".onnx") and not path.exists():
        import more_networks
        import torch

        model, x = more_networks.build(name, 1)
        np.savez(path.with_suffix(".npz"), x=x.numpy())
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (x,), path, input_names=["x"], opset_version=20, dynamo=False)
    return path, dict(np.load(path.with_suffix(".npz")))


def with_steady_source(path: Path, feed: Feed) -> tuple[bytes, Feed]:
    """Kokoro, with the spectrum of its harmonic source as an input.

    That holds the phases of bins that are nearly empty, which any change of rounding flips: the
    whole model's sound differs by half between two of ONNX Runtime's own optimization levels.
    """
    model = onnx.load(path)
    readers = [node for node in model.graph.node if "noise_convs" in node.name]
    [source] = {node.input[0] for node in readers}
    spectrum = observe(path, feed, [source])[source]
    for node in readers:
        node.input[0] = "source"
    model.graph.input.append(onnx.helper.make_tensor_value_info("source", 1, spectrum.shape))
    return model.SerializeToString(), feed | {"source": spectrum}


def sessions(path: Path | bytes, threads: int) -> dict[str, Any]:
    """ONNX Runtime has all of its optimizations, and its threads spin between nodes."""

    def options(level: str = "ALL") -> Any:
        made = onnxruntime.SessionOptions()
        made.intra_op_num_threads, made.log_severity_level = threads, 3
        made.graph_optimization_level = getattr(
            onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
        )
        return made

    return {
        "blocked": onnxruntime.InferenceSession(path, options()),
        # This level leaves out the blocked layout, which does not always gain.
        "planar": onnxruntime.InferenceSession(path, options("EXTENDED")),
        "float32": kernelpick.onnx.InferenceSession(path, options()),
        "budget": kernelpick.onnx.InferenceSession(path, options(), max_error=BUDGET),
    }


def error_of(found: np.ndarray, wanted: np.ndarray) -> float:
    if found.shape != wanted.shape:
        return np.inf
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def measure(name: str, cache: Path, threads: int, count: int) -> bool:
    path, feed = model_and_inputs(name, cache)
    results = {}
    if name == "kokoro":
        steady, its_feed = with_steady_source(path, feed)
        results = {way: s.run(None, its_feed)[0] for way, s in sessions(steady, threads).items()}
    calls = {
        way: functools.partial(session.run, None, feed)
        for way, session in sessions(path, threads).items()
    }
    results = results or {way: call()[0] for way, call in calls.items()}
    turns = Turns.of_calls(calls, count)
    best = turns.fastest(("blocked", "planar"))
    cells, passed = [f"{Path(name).stem:16}{turns.ms(best):9.2f}"], True
    for way, target in zip(MAX_ERRORS, TARGETS.get(name, ANY_OTHER), strict=True):
        gain, error = turns.gain(way, best), error_of(results[way], results[best])
        faults = [f"under {target}"] if gain < target else []
        faults += [] if error <= MAX_ERRORS[way] else ["inexact"]
        cells.append(f"{turns.ms(way):9.2f} {gain:5.2f}x {error:7.0e} {', '.join(faults):20}")
        passed &= not faults
    print(*cells, flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TARGETS))
    parser.add_argument("--cache", type=Path, help="keeps the exported networks")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    print(f"ONNX Runtime {onnxruntime.__version__} on {args.threads} threads; times in ms")
    print(f"{'model':16}{'alone':>9} {'float32':>9}   gain   error {'':20} max_error={BUDGET}")
    with tempfile.TemporaryDirectory() as scratch:
        cache = args.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        passed = [measure(name, cache, args.threads, args.turns) for name in args.models]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
