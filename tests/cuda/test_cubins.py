"""NVRTC compiles what the launch code asks for, for each architecture that a kernel claims."""

import os
import re

import numpy as np
import pytest
import zoo
from simulator.machine import digest

from kernelpick.kernels import dtypes
from kernelpick.kernels.cuda import BACKEND, arrays
from kernelpick.kernels.kernel import Constants

ARCHITECTURES = (75, 80, 89, 90, 100, 120)
# Kernels take these in turn, to save time. All compile the same source from sm_80 on.
IN_TURN = ((75, 80, 90, 120), (75, 89, 90, 100))
COMPILED = [name for name in zoo.KERNELS if "torch" not in name]

# What CuPy adds to the options of a RawKernel, after the paths of its own headers.
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


def compile_report(raw_kernel, cache):
    """ptxas's report on the cubin, and then the kinds of load and store in its PTX."""
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy_backends.cuda.libs import nvrtc

    added = (*CUPY_OPTIONS, f"-arch=sm_{raw_kernel.gpu}", "-Xptxas=-v")
    options = (*assemble_cupy_compiler_options(raw_kernel.options), *added)
    inputs = (raw_kernel.code, *raw_kernel.options, *added, str(nvrtc.getVersion()))
    stored = cache / f"{digest(*inputs)}.txt"
    if stored.exists():
        return stored.read_text()
    program = nvrtc.createProgram(raw_kernel.code, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    cubin, report = nvrtc.getCUBIN(program), nvrtc.getProgramLog(program).strip("\0")
    accesses = set(re.findall(r"\s((?:ld|st)\.[\w.]+)", nvrtc.getPTX(program).decode()))
    report += "\n" + " ".join(sorted(accesses))
    nvrtc.destroyProgram(program)
    assert cubin.startswith(b"\x7fELF")
    assert raw_kernel.name.encode() in cubin
    partial = stored.with_suffix(f".{os.getpid()}")  # No other worker may read half of it.
    partial.write_text(report)
    partial.replace(stored)
    return report


def check_cubins(raw_kernels, cache):
    for raw_kernel in raw_kernels:
        report = compile_report(raw_kernel, cache)
        program = re.search(r"using Program = (.*);", raw_kernel.code)[1]
        assert "warning" not in report, report
        # A stack frame would mean that an array meant for registers lives in memory.
        local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
        # No access has fallen apart into bytes, or has lost track of its address space.
        for access in report.splitlines()[-1].split():
            assert re.fullmatch(r"..\.(param.*|(global|shared)\.(v.\.\w+|.(16|32|64)))", access), (
                program
            )
        assert local
        assert not any(map(int, local)), f"{program} on sm_{raw_kernel.gpu}\n{report}"


def launched(world, kernel, problem, device):
    """The kernels that preparing and calling a plan hand to CuPy."""
    world.dry, world.kernels = True, []

    def new(shape, layout="nchw"):
        return arrays.empty(shape, problem.dtype, layout)

    def stack(rows, columns, transposed):
        shape = (problem.batch, columns, rows) if transposed else (problem.batch, rows, columns)
        return new(shape).swapaxes(1, 1 + transposed)

    if problem.op != "matmul":
        run = kernel.prepare(problem, device, Constants(new(problem.weight), None, "relu"))
        run(new(problem.input, problem.layout), None, new(problem.output, problem.layout))
    else:
        a = stack(problem.m, problem.k, problem.trans_a)
        b = stack(problem.k, problem.n, problem.trans_b)
        kernel.prepare(problem, device, Constants(activation="relu"))(a, b, new(problem.output))
    return list(dict.fromkeys(world.kernels))


def pytest_generate_tests(metafunc):
    if metafunc.function is test_compiles_without_spills:
        option = metafunc.config.getoption
        every = option("--every-cubin", False) or option("--every-architecture", False)
        pairs = [
            (name, architecture)
            for turn, name in enumerate(COMPILED)
            for architecture in (ARCHITECTURES if every else IN_TURN[turn % 2])
        ]
        metafunc.parametrize(("name", "architecture"), pairs)


def test_compiles_without_spills(name, architecture, world, build_cache, pytestconfig):
    """Each architecture takes another dtype, layout and case. --every-cubin takes them all."""
    world.reset(world.machine, architecture)
    kernel, device = zoo.KERNELS[name], BACKEND.device()
    problems = [p for _, p, _ in zoo.enrolled(kernel, device) if p.flops]
    if not problems:
        pytest.skip(f"it does not claim sm_{architecture}")
    if pytestconfig.getoption("--every-cubin", False):
        problems = [form for problem in problems for form in zoo.forms(kernel, problem, device)]
    else:
        problems = [problems[-1 - ARCHITECTURES.index(architecture) * 3 % len(problems)]]
    for problem in problems:
        raw_kernels = launched(world, kernel, problem, device)
        assert raw_kernels
        check_cubins(raw_kernels, build_cache)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_back_end_s_own_kernels_compile(architecture, world, build_cache):
    world.reset(world.machine, architecture)
    world.dry = True
    for storage in dtypes.STORAGE.values():
        array = BACKEND.upload(np.zeros((4, 4), storage))
        BACKEND.copy(BACKEND.upload(np.zeros((4, 4), storage)), array.transpose())
    with pytest.raises(AssertionError, match="no timings"):
        BACKEND.stopwatch(lambda operand: None, [array])(1)
    assert {kernel.name for kernel in world.kernels} == {"kernelpick_Copy", "kernelpick_Wait"}
    check_cubins(dict.fromkeys(world.kernels), build_cache)
