"""The CPUs that this process may use, once OpenMP has bound its threads.

With OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY set, libgomp divides the CPUs into places as it
loads, and binds the loading thread to the first. That thread's mask then understates the process,
and so does that of whatever inherits it: a thread, a child, or another package's copy of libgomp.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_HAS_MASKS = hasattr(os, "sched_getaffinity")
_MAPPED_LIBGOMP = re.compile(rb" (/.*/libgomp[\w.-]*)$", re.MULTILINE)


def places(runtime: ctypes.CDLL) -> list[set[int]]:
    """The sets of CPUs to which an OpenMP runtime binds threads; none if it does not bind."""
    found = []
    for place in range(runtime.omp_get_num_places()):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        found.append(set(cpus))
    return found


def allowed_cpus() -> set[int]:
    """The calling thread's mask, with the CPUs that any loaded libgomp has bound it away from."""
    if not _HAS_MASKS:
        return set(range(os.cpu_count() or 1))
    cpus = set(os.sched_getaffinity(0))
    for path in set(_MAPPED_LIBGOMP.findall(Path("/proc/self/maps").read_bytes())):
        cpus = cpus.union(*places(ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)))
    return cpus


def unbind() -> None:
    """Lets the calling thread run on every allowed CPU again."""
    if _HAS_MASKS:
        os.sched_setaffinity(0, allowed_cpus())


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """A child or a library that the block starts gets every allowed CPU."""
    if not _HAS_MASKS or (bound := os.sched_getaffinity(0)) == allowed_cpus():
        yield
        return
    unbind()
    try:
        yield
    finally:
        os.sched_setaffinity(0, bound)


def count_cores(cpus: Iterable[int], root: Path = Path("/")) -> int:
    """The physical cores under these CPUs. A CPU whose siblings are not listed counts as one."""
    folder = root / "sys/devices/system/cpu"
    lists = (folder / f"cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
    return len({path.read_text() if path.exists() else path for path in lists})
