"""Describes the processor that this process runs on."""

import ctypes
import dataclasses
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from ... import _native
from .. import affinity
from ..devices import Device, device_name
from ..errors import DeviceError

MAX_THREADS = 1024
_BIND_TO_PRIMARY = 2  # OpenMP's omp_proc_bind_primary: every thread shares the first place.


def describe_host() -> Device:
    capabilities = _native.HOST_CAPABILITIES
    cpu = Device("", "cpu", _processor(), _instruction_set(), capabilities=capabilities)
    return with_threads(cpu, host_threads())


def with_threads(cpu: Device, threads: int) -> Device:
    """The same processor with another number of threads, which makes it another device."""
    name = device_name(cpu.processor, cpu.isa, f"{threads}t")
    return dataclasses.replace(cpu, name=name, threads=threads)


def _processor() -> str:
    """Virtual machines often give one name to many generations, so the numbers go with it."""
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return platform.processor() or platform.machine()
    pairs = (line.partition(":") for line in info.read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in pairs}
    if "cpu family" in fields:
        return f"{fields['model name']} f{fields['cpu family']}m{fields['model']}"
    return " ".join(
        [platform.machine(), *(fields.get(f"CPU {f}", "") for f in ("implementer", "part"))]
    )


def _instruction_set() -> str:
    available = _native.HOST_INSTRUCTION_SETS
    isa = os.environ.get("KERNELPICK_ISA") or available[0]
    if isa not in available:
        raise DeviceError(
            f"cannot use KERNELPICK_ISA={isa}: this processor runs {', '.join(available)}"
        )
    return isa


def host_threads() -> int:
    """One for each logical CPU that the kernels can use, unless a setting says otherwise."""
    if text := os.environ.get("KERNELPICK_THREADS"):
        if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
            raise DeviceError(
                f"cannot use KERNELPICK_THREADS={text}: it must be from 1 to {MAX_THREADS}"
            )
        return int(text)
    openmp = ctypes.CDLL(_native.__file__)  # A handle also finds what its library links to.
    limits = [len(_kernel_cpus(openmp)), openmp.omp_get_thread_limit(), *cpu_quotas(Path("/"))]
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        limits.append(int(outermost))
    return min(limits)


def _kernel_cpus(openmp: ctypes.CDLL) -> set[int]:
    places = affinity.places(openmp)
    if not places:
        return affinity.allowed_cpus()
    return places[0] if openmp.omp_get_proc_bind() == _BIND_TO_PRIMARY else set().union(*places)


def cpu_quotas(root: Path) -> Iterator[int]:
    """The CPU quota of this process's control group and of each above it, in whole CPUs."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            files = [mount / folder / name for name in names]
            if files[0].exists():
                quota, period = " ".join(file.read_text() for file in files).split()
                if quota.isdecimal():
                    yield math.ceil(int(quota) / int(period))
