"""Attention against PyTorch's fused kernel, in float32.

python benchmarks/cpu/attention.py [--every]
"""

import argparse
from functools import partial

import picks

# isort: split
import timing
import torch
from torch.nn.functional import scaled_dot_product_attention
from turns import Turns

import kernelpick as kp

TARGET = 1.1


def layer(batch, heads, queries, keys, width, group=1, **options) -> kp.Attention:
    query, key = (batch, heads, queries, width), (batch, heads // group, keys, width)
    return kp.Attention(query, key, layout="blhd" if queries > 1 else "bhld", **options)


LAYERS = {
    "MiniLM, 32 tokens": layer(1, 12, 32, 32, 32, mask=True),
    "BERT-base, batch 8": layer(8, 12, 128, 128, 64, mask=True),
    "ViT-B/16": layer(1, 12, 197, 197, 64),
    "Whisper-tiny's encoder": layer(1, 6, 1500, 1500, 64),
    "a VAE decoder": layer(1, 1, 1024, 1024, 512),
    "GPT-2, a prompt of 512": layer(1, 12, 512, 512, 64, causal=True),
    "GPT-2, a cache of 512": layer(1, 12, 1, 512, 64),
    "Llama 3, a cache of 4,096": layer(1, 32, 1, 4096, 128, group=4),
}


def operand(problem: kp.Attention, shape: tuple[int, ...]) -> torch.Tensor:
    values = torch.randn(shape)
    if problem.layout == "blhd":
        return values.transpose(1, 2).contiguous().transpose(1, 2)
    return values


def compare(title: str, problem: kp.Attention, every: bool) -> float:
    inputs = [operand(problem, shape) for shape in (problem.query, problem.key, problem.value)]
    inputs.append(torch.randn(problem.query[0], 1, 1, problem.depth) if problem.mask else None)
    pick = picks.own_pick(problem)
    names = {pick, *(picks.own_kernels(problem, 3) if every else ())}
    calls = {name: partial(kp.plan(problem, kernel=name), *inputs) for name in names}
    options = {"is_causal": problem.causal, "enable_gqa": problem.query[1] != problem.key[1]}
    calls["PyTorch"] = partial(scaled_dot_product_attention, *inputs, **options)
    picks.expect_same(pick, calls[pick]().numpy(), calls["PyTorch"]().numpy())
    times = Turns.of_calls(calls)
    ratio = times.gain(pick, "PyTorch")
    row = [title, picks.short(pick), times.ms(pick), times.ms("PyTorch"), ratio]
    timing.print_row(row + [picks.ranking(times.ms, names)] * every)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", action="store_true", help="also rank our other kernels")
    every = parser.parse_args().every
    torch.set_num_threads(picks.HOST.threads)
    print(picks.HOST.name)
    timing.print_header("layer", "pick", "ours, ms", "PyTorch", "speed-up")
    ratios = [compare(title, problem, every) for title, problem in LAYERS.items()]
    raise SystemExit(not timing.report_target("attention", ratios, TARGET))


if __name__ == "__main__":
    main()
