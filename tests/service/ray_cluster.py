"""Profiles on a Ray cluster of its own, kills a part of it midway, and prints what happened.

The test runs this as a program, in an environment that keeps Ray on loopback.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import types
import warnings
from pathlib import Path

from ray.cluster_utils import Cluster

from kernelpick.kernels.operations import Matmul
from kernelpick.selector.profiling import cluster as spreading
from kernelpick.selector.store.database import Store
from kernelpick.selector.workloads.sampler import ProfilingTask

PROBLEMS = [Matmul(m, 24, 16) for m in range(1, 13)]
RAISING = Matmul(50, 24, 16)
# With no accelerator to count, Ray asks no cloud's metadata server about one.
NODE = {"node_ip_address": "127.0.0.1", "num_gpus": 0, "resources": {"TPU": 0}}
AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)


def main(folder):
    cluster = Cluster()
    nodes = {}
    os.environ["OMP_NUM_THREADS"] = "1"  # As `ray up` does. The first node must not heed it.
    for threads in (2, 1, 1):
        os.environ["KERNELPICK_THREADS"] = "" if threads == 2 else "1"
        node = cluster.add_node(num_cpus=2, include_dashboard=False, **NODE, **agent_ports())
        nodes[node.node_id] = threads
    del os.environ["KERNELPICK_THREADS"]
    doomed = next(n for n in cluster.worker_nodes if nodes[n.node_id] == 1)
    calls, killed, waited_for = [], [], spreading._RemoteWorker._result

    def result(worker, call, limit):
        """Strikes while a measurement is under way."""
        if sys._getframe(1).f_code.co_name != "measure":
            return waited_for(worker, call, limit)
        node, start = worker._node["NodeID"], time.monotonic()
        if node == doomed.node_id and "node" not in killed:
            killed.append("node")
            cluster.remove_node(doomed, allow_graceful=False)
        try:
            if nodes[node] == 2 and len(calls) > 2 and "actor" not in killed:
                killed.append("actor")
                os.kill(actor_pid(worker), signal.SIGKILL)
            return waited_for(worker, call, limit)
        finally:
            calls.append((start, time.monotonic()))

    def measure(worker, problem, kernels, *limits):
        """The actor raises on a kernel that it does not have."""
        unknown = [types.SimpleNamespace(name="unknown")]
        return measured(worker, problem, unknown if problem == RAISING else kernels, *limits)

    measured = spreading._RemoteWorker.measure
    spreading._RemoteWorker._result, spreading._RemoteWorker.measure = result, measure
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        progress = spreading.profile_on_cluster(
            cluster.address,
            Store(folder / "store.db"),
            "cpu",
            lambda device: [
                ProfilingTask(problem, "net") for problem in [*PROBLEMS, RAISING, *PROBLEMS]
            ],
            budget_s=1000,
        )
    spreading._RemoteWorker._result = waited_for
    listening = sorted(addresses())
    command = [
        sys.executable,
        "-m",
        "kernelpick",
        "profile",
        "--ray",
        cluster.address,
        "--budget=1000",
    ]
    (folder / "one.json").write_text(json.dumps([Matmul(99, 24, 16).to_dict()]))
    environment = os.environ | {"KERNELPICK_DB": f"sqlite:///{folder}/command.db"}
    subprocess.run([*command, folder / "one.json"], env=environment, check=True)
    cluster.shutdown()
    report = {
        "listening": listening,
        "timings": {device.name: part.timings for device, part in progress.items()},
        "passed_over": [cause for part in progress.values() for _, cause in part.passed_over],
        "killed": sorted(killed),
        "calls": sorted(calls),
        "warnings": [str(warning.message) for warning in caught],
    }
    (folder / "report.json").write_text(json.dumps(report))


def agent_ports():
    """Free ports for a node's agents. Left to choose their own, they have a fixed 15 seconds to
    report each, and on a busy machine the node then dies as it starts."""
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in AGENT_PORTS]
        return {name: s.getsockname()[1] for name, s in zip(AGENT_PORTS, sockets, strict=True)}


def addresses():
    """Those on which this process and its descendants listen."""
    import psutil  # Ray brings it.

    family = {psutil.Process().pid, *(p.pid for p in psutil.Process().children(recursive=True))}
    sockets = psutil.net_connections("tcp")
    return {s.laddr.ip for s in sockets if s.pid in family and s.status == psutil.CONN_LISTEN}


def actor_pid(worker):
    import ray

    return ray._private.state.actors(worker._actor._actor_id.hex())["Pid"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
