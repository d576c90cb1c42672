"""The number of threads follows quotas, affinity and settings."""

import os
import subprocess
import sys

import pytest

import kernelpick as kp
from kernelpick import _native
from kernelpick.kernels import affinity, registry
from kernelpick.kernels.cpu import host
from kernelpick.kernels.devices import Device, device_name
from kernelpick.selector.profiling.worker import KernelFailure, Worker

CPUS = sorted(affinity.allowed_cpus())[:2]
two_cpus = pytest.mark.skipif(
    sys.platform != "linux" or min(len(CPUS), _native.host_threads(2)) < 2,
    reason="needs Linux and two CPUs",
)
# Prints its threads, its own mask, its child's mask, and its own mask again.
BOUND_PROGRAM = """
import os, sys
os.sched_setaffinity(0, {cpus})
{first}
from kernelpick.kernels.cpu import host
from kernelpick.selector import processes
print(host.describe_host().threads, sorted(os.sched_getaffinity(0)))
child = processes.start("json.tool")  # It waits for its input, and does not load OpenMP.
print(sorted(os.sched_getaffinity(child.pid)), sorted(os.sched_getaffinity(0)))
processes.stop(child)
"""


@pytest.fixture
def threads_of_96(tmp_path, monkeypatch):
    """The threads of a machine with 96 CPUs and the given control-group files."""
    for name in ("KERNELPICK_THREADS", "OMP_NUM_THREADS", "OMP_THREAD_LIMIT"):
        monkeypatch.delenv(name, raising=False)

    def threads(files):
        for name, text in files.items():
            path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
        return _native.host_threads(96, str(tmp_path))

    return threads


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cgroup": "0::/pod/app", "pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 1"}, 2),
        ({"cgroup": "0::/a:b/c", "a:b/cpu.max": "5 1", "a:b/c/cpu.max": "4 1"}, 4),
        ({"cgroup": "0::/", "cpu.max": "150000 100000"}, 2),
        (
            {
                "cgroup": "5:memory:/x\n4:cpu,cpuacct:/elsewhere",
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        ({"cgroup": "4:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, 96),
        ({"cgroup": "4:cpuset:/", "cpu/cpu.cfs_quota_us": "1", "cpu/cpu.cfs_period_us": "1"}, 96),
    ],
)
def test_quotas_are_read_from_either_cgroup_version(threads_of_96, files, threads):
    assert threads_of_96(files) == threads


def test_the_tightest_limit_holds(threads_of_96, monkeypatch):
    assert threads_of_96({}) == 96
    monkeypatch.setenv("OMP_NUM_THREADS", " 8,2")
    assert threads_of_96({}) == 8
    monkeypatch.setenv("OMP_THREAD_LIMIT", "6")
    assert threads_of_96({}) == 6
    assert threads_of_96({"cgroup": "0::/", "cpu.max": "2 1"}) == 2
    monkeypatch.setenv("KERNELPICK_THREADS", "5")
    assert host.describe_host().name.endswith("-5t")


@pytest.mark.parametrize(
    ("processor", "start"),
    [
        ("Intel(R) Core(TM) i7-8700 CPU @ 3.20GHz f6m158", "intel-core-i7-8700-cpu-3-20ghz-f6m158"),
        (" AMD EPYC f23m49", "amd-epyc-f23m49"),
        ("x86_64  (rev) ", "x86_64-rev"),
    ],
)
def test_a_name_is_spelled_as_other_devices_are(processor, start):
    name = host.with_threads(Device("", "cpu", processor, "avx2"), 8).name
    assert name == f"{start}-avx2-8t" == device_name(processor, "avx2", "8t")


@pytest.mark.parametrize(
    ("name", "value"), [("KERNELPICK_THREADS", "0"), ("KERNELPICK_ISA", "mmx")]
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(kp.DeviceError, match=f"{name}={value}"):
        host.describe_host()


def run_with(settings, first=""):
    ignored = ("OMP_", "GOMP_", "KERNELPICK_THREADS")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ignored)} | settings
    command = [sys.executable, "-P", "-c", BOUND_PROGRAM.format(cpus=CPUS, first=first)]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


@two_cpus
@pytest.mark.parametrize(
    ("settings", "first", "threads"),
    [
        ({"OMP_PROC_BIND": "true"}, "", 2),
        ({"OMP_PROC_BIND": "close", "OMP_PLACES": "threads"}, "import torch", 2),
        ({"GOMP_CPU_AFFINITY": " ".join(map(str, CPUS))}, "", 2),
        ({"OMP_PROC_BIND": "master", "OMP_PLACES": "threads"}, "", 1),
        ({"OMP_PLACES": "threads", "OMP_THREAD_LIMIT": "1"}, "", 1),
    ],
)
def test_binding_hides_no_cpu_from_us_or_our_children(settings, first, threads):
    if first:
        pytest.importorskip("torch")
    assert run_with(settings, first) == [f"{threads} {CPUS[:1]}", f"{CPUS} {CPUS[:1]}"]


@two_cpus
def test_the_profiler_refuses_a_device_whose_threads_it_lacks(monkeypatch):
    monkeypatch.delenv("KERNELPICK_THREADS", raising=False)
    device, mask = host.with_threads(host.describe_host(), 2), os.sched_getaffinity(0)
    request = kp.Matmul(8, 8, 8), [registry.kernel("cpu.gemm.packed")], 300, float("inf")
    os.sched_setaffinity(0, CPUS[:1])
    try:
        with Worker(device) as worker, pytest.raises(KernelFailure, match="CPUs for only 1"):
            worker.measure(*request)
    finally:
        os.sched_setaffinity(0, mask)
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    with Worker(device) as worker:
        assert worker.measure(*request)[0].time_ms > 0


def test_hyperthreads_count_as_one_core(tmp_path):
    for cpu in range(4):
        path = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        path.parent.mkdir(parents=True)
        path.write_text(f"{cpu % 2},{cpu % 2 + 2}\n")
    counts = [affinity.count_cores(cpus, tmp_path) for cpus in (range(4), [0, 2], [0, 8, 9])]
    assert counts == [2, 1, 3]
