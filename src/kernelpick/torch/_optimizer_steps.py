"""Counts optimizers' writes to weights. A fused step leaves PyTorch's version counter alone.

The count is our own: raising the version would change what autograd does in the user's program.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import UntypedStorage
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

latest = 0
"""The number of the last step of any optimizer. While it stands, no storage needs looking up."""

_lock = threading.Lock()  # `latest` must not pass a step whose storages are still being noted.
_last_steps: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()


def last_step(storage: UntypedStorage) -> int:
    """The number of the last step that may have written this memory, through any tensor; or 0."""
    return _last_steps.get(storage, 0)


@functools.cache
def start_counting() -> None:
    # A compiled `step` must call the hook each time, and not trace it once.
    register_optimizer_step_post_hook(torch.compiler.disable(_count_step))


def _count_step(optimizer: Optimizer, *_arguments: Any) -> None:
    global latest
    # PyTorch's optimizers skip what has no gradient, so a frozen backbone keeps its kernels.
    # Another optimizer may write anything, and a hook may have cleared the gradients by now.
    skips = type(optimizer).__module__.startswith("torch.optim.")
    skips = skips and not optimizer._optimizer_step_post_hooks
    written = [
        parameter.untyped_storage()
        for group in optimizer.param_groups
        for parameter in group["params"]
        if not (skips and parameter.grad is None) and torch._C._has_storage(parameter)
    ]
    with _lock:
        _last_steps.update(dict.fromkeys(written, latest + 1))
        latest += 1
