"""Whose timings and pins a layer uses, when PyTorch's thread count is not kernelpick's.

kernelpick's CPU device has a thread for each logical CPU that it may use. By default PyTorch has
one for each physical core, whatever the CPU quota. Both mean the whole machine, so they share the
device that `tune` and `select` use. A count that the user chose is a device of its own.
"""

import functools
import os
import warnings
from typing import NamedTuple

import torch

from ..kernels import affinity, registry
from ..kernels.cpu.host import with_threads
from ..kernels.devices import Device
from ..kernels.errors import KernelpickWarning
from ..selector.choosing.dispatch import default_selector

_with_threads = functools.cache(with_threads)


class Devices(NamedTuple):
    selecting: Device
    running: Device
    """It has no more threads than PyTorch, whose pool would otherwise be resized at each layer."""


def current_devices(backend: str) -> Devices:
    default = registry.backend(backend).device()
    if backend != "cpu" or (threads := torch.get_num_threads()) == default.threads:
        return Devices(default, default)
    own = _with_threads(default, threads)
    if threads in _default_thread_counts() and not _is_tuned(own):
        return Devices(default, own if threads < default.threads else default)
    _warn_once(own, default)
    return Devices(own, own)


@functools.cache
def _default_thread_counts() -> set[int]:
    """With MKL, PyTorch counts the cores that the process may use; without it, the machine's."""
    everything = range(os.cpu_count() or 1)
    return {affinity.count_cores(affinity.allowed_cpus()), affinity.count_cores(everything)}


def _is_tuned(device: Device) -> bool:
    """Whether the user has stored timings or rules for exactly this thread count."""
    state = default_selector().state(device)
    return bool(state.timings or state.rules)


@functools.cache
def _warn_once(own: Device, default: Device) -> None:
    warnings.warn(
        f"PyTorch's thread count is {own.threads}, so its layers use the timings and pins of "
        f"{own.name}, and not those of {default.name}, which tune, pin and select use here. "
        f"To make them one, set KERNELPICK_THREADS={own.threads} wherever you tune and run, "
        f"or call torch.set_num_threads({default.threads})",
        KernelpickWarning,
        stacklevel=2,
    )
