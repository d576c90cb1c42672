"""Frees a model's original weights, once the kernels have their own forms of them.

The originals move to a file without a name, which is mapped in their place. So nothing is lost:
whatever needs them again, such as a layer that stays with PyTorch or `state_dict`, reads them back.
"""

import ctypes
import itertools
import mmap
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, nn

from ..kernels.errors import OperandError

_ALIGNMENT = 64
_INTERVAL_S = 1.0
"""Between releases. The weights that every call reads pay a page fault after each."""


class WeightFile:
    def __init__(self, model: nn.Module) -> None:
        """If it raises, the model is as it was."""
        groups = _by_storage(model)
        # /tmp is often in memory.
        folder = os.environ.get("TMPDIR") or (
            "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
        )
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                if _is_in_memory(file):
                    raise OSError("that folder is itself in memory")
                offsets = [_append(file, group[0].untyped_storage()) for group in groups]
                _write_through(file)
                self._mapping = mmap.mmap(file.fileno(), 0)
        except OSError as error:
            raise OperandError(
                f"cannot free the weights by moving them to {folder or tempfile.gettempdir()}: "
                f"{error}. Set TMPDIR to a folder on a disk that has room for them"
            ) from error
        for group, offset in zip(groups, offsets, strict=True):
            self._move(group, offset)
        self._due = 0.0
        self.release()
        self.expect_reads()

    def _move(self, tensors: list[Tensor], offset: int) -> None:
        count = tensors[0].untyped_storage().nbytes()
        mapped = torch.frombuffer(self._mapping, dtype=torch.uint8, count=count, offset=offset)
        for tensor in tensors:
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            with torch.inference_mode(tensor.is_inference()):
                empty = torch.empty(0, dtype=tensor.dtype)
                tensor.data = empty.set_(mapped.untyped_storage(), *place)

    def expect_reads(self) -> None:
        """Weights are about to be transformed, so the next release must not wait."""
        self._due = 0.0

    def release_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.release()

    def release(self) -> None:
        """Gives the system the pages that have been read back."""
        self._mapping.madvise(mmap.MADV_DONTNEED)  # It is shared, so writes are kept.
        # glibc keeps freed memory, as of the originals and of transforms, until it is asked.
        if not self._due and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
        self._due = time.monotonic() + _INTERVAL_S


def _by_storage(model: nn.Module) -> list[list[Tensor]]:
    """The smallest first: norms' weights, which every call reads, then share their pages."""
    groups: dict[int, list[Tensor]] = defaultdict(list)
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_quantized
        if not (is_plain and tensor.layout == torch.strided and tensor.numel()):
            continue
        if not tensor.is_cpu:
            raise OperandError(f"cannot free {name}: it is on {tensor.device}, not on the CPU")
        if tensor.is_shared():
            raise OperandError(f"cannot free {name}: its memory is shared with other processes")
        groups[tensor.untyped_storage().data_ptr()].append(tensor)
    if not groups:
        raise OperandError("cannot free the weights of a model that has none")
    for group in groups.values():
        group.sort(key=lambda tensor: -tensor.untyped_storage().nbytes())
    return sorted(groups.values(), key=lambda group: group[0].untyped_storage().nbytes())


def _append(file: IO[bytes], storage: torch.UntypedStorage) -> int:
    """Returns where its bytes begin."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.write((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
    return offset


def _write_through(file: IO[bytes]) -> None:
    """Until its pages are on the disk, the system cannot take them back."""
    file.flush()
    os.fsync(file.fileno())


def _is_in_memory(file: IO[bytes]) -> bool:
    mounts, device = Path("/proc/self/mountinfo"), os.fstat(file.fileno()).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    return mounts.exists() and any(
        line.split()[2] == number and line.partition(" - ")[2].startswith(("tmpfs", "ramfs"))
        for line in mounts.read_text().splitlines()
    )
