"""The C library gives Python's choices, among the same kernels."""

import random

import pytest
from c_interface import abi, calls
from c_interface.calls import Failure, Plan, lib
from typer.testing import CliRunner

import kernelpick as kp
from kernelpick.cli import command
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import Constraints
from kernelpick.kernels.cpu.host import describe_host, with_threads
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.selector.choosing.dispatch import default_selector
from kernelpick.selector.store.records import Timing, Timings

HOST = registry.backend("cpu").device()
LIMITS = ({}, {"max_error": 2e-3}, {"exact": True}, {"max_workspace": 1 << 16})


def as_in_python(choice):
    numbers = [None if n == abi.UNSET else n for n in (choice.predicted_ms, choice.confidence)]
    lender = choice.borrowed_from and choice.borrowed_from.decode()
    source = abi.SOURCES[choice.source]
    return choice.kernel.decode(), source, *numbers, bool(choice.out_of_distribution), lender


def assert_same(where, device, problem, **limits):
    """Returns the source of the choice, if there is one."""
    question = problem, device, Constraints(**limits)
    try:
        c = default_selector().select(*question, vendor=False, explain=True)
    except kp.NoKernelError:
        with pytest.raises(Failure, match="NO_KERNEL"):
            calls.select(where, problem, **limits)
        return None
    expected = c.kernel, c.source, c.predicted_ms, c.confidence, c.out_of_distribution
    first, *others = map(as_in_python, calls.rank(where, problem, **limits))
    assert first == (*expected, c.borrowed_from)
    assert first == as_in_python(calls.select(where, problem, **limits))
    assert [other[:3] for other in others] == [(k, c.sources[k], ms) for k, ms in c.alternatives]
    assert [*map(as_in_python, calls.rank(where, problem, 3, **limits))] == [first, *others[:2]]
    return c.source


@pytest.mark.parametrize("threads", [2, 24])
def test_from_the_shipped_models(threads):
    where, rng = calls.context(threads=threads), random.Random(threads)
    device, sources = with_threads(HOST, threads), set()
    assert (lib.kp_context_device(where).decode(), calls.warnings(where)) == (device.name, [])
    for op in abi.OPERATIONS:
        for dtype in ("float32",) * 8 + abi.DTYPES:
            try:
                problem = OPERATIONS[op].arbitrary(rng, dtype)
            except kp.ProblemError:
                continue
            sources |= {assert_same(where, device, problem, **limits) for limits in LIMITS}
    assert "model" in sources


@pytest.mark.parametrize("settings", [{}, {"KERNELPICK_THREADS": "7"}, {"OMP_NUM_THREADS": "1"}])
def test_the_device_is_pythons(settings, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    where = calls.context()
    assert lib.kp_context_device(where).decode() == describe_host().name


def test_from_a_bundle(tmp_path, monkeypatch):
    pinned, measured, denied = (kp.Matmul(size, 64, 64) for size in (8, 16, 32))
    first, second = (choice.kernel for choice in calls.rank(calls.context(), pinned, 2))
    kernel = registry.kernel(second.decode())
    default_selector().store().add(
        [Timings(HOST, {measured: [Timing(kernel.name, kernel.version, 9.0)]})]
    )
    kp.pin(pinned, kernel.name)
    kp.deny(calls.select(calls.context(), denied).kernel.decode(), denied)
    path = tmp_path / "tuned.kpb"
    assert CliRunner().invoke(command(), ["bundle", "-o", str(path)]).exit_code == 0
    kp.reload()

    named = calls.context(bundle=bytes(path))
    monkeypatch.setenv("KERNELPICK_BUNDLE", str(path))
    for where in (named, calls.context()):
        sources = [assert_same(where, HOST, problem) for problem in (pinned, measured, denied)]
        assert (sources, calls.warnings(where)) == (["pinned", "measured", "model"], [])
        assert Plan(where, pinned).kernel == kernel.name
    assert Plan(calls.context(bundle=b""), pinned).kernel == first.decode()

    (warning,) = calls.warnings(calls.context(threads=HOST.threads + 1))
    assert with_threads(HOST, HOST.threads + 1).name in warning
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(Failure, match=r"INVALID_BUNDLE: .*tuned\.kpb.* truncated"):
        calls.context()
