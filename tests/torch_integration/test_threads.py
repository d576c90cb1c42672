"""The PyTorch back end reaches the device that `tune`, `pin` and `select` use, or says why not."""

import pytest
import torch
from torch import nn

import kernelpick as kp
from kernelpick.kernels import affinity, registry
from kernelpick.kernels.cpu.host import with_threads
from kernelpick.torch import _devices, _layers, optimize

PROBLEM = kp.Conv2d((1, 16, 8, 8), (16, 16, 3, 3), layout="nhwc")
CORES = 2


@pytest.fixture
def machine(monkeypatch):
    """`machine(n)` has two cores and PyTorch's default of two threads, and kernelpick has n."""
    backend, before = registry.backend("cpu"), torch.get_num_threads()

    def with_host_threads(threads):
        host = with_threads(backend.device(), threads)
        monkeypatch.setattr(backend, "device", lambda: host)
        return host

    monkeypatch.setattr(affinity, "count_cores", lambda _: CORES)
    for name in ("_default_thread_counts", "_warn_once"):
        getattr(_devices, name).cache_clear()
    torch.set_num_threads(CORES)
    yield with_host_threads
    torch.set_num_threads(before)
    _devices._default_thread_counts.cache_clear()


@pytest.fixture
def run(check, steps, monkeypatch):
    """Calls one optimized layer. Gives its choice, and the threads of the last plan made."""
    model, x, planned = nn.Conv2d(16, 16, 3).eval(), torch.randn(PROBLEM.input), []
    make_plan, modules = _layers.make_plan, []
    monkeypatch.setattr(_layers, "make_plan", lambda *a: planned.append(a[2]) or make_plan(*a))

    def call():
        modules[:] = modules or [optimize(model, x)]
        check(modules[0], model, x)
        return steps[-1].prepared.choice, planned[-1].threads

    return call


@pytest.mark.parametrize(("ours", "running"), [(4, 2), (1, 1)], ids=["hyperthreads", "quota"])
def test_the_defaults_reach_one_device(machine, run, ours, running):
    host = machine(ours)
    kp.pin(PROBLEM, "cpu.direct")
    choice, threads = run()
    assert (choice.device, choice.source, threads) == (host.name, "pinned", running)
    assert choice == kp.select(PROBLEM)


def test_a_chosen_thread_count_is_followed_and_warned_of(machine, run):
    host = machine(4)
    assert run()[0].device == host.name
    torch.set_num_threads(3)
    with pytest.warns(kp.KernelpickWarning, match=f"-3t, and not those of {host.name}"):
        choice, threads = run()
    assert (choice.device, threads) == (with_threads(host, 3).name, 3)


def test_what_was_stored_for_pytorchs_own_count_is_still_used(machine, run):
    kp.pin(PROBLEM, "cpu.direct", with_threads(machine(4), CORES))
    with pytest.warns(kp.KernelpickWarning, match="KERNELPICK_THREADS=2"):
        assert run()[0].source == "pinned"
