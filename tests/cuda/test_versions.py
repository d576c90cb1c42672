"""CUDA 12 beside CUDA 13. Empty libraries and a made-up driver stand in for the real ones."""

import ctypes
import os
import subprocess
import sys

import pytest
import zoo

from kernelpick.kernels.cuda import cublas, driver, versions
from kernelpick.kernels.errors import DeviceError


@pytest.fixture
def older_driver(monkeypatch):
    monkeypatch.setattr(versions, "driver_major", lambda: 12)


@pytest.mark.parametrize(
    ("line", "newest", "missing"),
    [
        ("cuda: Optional[str] = '13.0'", 12, "torch is for CUDA 13, and the driver for CUDA 12"),
        ("cuda: Optional[str] = '13.0'", 13, ""),
        ("cuda: Optional[str] = '13.0'", None, ""),
        ("cuda = '12.8'", 13, ""),
        ("cuda: Optional[str] = None", 13, "a CUDA build of torch is not installed"),
    ],
)
def test_torch_s_kernels_are_missing_if_the_driver_cannot_run_it(
    line, newest, missing, tmp_path, monkeypatch
):
    (package := tmp_path / "torch").mkdir()
    (package / "__init__.py").touch()
    (package / "version.py").write_text(f"__version__ = '2.11.0'\n{line}\nhip = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(versions, "torch_major", versions.torch_major.__wrapped__)
    monkeypatch.setattr(versions, "driver_major", lambda: newest)
    for name in ("cuda.vendor.cudnn", "cuda.vendor.torch_attention"):
        assert (zoo.KERNELS[name].missing() or "").partition(":")[0] == missing


def test_an_older_driver_gets_the_libraries_of_cuda_12(older_driver, tmp_path, monkeypatch):
    for wheel, name in (("cublas", "cublasLt"), ("cublas", "cublas"), ("cuda_nvrtc", "nvrtc")):
        (folder := tmp_path / "nvidia" / wheel / "lib").mkdir(parents=True, exist_ok=True)
        compiler = [os.environ.get("CXX", "g++"), "-shared", "-nostdlib", "-x", "c", os.devnull]
        subprocess.run([*compiler, "-o", folder / f"lib{name}.so.12"], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert cublas.library_path() == str(tmp_path / "nvidia/cublas/lib/libcublas.so.12")
    ctypes.CDLL(str(tmp_path / "nvidia/cublas/lib/libcublasLt.so.12"), os.RTLD_NOLOAD)
    with pytest.raises(DeviceError):  # The NVRTC of these tests is that of CUDA 13.
        driver.cupy.__wrapped__()
    ctypes.CDLL(str(folder / "libnvrtc.so.12"), os.RTLD_NOLOAD)


def test_a_compiler_too_new_for_the_driver_is_named(older_driver):
    with pytest.raises(DeviceError, match=r"NVRTC .* is for CUDA 13.* use the extra cuda12"):
        driver.cupy.__wrapped__()
