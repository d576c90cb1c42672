"""The simulator notices what would go wrong on a GPU, and its stand-ins match the libraries."""

import inspect
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import cases
import numpy as np
import pytest
import zoo
from simulator import fake_cupy
from simulator.machine import Fault

from kernelpick.kernels.cuda import BACKEND, driver, programs, tiling
from kernelpick.kernels.cuda.arrays import GpuArray
from kernelpick.kernels.cuda.elementwise import NO_EPILOGUE, Epilogue
from kernelpick.kernels.operations import Conv2d, Matmul

GEMM = ("cuda.gemm.mma.64x64", Matmul(72, 72, 328, 2, dtype="float16"))
BATCHED = ("cuda.batched.warp", Matmul(9, 10, 12, 9))

# A kernel and a problem that pass every barrier of a file.
LAYER = Conv2d((1, 64, 8, 16), (32, 64, 3, 3), padding=1, dtype="float16", layout="nhwc")
BARRIERS = {
    "gemm.cu": GEMM,
    "batched.cu": BATCHED,
    "im2win.cu": ("cuda.im2win.shared.mma.128x64", LAYER),
    "winograd.cu": ("cuda.winograd.fused.f2.mma.32x32", LAYER),
}


def run(name, problem):
    cases.check(zoo.KERNELS[name], problem, BACKEND.device())


@pytest.fixture
def damage(world, tmp_path):
    """Has kernels built from a copy of the sources in which one place is changed."""

    def replace(file, old, new, occurrence=0):
        folder = Path(shutil.copytree(programs.SOURCE, tmp_path / "source"))
        pieces = (folder / file).read_text().split(old)
        before, after = pieces[: occurrence + 1], pieces[occurrence + 1 :]
        assert after
        (folder / file).write_text(old.join(before) + new + old.join(after))
        world.edit = lambda code, options: (
            (f"-I{folder}", *options) if file in code or file.endswith(".cuh") else options
        )

    return replace


def barriers():
    counts = {path.name: path.read_text().count("barrier();") for path in programs.SOURCE.iterdir()}
    return [(file, index) for file in sorted(counts) for index in range(counts[file])]


@pytest.mark.parametrize(("file", "index"), barriers())
def test_removing_any_barrier_is_caught(file, index, damage):
    damage(file, "barrier();", ";", index)
    with pytest.raises(Fault, match=r"race|never written"):
        run(*BARRIERS[file])


@pytest.mark.parametrize(
    ("subject", "file", "old", "new", "message"),
    [
        (GEMM, "gemm.cu", "row >= p.rows", "row > p.rows", "global access out of bounds"),
        (GEMM, "gemm.cu", "copies<Stages - 2>", "copies<Stages - 1>", "asynchronous copy"),
        (GEMM, "gemm.cu", "(shared_memory());", "(shared_memory() + 4);", "misaligned shared"),
        (GEMM, "gemm.cu", "ring + filling * kStage", "ring + 9 * kStage", "shared access out of"),
        (GEMM, "gemm.cu", "Warp warp;", "Warp warp; if (warp_index()) return;", "skips a barrier"),
        (BATCHED, "batched.cu", "row * A::kPitch + k", "row * K + k", "never written"),
    ],
)
def test_undefined_behaviour_is_caught(subject, file, old, new, message, damage):
    damage(file, old, new)
    with pytest.raises(Fault, match=message):
        run(*subject)


def test_a_wrong_fragment_index_gives_a_wrong_result(damage):
    damage("warp_product.cuh", "IsA ? word % 2 : word / 2,", "IsA ? word % 2 : 1 - word / 2,")
    with pytest.raises(AssertionError) as caught:
        run(*GEMM)
    assert caught.traceback[-1].name == "assert_close"


@pytest.mark.parametrize(
    ("old", "new"),
    [("Word rows, columns, depth;", "Word columns, rows, depth;"), ("int raw;", "float raw;")],
)
def test_arguments_are_checked_against_the_kernel_s_signature(old, new, damage):
    damage("gemm.cu", old, new)
    with pytest.raises(Fault, match="static assertion failed"):
        run(*GEMM)


def test_shared_memory_past_the_gpu_s_limit_is_refused(turing):
    program = tiling.MMA_256.matrix_program("float16", False, True, True)
    with pytest.raises(Fault, match="bytes of shared memory"):
        program.load()


@pytest.mark.parametrize("name", [name for name in zoo.MATMUL if re.search(r"\d+x\d+$", name)])
def test_tiled_products_have_no_bank_conflicts(name, world):
    problem = Matmul(128, 128, 512 if "split_k" in name else 64, trans_b=True)
    kernel, problem = zoo.taken_by(name, problem, BACKEND.device())
    counts = world.machine.count(lambda: run(kernel.name, problem))
    assert counts["shared_accesses"] > 0
    assert counts["bank_conflicts"] == 0


def test_bank_conflicts_are_counted(damage, world):
    damage("gemm.cu", "kSumPitch = Columns + 8", "kSumPitch = Columns")
    assert world.machine.count(lambda: run(*GEMM))["bank_conflicts"] > 0


def parameters(function, name):
    """The names of a function's parameters. Those of compiled classes stand in their docstring."""
    try:
        text = str(inspect.signature(function))
    except ValueError:
        text = ""
    if text in ("", "()") or "*args" in text or "**kwargs" in text:
        text = " ".join(re.findall(rf"(?:{name}|__init__)(\(.*\))", function.__doc__ or ""))
    return re.findall(r"(\w+)(?:=[^,]*)?\s*(?:,|\)|$)", text)


def test_the_real_cupy_takes_our_arrays_streams_and_arguments(monkeypatch):
    """As far as it goes with no GPU. Nothing reads or writes these addresses."""
    cupy = driver.cupy()
    monkeypatch.setattr(driver, "ordinal", lambda: 0)
    like = SimpleNamespace(dtype=np.dtype("float32"))
    for view in ((4096, (2, 3, 4, 5), (240, 4, 60, 12)), (4096, (), ()), (0, (0, 3), (12, 4))):
        lent = BACKEND.lend(GpuArray(*view, "float32", 0, None), like)
        assert isinstance(lent, cupy.ndarray)
        back = BACKEND.borrow(lent, "x")
        assert (back.address, back.shape, back.strides, back.dtype) == (*view, "float32")
    assert [driver.external_stream.__wrapped__(0, handle).ptr for handle in (0, 64)] == [0, 64]
    assert cupy.cuda.function.CNumpyArray(np.array([NO_EPILOGUE], programs.layout(Epilogue)))
    assert cupy.RawKernel("", "entry", programs.OPTIONS).name == "entry"


def test_the_stand_in_for_cupy_has_nothing_that_cupy_lacks():
    cupy = pytest.importorskip("cupy")
    compared = []

    def compare(fake, real):
        for name, member in vars(fake).items():
            if name.startswith("_") and name != "__call__":
                continue
            original = getattr(real, name)
            if isinstance(member, int) and name.startswith("memcpy"):
                assert member == original
            elif isinstance(member, type(fake_cupy.cupy)):
                compare(member, original)
            elif getattr(member, "__name__", "") == name:
                taken = [
                    p for p in inspect.signature(getattr(fake, name)).parameters if p != "self"
                ]
                known = parameters(original, name)
                assert [p for p in dict.fromkeys(known) if p in taken] == taken, name
                compared.append(name)
                if inspect.isclass(member):
                    compare(member, original)

    compare(fake_cupy.cupy, cupy)
    assert {"RawKernel", "__call__", "memcpyAsync", "UnownedMemory", "record"} <= set(compared)
    assert hasattr(cupy.RawKernel, "max_dynamic_shared_size_bytes")
