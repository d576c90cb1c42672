"""`optimize(model).generate` against eager PyTorch's, on pretrained models in float32.

python benchmarks/models/generate.py [MODEL…] [--tokens N] [--turns N] [--wide]

Times are of whole requests, prompt included, for each new token. "new size" is the first request
with another length of prompt, over the next such request. It needs `transformers` and its hub.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import timing
import torch
import transformers
from real_models import SENTENCES
from turns import Turns

from kernelpick.torch import optimize

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "t5-small": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "whisper-tiny": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
}
BUDGETS = {"float32": None, "max_error=2e-3": 2e-3}
# Over eager PyTorch, for each budget. The other models must not be slower than it.
TARGETS = {"distilgpt2": (1.5, 2.5)}


def prompt(name: str, batch: int, length: int) -> dict[str, torch.Tensor]:
    if name == "whisper-tiny":  # Its input has one length.
        return {"input_features": torch.randn(batch, 80, 3000) / 4}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][0])
    texts = [SENTENCES[i % len(SENTENCES)] for i in range(batch)]
    return dict(tokenizer(texts, return_tensors="pt", truncation=True, max_length=length))


def milliseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def compare(name: str, shapes: list[tuple[int, int]], tokens: int, turns: int) -> bool:
    path, loader = MODELS[name]
    model = getattr(transformers, loader).from_pretrained(path, dtype=torch.float32).eval()
    modules = {budget: optimize(model, max_error=error) for budget, error in BUDGETS.items()}
    met = True
    for batch, beams in shapes:
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "num_beams": beams}
        inputs, shorter = prompt(name, batch, 16), prompt(name, batch, 13)
        calls = {
            key: functools.partial(module.generate, **inputs, **options, do_sample=False)
            for key, module in {"eager": model, **modules}.items()
        }
        results = {key: call() for key, call in calls.items()}
        timers = {key: functools.partial(milliseconds, call) for key, call in calls.items()}
        times = Turns(timers, turns)
        for budget, target in zip(BUDGETS, TARGETS.get(name, (1, 1)), strict=True):
            first, second = (
                milliseconds(functools.partial(calls[budget], **shorter)) for _ in range(2)
            )
            gain, same = times.gain(budget, "eager"), torch.equal(results[budget], results["eager"])
            target = target if (batch, beams) == (1, 1) else 1
            good = gain >= target and (same or BUDGETS[budget] is not None)
            row = [name, batch, beams, budget, *(times.ms(k) / tokens for k in (budget, "eager"))]
            verdict = f"{target}: {'met' if good else 'MISSED'}"
            timing.print_row([*row, gain, first / second, "yes" if same else "no", verdict])
            met &= good
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--wide", action="store_true", help="also a batch of 8, and 4 beams")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model named {min(unknown)}")
    torch.manual_seed(0)
    shapes = [(1, 1), (8, 1), (1, 4)] if options.wide else [(1, 1)]
    print(f"Milliseconds a token, {torch.get_num_threads()} threads")
    columns = "kernelpick", "eager", "gain", "new size", "same tokens", "target"
    timing.print_header("model", "batch", "beams", "budget", *columns)
    met = [
        compare(name, shapes, options.tokens, options.turns) for name in options.models or MODELS
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
