"""The kernels built for NEON and run under qemu, and built with AddressSanitizer and UBSan."""

import dataclasses
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import CONVOLUTIONS, PRODUCTS, check

from kernelpick.kernels import registry
from kernelpick.kernels.cpu import _native
from kernelpick.kernels.cpu.native_kernel import NativeKernel
from kernelpick.kernels.dtypes import STORAGE
from kernelpick.kernels.kernel import ACTIVATIONS
from kernelpick.kernels.problems import LAYOUTS

HOST = registry.backend("cpu").device()
KERNELS = [k for k in registry.backend("cpu").kernels() if isinstance(k, NativeKernel)]
SOURCE = Path(__file__).with_name("standalone")
MOST_FLOPS = {"neon": 2e6, "sanitized": 5e7}


class Standalone:
    """Stands in for the extension's planning functions."""

    def __init__(self, name, isa, command):
        self.name, self.isa = name, isa
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"OMP_WAIT_POLICY": "passive"},
        )

    def plan_conv(self, recipe, sizes, nhwc, max_pool, weight, bias):
        head = [1, *common(recipe, bias), memory(weight), *sizes, nhwc, max_pool]
        return lambda x, residual, y: self.run([*head, memory(x), memory(residual)], y)

    def plan_matmul(self, recipe, sizes, trans_a, trans_b, weight, bias):
        head = [2, *common(recipe, bias), *stack(weight, trans_b), *sizes, trans_a, trans_b]
        return lambda a, b, c: self.run([*head, *stack(a, trans_a), *stack(b, trans_b)], c)

    def run(self, fields, out):
        for field in (*fields, memory(out)):
            is_array = isinstance(field, bytes)
            self.process.stdin.write(np.int64(len(field) if is_array else field).tobytes())
            self.process.stdin.write(field if is_array else b"")
        self.process.stdin.flush()
        result = self.process.stdout.read(out.nbytes)
        if len(result) < out.nbytes:
            raise RuntimeError(self.process.stderr.read().decode())
        out[...] = np.ndarray(out.shape, out.dtype, result, 0, out.strides)
        return out


def memory(array):
    if array is None:
        return b""
    last = sum((size - 1) * step for size, step in zip(array.shape, array.strides, strict=True))
    count = last // array.itemsize + 1
    return np.lib.stride_tricks.as_strided(array, (count,), (array.itemsize,)).tobytes()


def stack(array, transposed):
    if array is None:
        return b"", 0, 0
    stored = array.swapaxes(1, 2) if transposed else array
    (batch, rows, columns), (matrix, row, _) = stored.shape, stored.strides
    step = row // array.itemsize if rows > 1 else columns
    return memory(array), step, matrix // array.itemsize * (batch > 1)


def common(recipe, bias):
    codes = recipe.dtype, recipe.activation, recipe.threads
    return recipe.algorithm.encode(), memory(bias), *codes, len(recipe.tuning), *recipe.tuning


def build(name, isa, flags, *options):
    folder = SOURCE.parents[2] / "build" / name
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = [
        f"-DISA={isa}",
        f"-DCMAKE_CXX_FLAGS={flags}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    for arguments in (
        ["-S", SOURCE, "-B", folder, *settings, *options],
        ["--build", folder, "--parallel", str(HOST.threads)],
    ):
        subprocess.run(["cmake", *arguments], check=True, env=os.environ | {"PATH": path})
    return folder / "standalone"


def start(name):
    if name == "sanitized":
        isa = HOST.isa if HOST.isa.startswith("avx") else "baseline"
        flags = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all"
        return Standalone(name, HOST.isa, [build(name, isa, flags)])
    compiler = "aarch64-linux-gnu-g++"
    if not (os.environ.get("CI") or (shutil.which(compiler) and shutil.which("qemu-aarch64"))):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    cross = ("SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", f"CXX_COMPILER={compiler}")
    program = build(name, "baseline", "-O1", *(f"-DCMAKE_{option}" for option in cross))
    return Standalone(name, "neon", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program])


@pytest.fixture(scope="module", params=MOST_FLOPS)
def program(request):
    started = start(request.param)
    yield started
    _, complaints = started.process.communicate()
    assert started.process.returncode == 0, complaints.decode()


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_cases(program, kernel, monkeypatch):
    monkeypatch.setattr(_native, "plan_conv", program.plan_conv)
    monkeypatch.setattr(_native, "plan_matmul", program.plan_matmul)
    rng, conv, ran = random.Random(kernel.name), kernel.op == "conv2d", 0
    cases = sorted((CONVOLUTIONS if conv else PRODUCTS).values(), key=lambda case: case.flops)
    for case in cases:
        if case.flops > MOST_FLOPS[program.name] and ran >= 2:
            break
        changes = {"dtype": rng.choice(["float32", "float32", *STORAGE])}
        changes |= {"layout": rng.choice(LAYOUTS)} if conv else {}
        device = dataclasses.replace(HOST, isa=program.isa, threads=rng.choice((1, 2, 3)))
        for problem in (dataclasses.replace(case, **changes), case):
            if not kernel.declines(problem, device):
                residual = conv and not problem.max_pool and rng.random() < 0.3
                check(kernel, problem, device, True, rng.choice((None, *ACTIVATIONS)), residual)
                ran += 1
                break
    assert ran


@pytest.mark.parametrize("program", ["sanitized"], indirect=True)
def test_the_sanitizer_sees_a_masked_read_past_the_end(program):
    doomed = Standalone(program.name, program.isa, program.process.args)
    a, c = np.ones((1, 3, 3), "float32"), np.zeros((1, 3, 3), "float32")
    head = [2, b"unpacked", b"", 0, 0, 1, 0, b"", 0, 0, 1, 3, 3, 3, False, False]
    with pytest.raises(RuntimeError, match="heap-buffer-overflow"):
        doomed.run([*head, memory(a), 3, 0, memory(a)[:-4], 3, 0], c)
    doomed.process.communicate()
