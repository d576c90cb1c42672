"""Tests the CUDA kernels on this machine's GPU, and times them beside cuBLAS and cuDNN.

It runs from a checkout, with no network and nothing installed but NumPy, CuPy, pytest, torch and
the tools that build the native module.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_MODULE = "_native" + sysconfig.get_config_var("EXT_SUFFIX")


def current_module(root: Path, sources: list[Path]) -> Path | None:
    """A native module in the checkout that is for this Python, and newer than its sources."""
    changed = max(source.stat().st_mtime for source in sources)
    modules = (*root.glob(f"src/kernelpick/{_MODULE}"), *root.glob(f"build/*/{_MODULE}"))
    return next((module for module in modules if module.stat().st_mtime >= changed), None)


def build_module() -> Path:
    """No CPU kernel runs here, so the baseline instruction set is enough."""
    print("Building the native module.", file=sys.stderr, flush=True)
    folder = ROOT / "build" / f"gpu-check-{sys.implementation.cache_tag}"
    settings = {
        "SKBUILD_BUILD_DIR": str(folder),
        "SKBUILD_CMAKE_DEFINE": "KP_INSTRUCTION_SETS=baseline",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", *offline, "-w", folder, ROOT]
    if subprocess.run(command, env=os.environ | settings).returncode:
        raise SystemExit(
            "cannot build the native module: it needs a C++17 compiler with OpenMP, pip, CMake, "
            "nanobind and scikit-build-core"
        )
    module = folder / _MODULE
    module.touch()  # A source may be newer and yet have needed no linking.
    return module


def use_checkout() -> None:
    """Imports the whole package from the checkout, with a native module that is up to date."""
    sys.path += [str(ROOT / "benchmarks"), str(ROOT / "scripts")]
    from native_sources import native_sources

    module = current_module(ROOT, native_sources()) or build_module()
    package = ROOT / "src" / "kernelpick"
    # ROOT serves a copy of the checkout that has lost the links in the package's folder.
    folders = [str(module.parent), str(package), str(ROOT)]
    spec = importlib.util.spec_from_file_location(
        "kernelpick", package / "__init__.py", submodule_search_locations=folders
    )
    sys.modules["kernelpick"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["kernelpick"])


def positive(text: str) -> float:
    if not (seconds := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"it must be a positive number of seconds, not {text}")
    return seconds


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=Path("gpu-check"), help="for all output, and to resume from")
    add("--output", type=Path, default=Path("gpu-timings.csv"), help="for a copy of the timings")
    add("--seconds", type=positive, default=480, help="the time for all of it")
    add("--patience", type=positive, default=90, help="the seconds after which a step has hung")
    add("--only", choices=("tests", "benchmarks"))
    return parser


def main() -> int:
    options, start = parser().parse_args(), time.monotonic()
    use_checkout()
    from gpu_run import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It still ends with its summary.
    return run(options, start)


if __name__ == "__main__":
    sys.exit(main())
