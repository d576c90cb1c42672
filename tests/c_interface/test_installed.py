"""Programs build against the installed header and library, which keep to version 1 of the ABI."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from c_interface import abi
from c_interface.calls import LIBRARY, PACKAGE, lib
from native_sources import ROOT
from typer.testing import CliRunner

import kernelpick as kp
from kernelpick.cli import command

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
MANUAL = (ROOT / "docs/c.md").read_text()


def run(*arguments, **settings):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | settings
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def config(*options):
    result = CliRunner().invoke(command(), ["config", *options])
    return result.stdout.strip() if result.exit_code == 0 else None


def built(source, *flags, compiler=("cc", "-std=c99")):
    program = source.with_suffix("")
    flags = flags or shlex.split(config("--cflags", "--libs"))
    run(*compiler, *STRICT, source, *flags, "-pthread", "-o", program)
    return program


def first_block(language):
    return re.search(f"```{language}\n(.*?)```", MANUAL, re.S)[1]


@pytest.fixture
def example(tmp_path):
    (tmp_path / "example.c").write_text(first_block("c"))
    return tmp_path / "example.c"


@pytest.fixture
def moved(tmp_path):
    """A copy of the installation, somewhere else."""
    for folder in ("include", "lib"):
        shutil.copytree(PACKAGE / folder, tmp_path / "kernelpick" / folder)
    return tmp_path / "kernelpick"


def assert_runs(program, prefix):
    assert re.fullmatch(r"cpu\.\S+ \(model, [\d.]+ ms\) on \S+\ny\[0\] = 256\n", run(program))
    loaded = re.search(r"libkernelpick.so => (\S+)", run("ldd", program))[1]
    assert Path(loaded).samefile(prefix / "lib/libkernelpick.so")


def test_the_manuals_example_builds_with_the_commands_flags(example):
    assert_runs(built(example), PACKAGE)


def test_the_manuals_example_builds_with_pkg_config(example, moved):
    if not (os.environ.get("CI") or shutil.which("pkg-config")):
        pytest.skip("needs pkg-config")
    asked = "pkg-config", "--cflags", "--libs", f"kernelpick = {kp.__version__}"
    flags = run(*asked, PKG_CONFIG_PATH=moved / "lib/pkgconfig")
    assert_runs(built(example, *shlex.split(flags)), moved)


def test_the_manuals_example_builds_with_its_cmake_file(example, moved, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(first_block("cmake"))
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={moved}")
    run("cmake", "--build", tmp_path / "build")
    assert_runs(tmp_path / "build/example", moved)


def test_the_command_gives_paths():
    assert Path(config("--cmake-dir"), "kernelpickConfig.cmake").is_file()
    assert Path(config("--pkg-config-dir"), "kernelpick.pc").is_file()
    assert config("--library") == str(LIBRARY)
    assert config() is config("--libs", "--library") is None


def test_a_plain_build_asks_for_nothing_of_pythons_but_an_interpreter(tmp_path):
    python = f"-DPython_EXECUTABLE={sys.executable}"
    run("cmake", "-S", ROOT, "-B", tmp_path, "-G", "Unix Makefiles", python)
    assert not re.search(
        "nanobind|OpenMP|Python_INCLUDE_DIR:\\w+=.", (tmp_path / "CMakeCache.txt").read_text()
    )
    assert "-O3" in (tmp_path / "CMakeFiles/kernelpick_baseline.dir/flags.make").read_text()
    installed = (tmp_path / "cmake_install.cmake").read_text()
    assert re.search(r'PREFIX}/include" TYPE FILE FILES "\S*/kernelpick.h"', installed)
    assert re.search(
        r'PREFIX}/lib[^"]*" TYPE SHARED_LIBRARY FILES "\S*/libkernelpick.so"', installed
    )


def test_threads_forks_and_a_callers_pool(tmp_path):
    source = Path(shutil.copy(Path(__file__).with_name("threads.c"), tmp_path))
    assert run(built(source)) == "same\n"


def test_only_the_headers_functions_are_exported():
    header = (PACKAGE / "include/kernelpick.h").read_text()
    declared = set(re.findall(r"^\w[\w *]* (kp_\w+)\(", header, re.M))
    listed = re.findall(r" [^A] (\S+)$", run("nm", "-D", "--defined-only", LIBRARY), re.M)
    assert {symbol.partition("@")[0] for symbol in listed} == declared
    assert {f"{name}@@KERNELPICK_1" for name in abi.FUNCTIONS} <= set(listed)
    dynamic = run("readelf", "-d", LIBRARY)
    assert re.search(r"SONAME.*\[libkernelpick.so\]", dynamic)
    assert not re.search("NEEDED.*(python|omp)", dynamic)
    assert lib.kp_version().decode() == kp.__version__


@pytest.mark.parametrize("compiler", [("cc", "-std=c99"), ("c++", "-std=c++11", "-xc++")])
def test_the_header_keeps_version_1(compiler, tmp_path):
    """Its functions, constants, offsets and defaults are those in abi.py."""
    constants = {
        "": (abi.STATUSES, abi.DTYPES, abi.LAYOUTS, abi.ACTIVATIONS),
        "SOURCE_": (abi.SOURCES,),
    }
    facts = [f"KP_UNSET == {abi.UNSET}", f"sizeof(kp_tensor) == {ctypes.sizeof(abi.Tensor)}"]
    for prefix, groups in constants.items():
        for value, name in (each for group in groups for each in enumerate(group)):
            facts.append(f"KP_{prefix}{(name or 'no_activation').upper()} == {value}")
    lines = ["#include <assert.h>", "#include <string.h>", "#include <kernelpick.h>"]
    for name, (result, *arguments) in abi.FUNCTIONS.items():
        lines.append(f"{result} (*to_{name})({', '.join(arguments) or 'void'}) = {name};")
    for name, struct in abi.STRUCTS.items():
        lines.append(f"kp_{name} {name} = KP_{name.upper()}_INIT;")
        facts.append(f"{name}.size == sizeof {name}")
        for field, kind in struct._fields_[1:]:
            start, size = getattr(struct, field).offset, ctypes.sizeof(kind)
            default = "".join(f"\\x{byte:x}" for byte in bytes(struct())[start : start + size])
            facts.append(f"offsetof(kp_{name}, {field}) == {start}")
            facts.append(f"sizeof {name}.{field} == {size}")
            facts.append(f'!memcmp(&{name}.{field}, "{default}", {size})')
    lines += ["int main(void) {", *(f"assert({fact});" for fact in facts), "}"]
    (tmp_path / "abi.c").write_text("\n".join(lines) + "\n")
    run(built(tmp_path / "abi.c", compiler=compiler))
