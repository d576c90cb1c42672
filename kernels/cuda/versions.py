"""Keeps CUDA 12 and CUDA 13 apart where both are installed, without importing CuPy or torch.

torch's default build brings the libraries of CUDA 13, which a driver of CUDA 12 cannot run. CuPy's
loader prefers the newest that is loaded or installed, whichever CUDA its own build is for.
"""

import ctypes
import functools
import importlib.util
import re
import sys
from pathlib import Path

from ..errors import DeviceError

REMEDY = "update the driver, or use the extra cuda12 with a build of torch for CUDA 12"


@functools.cache
def driver_major() -> int | None:
    """The newest CUDA that the driver runs, or None without one. This does not start the driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if library.cuDriverGetVersion(ctypes.byref(version)) else version.value // 1000


def too_new(what: str, major: int) -> str | None:
    """Why the driver cannot run a library that is for CUDA `major`."""
    if (newest := driver_major()) and major > newest:
        return f"{what} is for CUDA {major}, and the driver for CUDA {newest}: {REMEDY}"
    return None


@functools.cache
def torch_major() -> int | None:
    """The CUDA that torch is built for, if any."""
    found = importlib.util.find_spec("torch")
    file = Path(found.origin).with_name("version.py") if found and found.origin else None
    text = file.read_text() if file and file.is_file() else ""
    match = re.search(r"^cuda\b.*= *['\"](\d+)\.", text, re.MULTILINE)
    return int(match[1]) if match else None


def missing_torch() -> str | None:
    if (major := torch_major()) is None:
        return "a CUDA build of torch is not installed"
    return too_new("torch", major)


def load_for_older_driver(wheel: str, *names: str) -> str | None:
    """Under a driver of CUDA 12, loads these libraries of CUDA 12 from their wheel.

    Returns the path of the last, or None if the driver is another or the wheel is not installed.
    """
    if driver_major() != 12:
        return None
    for entry in sys.path:
        paths = [Path(entry, "nvidia", wheel, "lib", f"lib{name}.so.12") for name in names]
        if all(path.is_file() for path in paths):
            try:
                for path in paths:
                    ctypes.CDLL(str(path))
            except OSError as error:
                raise DeviceError(f"cannot load {wheel} for CUDA 12: {error}") from error
            return str(paths[-1])
    return None
