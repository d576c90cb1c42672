"""Plans and picks for more threads than this machine has. Work is counted, and nothing is timed."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
from cases import check

from kernelpick import Attention, Conv2d, Conv3d, ConvTranspose2d, Matmul
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR
from kernelpick.kernels.cpu.host import with_threads
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.selector.choosing.dispatch import Selector

count = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/cpu/shares.py"))["count"]

HOST = registry.backend("cpu").device()
OURS = [kernel for kernel in registry.backend("cpu").kernels() if kernel.family != "vendor"]
MANY = [with_threads(HOST, threads) for threads in (16, 64, 128)]
SELECTOR = Selector(None)


def layer(channels, size, taps=3, batch=1, groups=1):
    shapes = (batch, channels, size, size), (channels, channels // groups, taps, taps)
    return Conv2d(*shapes, padding=taps // 2, groups=groups, layout="nhwc")


SIGNAL = Conv2d((1, 256, 1, 2000), (256, 1, 1, 7), padding=(0, 3), groups=256, layout="nhwc")
LAYERS = [
    layer(128, 28),
    layer(64, 56, batch=2),
    layer(256, 28, taps=1),
    layer(192, 56, groups=192),
    SIGNAL,
    Matmul(384, 768, 768, constant_b=True),
    Matmul(1, 4096, 1024, constant_b=True),
    Attention((1, 16, 256, 32), (1, 16, 256, 32), (1, 16, 256, 32)),
    Conv3d((1, 16, 32, 32, 32), (16, 16, 3, 3, 3), padding=1, layout="ndhwc"),
    ConvTranspose2d((1, 128, 16, 16), (128, 128, 4, 4), 2, 1, layout="nhwc"),
]


def pick(problem, device):
    return SELECTOR.select(problem, device, vendor=False)


@pytest.mark.parametrize("device", MANY, ids=lambda device: str(device.threads))
@pytest.mark.parametrize("problem", LAYERS, ids=lambda problem: problem.op)
def test_a_pick_spreads_its_work_and_keeps_its_result(problem, device):
    kernel = pick(problem, device).kernel
    shares = count(kernel, problem, device)
    assert shares.threads >= 16
    assert shares.imbalance <= 2.5
    assert shares.workspace <= registry.kernel(kernel).workspace(problem, device) < 256 << 20
    alone = count(kernel, problem, with_threads(HOST, 1))
    assert alone.threads == 1
    np.testing.assert_allclose(shares.result, alone.result, atol=1e-3)


@pytest.mark.parametrize("op", OPERATIONS)
def test_a_smaller_team_fits_the_workspace_that_was_declared(op):
    teams = set()
    for kernel in (kernel for kernel in OURS if kernel.op == op and "float32" in kernel.dtypes):
        cases = [case for case in OPERATIONS[op].cases.values() if case.dtype == "float32"]
        cases = [case for case in cases if not ANY_ERROR.exclusion(kernel, case, HOST)]
        for problem in sorted(cases, key=lambda case: case.flops)[-2:]:
            for device in (with_threads(HOST, 7), MANY[1]):
                shares = count(kernel.name, problem, device)
                assert shares.workspace <= kernel.workspace(problem, device), kernel.name
                assert shares.threads <= kernel.native.threads(problem, device), kernel.name
                teams.add(shares.threads)
    assert len(teams) >= 3


def test_a_small_problem_leaves_threads_asleep():
    problems = Matmul(16, 16, 16), Matmul(128, 128, 128), Matmul(512, 512, 512)
    tiny, small, large = (count(pick(p, MANY[1]).kernel, p, MANY[1]).threads for p in problems)
    assert tiny == 1 < small <= 32
    assert large == 64


def test_a_smaller_team_runs_on_real_threads():
    device, problem = with_threads(HOST, 12), Matmul(48, 48, 48)
    kernel = registry.kernel("cpu.gemm.packed")
    assert 1 < kernel.native.threads(problem, device) < 12
    check(kernel, problem, device)


@pytest.mark.parametrize("dilation", [1, 3])
def test_the_pieces_of_one_row_are_each_finished_once(dilation):
    problem = Conv2d((1, 24, 1, 1001), (24, 1, 1, 5), 1, (0, 2), (1, dilation), 24, layout="nhwc")
    kernel, device = registry.kernel("cpu.depthwise.runs"), with_threads(HOST, 3)
    assert count(kernel.name, problem, device).imbalance < 1.2
    check(kernel, problem, device, activation="silu", residual=True)


def test_winograds_scratch_follows_a_threads_share_of_the_tiles():
    kernel = registry.kernel("cpu.winograd.f4.b54.channels")
    assert kernel.workspace(layer(256, 28), MANY[2]) < 64 * kernel.workspace(
        layer(256, 28), with_threads(HOST, 1)
    )


@pytest.mark.parametrize("device", MANY, ids=lambda device: str(device.threads))
def test_no_estimate_reads_memory_faster_than_a_server_can(device):
    problem = Matmul(1, 16384, 16384, constant_b=True)
    allowed = [k for k in OURS if k.op == "matmul" and not k.counterpart]
    allowed = [k for k in allowed if not ANY_ERROR.exclusion(k, problem, device)]
    seconds = min(kernel.estimate_ms(problem, device) for kernel in allowed) / 1e3
    assert 100e9 < problem.nbytes / seconds < 600e9


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.parametrize("problem", [layer(128, 28), layer(512, 14), layer(512, 7), LAYERS[5]])
def test_a_model_of_two_threads_is_ranked_again_for_many(problem, isa):
    cpu = dataclasses.replace(HOST, isa=isa)
    choice = pick(problem, many := with_threads(cpu, 64))
    ranked = [choice.kernel, *(other.kernel for other in choice.alternatives)]
    estimates = [registry.kernel(name).estimate_ms(problem, many) for name in ranked]
    assert estimates[0] < 1.5 * min(estimates)
    assert choice.borrowed_from and choice.out_of_distribution
    assert choice.predicted_ms < pick(problem, with_threads(cpu, 2)).predicted_ms
