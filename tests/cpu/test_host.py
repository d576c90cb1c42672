"""The number of threads follows quotas, affinity and settings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kernelpick as kp
from kernelpick.kernels import affinity, registry
from kernelpick.kernels.cpu import host
from kernelpick.selector.profiling.worker import KernelFailure, Worker

CPUS = sorted(affinity.allowed_cpus())[:2]
two_cpus = pytest.mark.skipif(
    sys.platform != "linux" or min(len(CPUS), *host.cpu_quotas(Path("/")), 2) < 2,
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
def large_host(monkeypatch):
    for name in ("KERNELPICK_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    monkeypatch.setattr(host, "cpu_quotas", lambda _: [])


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        (
            {"cgroup": "0::/pod/app", "pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 1"},
            [2],
        ),
        ({"cgroup": "0::/", "cpu.max": "150000 100000"}, [2]),
        (
            {
                "cgroup": "5:memory:/x\n4:cpu,cpuacct:/elsewhere",
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            [3],
        ),
        ({"cgroup": "4:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, []),
    ],
)
def test_quotas_are_read_from_either_cgroup_version(tmp_path, files, quotas):
    for name, text in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert list(host.cpu_quotas(tmp_path)) == quotas


def test_the_tightest_limit_holds(large_host, monkeypatch):
    assert host.describe_host().threads == 96
    monkeypatch.setenv("OMP_NUM_THREADS", "8,2")
    assert host.describe_host().threads == 8
    monkeypatch.setattr(host, "cpu_quotas", lambda _: [4, 2])
    assert host.describe_host().threads == 2
    monkeypatch.setenv("KERNELPICK_THREADS", "5")
    assert host.describe_host().name.endswith("-5t")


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
