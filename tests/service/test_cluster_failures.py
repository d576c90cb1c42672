"""Which failures cost a problem and which a node, on a stand-in for Ray that fails on cue."""

import contextlib
import os
from types import SimpleNamespace

import pytest
from postgres import unavailable

from kernelpick import Matmul
from kernelpick.kernels import registry
from kernelpick.kernels.errors import DeviceError, KernelpickWarning
from kernelpick.selector.profiling import cluster
from kernelpick.selector.store.database import Store
from kernelpick.selector.store.records import Timing
from kernelpick.selector.workloads.sampler import ProfilingTask

CPU = registry.backend("cpu")
PROBLEMS = [Matmul(m, 8, 8) for m in range(1, 7)]
BAD = PROBLEMS[2]


class StandIn:
    """Its nodes are named by letters. `BAD` kills its actor or its node, as `kills` says."""

    def __init__(self, names, busy="", kills=None):
        try:
            from ray import exceptions
        except ImportError:
            unavailable("Ray")
        self.exceptions, self.dead = exceptions, set()
        self._hosts = {name.encode().hex() * 28: name for name in names}
        self._busy, self._kills = busy, kills

    def nodes(self):
        shared = {"Alive": True, "Resources": {"CPU": 2}}
        return [shared | {"NodeID": k, "NodeManagerHostname": v} for k, v in self._hosts.items()]

    def remote(self, scheduling_strategy, **resources):
        host = self._hosts[scheduling_strategy.node_id]
        method = SimpleNamespace(remote=lambda problem=None, names=(), *_: (host, problem, names))
        actor = SimpleNamespace(describe=method, measure=method)
        return lambda cls: SimpleNamespace(remote=lambda *_: actor)

    def wait(self, calls, timeout):
        return [call for call in calls if call[0] not in self._busy], []

    def kill(self, actor):
        pass

    def get(self, call):
        host, problem, names = call
        if problem == BAD and self._kills == "node":
            self.dead.add(host)
        if host in self.dead or (problem == BAD and self._kills):
            raise self.exceptions.RayError("Traceback:\nout of memory")
        if problem is None:
            return CPU.device(), "", {kernel.name: kernel.version for kernel in CPU.kernels()}
        return [Timing(name, registry.kernel(name).version, 1.0) for name in names]


@pytest.fixture
def profile(tmp_path, monkeypatch):
    def profile(ray):
        monkeypatch.setattr(cluster, "_connected", lambda address: contextlib.nullcontext(ray))
        store, tasks = (
            Store(tmp_path / "store.db"),
            [ProfilingTask(problem) for problem in PROBLEMS],
        )
        done = cluster.profile_on_cluster("there", store, "cpu", lambda device: tasks, 1000)
        return set(store.timings(CPU.device().name).rows), done[CPU.device()].passed_over

    monkeypatch.setattr(cluster, "_START_S", 0)
    return profile


def test_a_busy_node_is_named_in_a_warning(profile):
    with pytest.warns(KernelpickWarning, match="without node b: it is busy.*all of its 2 CPUs"):
        assert profile(StandIn("ab", busy="b")) == (set(PROBLEMS), [])


def test_it_fails_if_every_node_is_busy(profile):
    with pytest.raises(DeviceError, match="cannot profile on there: node a: it is busy"):
        profile(StandIn("a", busy="a"))


def test_a_problem_that_kills_actors_costs_no_node(profile):
    timed, passed_over = profile(StandIn("ab", kills="actor"))
    assert timed == set(PROBLEMS) - {BAD}
    assert passed_over == [(BAD, "its actor died 3 times in a row: out of memory")]


def test_a_problem_that_kills_nodes_costs_two(profile):
    ray = StandIn("abcd", kills="node")
    with pytest.warns(KernelpickWarning, match="without node .: out of memory") as warnings:
        timed, passed_over = profile(ray)
    assert (len(ray.dead), len(warnings)) == (2, 2)
    assert timed == set(PROBLEMS) - {BAD}
    assert passed_over == [(BAD, "two nodes were lost on it: out of memory")]


@pytest.mark.parametrize(
    ("exported", "cpus", "used"), [("1", 8, "8"), ("4", 8, "4"), ("1", 0, "1")]
)
def test_an_actor_overrides_only_the_one_thread_of_ray_up(monkeypatch, exported, cpus, used):
    CPU.device()  # This process's own description must not depend on the variable below.
    monkeypatch.setenv("OMP_NUM_THREADS", exported)
    cluster.MeasuringActor("cpu", cpus)
    assert os.environ["OMP_NUM_THREADS"] == used
