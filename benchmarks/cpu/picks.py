"""Plans and operands for the CPU benchmarks.

Import it before torch, whose MKL it frees. It also puts `timing` and `peers` on the path.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from ctypes import CDLL, RTLD_GLOBAL
from pathlib import Path

import numpy as np
import threadpoolctl

import kernelpick as kp
from kernelpick.kernels import registry
from kernelpick.kernels.problems import Problem
from kernelpick.kernels.strides import dense_strides
from kernelpick.selector.choosing.dispatch import default_selector

sys.path.insert(0, str(Path(__file__).parents[1]))

HOST = registry.backend("cpu").device()
_RANDOM = np.random.default_rng(0)


def blas() -> str:
    """OPENBLAS_CORETYPE can hold NumPy to older kernels than the processor runs."""
    pools = (pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
    return ", ".join(f"{pool['internal_api']} runs {pool.get('architecture')}" for pool in pools)


def own_pick(problem: Problem) -> str:
    """The selector's choice when the vendor libraries are left out."""
    return default_selector().select(problem, vendor=False).kernel


def own_kernels(problem: Problem, within: float = 3.0) -> list[str]:
    """Our kernels whose estimates are within a factor of the best."""
    kernels = [registry.kernel(name) for name in kp.candidates(problem)]
    costs = {k.name: k.estimate_ms(problem, HOST) for k in kernels if k.family != "vendor"}
    return [name for name, cost in costs.items() if cost <= within * min(costs.values())]


def random(shape: tuple[int, ...], dtype: str = "float32", layout: str = "nchw") -> np.ndarray:
    """On a cache line, as the arrays of every framework are."""
    strides = dense_strides(shape, np.dtype(dtype).itemsize, layout)
    array = registry.backend("cpu").empty(shape, strides, dtype)
    array[...] = _RANDOM.random(shape, dtype) - 0.5
    return array


def conv_operands(problem: kp.Conv2d) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x = random(problem.input, layout=problem.layout)
    return x, random(problem.weight), random(problem.weight[:1])


def expect_same(name: str, result: np.ndarray, expected: np.ndarray) -> None:
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    if not error < 1e-4:
        raise SystemExit(f"{name} differs from the others by {error:.1e}")


def describe(p: kp.Conv2d) -> str:
    notes = {"stride": p.stride[0], "dilation": p.dilation[0], "groups": p.groups}
    extras = "".join(f", {name} {value}" for name, value in notes.items() if value > 1)
    return f"{'x'.join(map(str, p.input))} → {p.weight[0]}, {p.weight[2]}x{p.weight[3]}{extras}"


def short(kernel: str) -> str:
    return kernel.removeprefix("cpu.")


def ranking(ms_of: Callable[[str], float], kernels: Iterable[str]) -> str:
    ours = sorted((ms_of(name), short(name)) for name in kernels)
    return ", ".join(f"{name} {ms:.3g}" for ms, name in ours[:6])


def compile_c(source: str, *libraries: str) -> CDLL:
    """A source file of this folder, built for this very processor."""
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "built.so")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-shared"]
        path = Path(__file__).with_name(source)
        subprocess.run(["cc", *flags, path, *libraries, "-o", built], check=True)
        return CDLL(str(built), RTLD_GLOBAL)


compile_c("any_vendor.c")
