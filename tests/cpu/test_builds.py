"""The kernels built for NEON and run under qemu, and built with AddressSanitizer and UBSan.

Both emulate the 16-bit instructions, so every path runs whatever this processor has.
"""

import dataclasses
import fcntl
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import check, in_dtype_of, layouts
from native_sources import ROOT, digest, native_sources

from kernelpick import _native
from kernelpick.kernels import registry
from kernelpick.kernels.constraints import ANY_ERROR
from kernelpick.kernels.cpu.native_kernel import NativeKernel
from kernelpick.kernels.dtypes import STORAGE
from kernelpick.kernels.kernel import ACTIVATIONS
from kernelpick.kernels.operations import OPERATIONS, Matmul

HOST = registry.backend("cpu").device()
KERNELS = [k for k in registry.backend("cpu").kernels() if isinstance(k, NativeKernel)]
SOURCE = Path(__file__).with_name("standalone")
EVERY_CAPABILITY = ("avx_vnni", "avx512_vnni", "avx512_bf16")
MOST_FLOPS = {"neon": 2e6, "sanitized": 5e7}


class Standalone:
    """Stands in for the extension's planning function."""

    def __init__(self, name, isa, command):
        self.name, self.isa = name, isa
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"OMP_WAIT_POLICY": "passive"},
        )

    def plan(self, kernel, problem, device, weight, bias, activation, _weights=None):
        head = [kernel.encode(), *fields_of(problem), device.threads, bool(device.capabilities)]
        head += [*sent(weight), *sent(bias), (activation or "").encode()]
        return lambda *arrays: self.run(head, arrays)

    def run(self, head, arrays):
        out = arrays[-1]
        for field in (*head, len(arrays), *(part for array in arrays for part in sent(array))):
            is_array = isinstance(field, bytes)
            self.process.stdin.write(np.int64(len(field) if is_array else field).tobytes())
            self.process.stdin.write(field if is_array else b"")
        self.process.stdin.flush()
        result = self.process.stdout.read(out.nbytes)
        if len(result) < out.nbytes:
            raise RuntimeError(self.process.stderr.read().decode())
        out[...] = np.ndarray(out.shape, out.dtype, result, 0, out.strides)
        return out


def fields_of(problem):
    fields = problem.to_dict()
    yield len(fields)
    for name, value in fields.items():
        yield name.encode()
        kind = np.float64 if isinstance(value, float) else np.int64
        yield value.encode() if isinstance(value, str) else np.array(value, kind).tobytes()


def sent(array):
    """An array's memory, its number of axes, and its strides."""
    if array is None:
        return b"", 0
    axes = list(zip(array.shape, array.strides, strict=True))
    count = sum((size - 1) * step for size, step in axes) // array.itemsize + 1
    memory = np.lib.stride_tricks.as_strided(array, (count,), (array.itemsize,)).tobytes()
    return memory, len(axes), *(step // array.itemsize * (size > 1) for size, step in axes)


def build(name, compiler, isa, flags, *options):
    """The program, which is built again only if its sources' content or its settings changed."""
    folder = ROOT / "build" / name
    program, stamp = folder / "standalone", folder / "built-from"
    settings = [
        f"-DCMAKE_CXX_COMPILER={compiler}",
        f"-DCMAKE_CXX_FLAGS=-DKP_EMULATE {flags}",
        f"-DKP_INSTRUCTION_SETS={isa}",
        *options,
    ]
    version = subprocess.check_output([compiler, "--version"], text=True)
    wanted = digest([*native_sources(), *sorted(SOURCE.iterdir())], version, *settings)
    folder.mkdir(parents=True, exist_ok=True)
    with stamp.open("a+") as built:
        fcntl.flock(built, fcntl.LOCK_EX)  # Another worker may be building it.
        if stamp.read_text() != wanted or not program.exists():
            built.truncate(0)
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            for arguments in (
                ["-S", SOURCE, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}", *settings],
                ["--build", folder, "--parallel", str(HOST.threads)],
            ):
                subprocess.run(["cmake", *arguments], check=True, env=os.environ | {"PATH": path})
            built.write(wanted)
    return program


def start(name):
    if name == "sanitized":
        isa = HOST.isa if HOST.isa.startswith("avx") else "baseline"
        flags = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all"
        # The same checks as calls, not inline, compile in about half the time.
        flags += " --param asan-instrumentation-with-call-threshold=0"
        return Standalone(name, HOST.isa, [build(name, os.environ.get("CXX", "c++"), isa, flags)])
    compiler = "aarch64-linux-gnu-g++"
    if not (os.environ.get("CI") or (shutil.which(compiler) and shutil.which("qemu-aarch64"))):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    cross = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64")
    program = build(name, compiler, "baseline", "-Og", *cross)
    return Standalone(name, "neon", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program])


@pytest.fixture(scope="module", params=MOST_FLOPS)
def program(request):
    started = start(request.param)
    yield started
    _, complaints = started.process.communicate()
    assert started.process.returncode == 0, complaints.decode()


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_cases(program, kernel, monkeypatch):
    monkeypatch.setattr(_native, "plan", program.plan)
    rng, ran = random.Random(kernel.name), 0
    for case in sorted(OPERATIONS[kernel.op].cases.values(), key=lambda case: case.flops):
        if case.flops > MOST_FLOPS[program.name] and ran >= 2:
            break
        dtype = rng.choice(["float32", "float32", *STORAGE])
        varied = dataclasses.replace(rng.choice(layouts(case)), dtype=dtype)
        device = described = dataclasses.replace(
            HOST,
            isa=program.isa,
            threads=rng.choice((1, 2, 3)),
            capabilities=rng.choice((EVERY_CAPABILITY, ())),
        )
        if kernel.name.endswith(".bfloat16"):  # The extension offers these to AVX-512 alone.
            device = dataclasses.replace(device, capabilities=EVERY_CAPABILITY)
            described = dataclasses.replace(device, isa="avx512")
        for problem in (varied, in_dtype_of(kernel, case)):
            if not ANY_ERROR.exclusion(kernel, problem, described):
                residual = not getattr(problem, "max_pool", False) and rng.random() < 0.3
                check(kernel, problem, device, True, rng.choice((None, *ACTIVATIONS)), residual)
                ran += 1
                break
    assert ran


@pytest.mark.parametrize("program", ["sanitized"], indirect=True)
def test_the_sanitizer_sees_a_masked_read_past_the_end(program):
    doomed = Standalone(program.name, program.isa, program.process.args)
    a, c = np.ones((1, 3, 3), "float32"), np.zeros((1, 3, 3), "float32")
    run = doomed.plan("cpu.batched.unpacked", Matmul(3, 3, 3), HOST, None, None, None)
    with pytest.raises(RuntimeError, match="heap-buffer-overflow"):
        run(a, a[:, :, :2], c)  # The last element of b is not sent.
    doomed.process.communicate()
