"""The problems of the GPU check, in the order in which they are timed."""

import dataclasses
import random
from typing import NamedTuple

from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import OPERATIONS, Conv2d, Matmul
from kernelpick.kernels.problems import LAYOUTS, Problem
from kernelpick.training_data.networks import NETWORKS, im2win_layers

SMALL, SQUARE, STRASSEN = "small batches", "square products", "Strassen"
IM2WIN, DEPTHWISE = "im2win", "depthwise"
THREE_BY_THREE = "3x3"

_DTYPES = ("float32", "float16", "bfloat16")
_BATCHES = (1, 32, 128)
_SMALL_ELEMENTS = 1 << 24  # Of each operand, which is then well beyond any L2 cache.


class Job(NamedTuple):
    """One row of a table: a product, or a convolution in each layout."""

    section: str
    problems: tuple[Problem, ...]
    network: str = ""

    @property
    def name(self) -> str:
        first = self.problems[0]
        return f"{self.section}: {OPERATIONS[first.op].label(first)}"

    @property
    def targets(self) -> set[str]:
        """Those that it counts towards. Any layer also counts towards the pick in its dtype."""
        p = self.problems[0]
        if isinstance(p, Matmul):
            counts = self.section != SQUARE or (p.dtype == "float32" and p.m >= 4096)
            return {self.section} if counts else set()
        targets = {f"pick {p.dtype}"}
        if p.dtype == "float32" and (p.weight[2], *p.stride, p.groups) == (3, 1, 1, 1):
            targets.add(THREE_BY_THREE)
        if (self.section, p.input[0], p.dtype) == (IM2WIN, 128, "float32"):  # As in the paper.
            targets.add(IM2WIN)
        return targets


def _products() -> list[Job]:
    small = [
        Matmul(size, size, size, _SMALL_ELEMENTS // size**2)
        for size in (2, 3, 4, 6, 8, 12, 16, 24, 32)
    ]
    square = [Matmul(size, size, size) for size in (1024, 4096, 8192)]
    square += [Matmul(4096, 4096, 4096, dtype=dtype) for dtype in _DTYPES[1:]]
    sections = ((SMALL, small), (SQUARE, square), (STRASSEN, [Matmul(16384, 16384, 16384)]))
    return [Job(section, (problem,)) for section, problems in sections for problem in problems]


def _convolutions(batch: int, dtype: str) -> list[Job]:
    sources = [(IM2WIN, IM2WIN, im2win_layers(batch))] + [
        (name, NETWORKS[name].family, NETWORKS[name].layers(batch, 224))
        for name in ("resnet50", "vgg16")
    ]
    mobile = NETWORKS["mobilenet-v2"]
    depthwise = [p for p in mobile.layers(batch, 224) if isinstance(p, Conv2d) and p.groups > 1]
    sources.append((DEPTHWISE, mobile.family, depthwise))
    return [
        Job(section, tuple(dataclasses.replace(p, dtype=dtype, layout=x) for x in LAYOUTS), family)
        for section, family, layers in sources
        for p in layers
        if isinstance(p, Conv2d)
    ]


def jobs(device: Device) -> list[Job]:
    """First comes one job for each target and each section, which reaches every family of kernels.

    The other convolutions are shuffled, with float32 leaning to the front, so that any beginning is
    a fair sample. What would take over a quarter of the GPU's memory is left out.
    """
    rng = random.Random(0)
    layers = [job for dtype in _DTYPES for batch in _BATCHES for job in _convolutions(batch, dtype)]
    layers.sort(key=lambda job: rng.random() * (1 if job.problems[0].dtype == "float32" else 3))
    most = device.limits["memory_bytes"] // 4
    fitting = [job for job in _products() + layers if job.problems[0].nbytes <= most]
    firsts: dict[tuple[str, str], Job] = {}
    for job in fitting:
        for goal in (("section", job.section), *(("target", name) for name in job.targets)):
            firsts.setdefault(goal, job)
    opening = sorted(firsts.values(), key=lambda job: (job.problems[0].flops, job.name))
    return list(dict.fromkeys(opening + fitting))
