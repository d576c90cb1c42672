import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from postgres import unavailable

from kernelpick.kernels import registry
from kernelpick.kernels.errors import DeviceError
from kernelpick.selector.profiling.cluster import profile_on_cluster
from kernelpick.selector.profiling.measure import contenders
from kernelpick.selector.store.database import Store


def keep_ray_at_home(folder):
    """An environment in which Ray listens on loopback alone, and calls nobody."""
    # Without this file it asks the clouds' metadata servers where it is, statistics or not.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return os.environ | {
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # It would report that reports are off.
        # Patience for a slow machine, and less to start. A dead node refuses its checks at once.
        "RAY_raylet_start_wait_time_s": "300",
        "RAY_agent_register_timeout_ms": "300000",
        "RAY_worker_register_timeout_seconds": "300",
        "RAY_health_check_timeout_ms": "300000",
        "RAY_health_check_period_ms": "300",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def test_no_row_is_lost_or_doubled_when_an_actor_and_a_node_are_killed():
    if not importlib.util.find_spec("ray"):
        unavailable("Ray")
    if registry.backend("cpu").device().threads < 2:
        pytest.skip("one of its nodes needs two CPUs")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # Short enough for a socket's path.
        folder, program = Path(name), Path(__file__).with_name("ray_cluster.py")
        subprocess.run([sys.executable, program, folder], env=keep_ray_at_home(folder), check=True)
        report, store = json.loads((folder / "report.json").read_text()), Store(folder / "store.db")
        stored = [store.timings(name) for name in report["timings"]]
        by_command = Store(folder / "command.db").problem_counts()
    assert by_command == dict.fromkeys(report["timings"], 1)
    assert {address.removeprefix("::ffff:") for address in report["listening"]} == {"127.0.0.1"}
    assert report["killed"] == ["actor", "node"]
    assert sum("went on without node" in warning for warning in report["warnings"]) == 1
    assert len(report["passed_over"]) == 2  # Once for each kind of device.
    assert all("no kernel named 'unknown'" in cause for cause in report["passed_over"])
    assert sorted(timings.device.threads for timings in stored) == [1, 2]
    kernels = [kernel for kernel in registry.backend("cpu").kernels() if not kernel.missing()]
    for timings in stored:
        assert len(timings.rows) == 12
        assert len(timings) == report["timings"][timings.device.name]
        for problem, rows in timings.rows.items():
            due = contenders(problem, timings.device, kernels)
            timed = sorted(row.kernel for row in rows)
            # A 16-bit kernel is skipped where its counterpart's time shows that it would lose.
            assert timed == sorted(k.name for k in due if k.name in timed or not k.counterpart)
            assert all(row.time_ms > 0 for row in rows)
    # All three nodes are on one processor, so their measurements must take turns.
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(report["calls"]))


def test_it_starts_no_cluster_of_its_own(tmp_path):
    with pytest.raises(DeviceError, match="without a running cluster"):
        profile_on_cluster("local", Store(tmp_path / "store.db"), "cpu", lambda device: [], 1)
