"""The problems of the GPU check, in the order in which they are timed."""

import dataclasses
import random
from typing import NamedTuple

from kernelpick.kernels.devices import Device
from kernelpick.kernels.operations import Conv2d, Matmul
from kernelpick.kernels.problems import LAYOUTS, Problem
from kernelpick.training_data.networks import NETWORKS, im2win_layers

SMALL, SQUARE, STRASSEN = "small batches", "square products", "Strassen"
IM2WIN = "im2win"

_DTYPES = ("float32", "float16", "bfloat16")
_BATCHES = (1, 32, 128)
_SMALL_ELEMENTS = 1 << 24  # Of each operand, which is then well beyond any L2 cache.


class Job(NamedTuple):
    """One row of a table: a product, or a convolution in each layout."""

    section: str
    problems: tuple[Problem, ...]
    network: str = ""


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
    return [
        Job(section, tuple(dataclasses.replace(p, dtype=dtype, layout=x) for x in LAYOUTS), family)
        for section, family, layers in sources
        for p in layers
        if isinstance(p, Conv2d)
    ]


def jobs(device: Device) -> list[Job]:
    """The convolutions are shuffled, with float32 leaning to the front, so that any beginning is a
    fair sample. What would take over a quarter of the GPU's memory is left out.
    """
    rng = random.Random(0)
    layers = [job for dtype in _DTYPES for batch in _BATCHES for job in _convolutions(batch, dtype)]
    layers.sort(key=lambda job: rng.random() * (1 if job.problems[0].dtype == "float32" else 3))
    most = device.limits["memory_bytes"] // 4
    return [job for job in _products() + layers if job.problems[0].nbytes <= most]
