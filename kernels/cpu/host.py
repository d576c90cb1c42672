"""Describes the processor that this process runs on, by the rules in native/host.cpp."""

import ctypes
import dataclasses

from ... import _native
from .. import affinity
from ..devices import Device
from ..errors import DeviceError

MAX_THREADS = _native.MAX_THREADS
_BIND_TO_PRIMARY = 2  # OpenMP's omp_proc_bind_primary: every thread shares the first place.


def describe_host() -> Device:
    try:
        isa = _native.host_instruction_set()
    except ValueError as error:
        raise DeviceError(str(error)) from None
    cpu = Device("", "cpu", _native.host_processor(), isa, capabilities=_native.HOST_CAPABILITIES)
    return with_threads(cpu, host_threads())


def with_threads(cpu: Device, threads: int) -> Device:
    """The same processor with another number of threads, which makes it another device."""
    name = _native.cpu_name(cpu.processor, cpu.isa, threads)
    return dataclasses.replace(cpu, name=name, threads=threads)


def host_threads() -> int:
    """One for each logical CPU that the kernels can use, unless a setting says otherwise."""
    openmp = ctypes.CDLL(_native.__file__)  # A handle also finds what its library links to.
    cpus = min(len(_kernel_cpus(openmp)), openmp.omp_get_thread_limit())
    try:
        return _native.host_threads(cpus)
    except ValueError as error:
        raise DeviceError(str(error)) from None


def _kernel_cpus(openmp: ctypes.CDLL) -> set[int]:
    places = affinity.places(openmp)
    if not places:
        return affinity.allowed_cpus()
    return places[0] if openmp.omp_get_proc_bind() == _BIND_TO_PRIMARY else set().union(*places)
