"""The number of threads follows quotas, affinity and settings."""

import os

import pytest

import kernelpick as kp
from kernelpick.kernels.cpu import host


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
