"""`kernelpick config`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from .. import _native
from ._output import echo

app = typer.Typer()


@app.command()
def config(
    cflags: Annotated[bool, typer.Option("--cflags", help="The compiler's flags.")] = False,
    libs: Annotated[bool, typer.Option("--libs", help="The linker's flags.")] = False,
    cmake_dir: Annotated[
        bool, typer.Option("--cmake-dir", help="The folder for CMake's kernelpick_DIR.")
    ] = False,
    pkg_config_dir: Annotated[
        bool, typer.Option("--pkg-config-dir", help="The folder for PKG_CONFIG_PATH.")
    ] = False,
    library: Annotated[bool, typer.Option("--library", help="The shared library's path.")] = False,
) -> None:
    """Say how to build a C or C++ program against this installation."""
    if (cflags or libs) + cmake_dir + pkg_config_dir + library != 1:
        raise typer.BadParameter(
            "give --cflags, --libs or both, or one of --cmake-dir, --pkg-config-dir and --library"
        )
    # An editable install keeps what was built apart from the Python files.
    package = Path(_native.__file__).parent
    lib = package / "lib"
    if cmake_dir:
        echo(lib / "cmake/kernelpick")
    elif pkg_config_dir:
        echo(lib / "pkgconfig")
    elif library:
        echo(lib / "libkernelpick.so")
    else:
        compiling = [f"-I{package / 'include'}"] if cflags else []
        linking = [f"-L{lib}", f"-Wl,-rpath,{lib}", "-lkernelpick"] if libs else []
        echo(shlex.join(compiling + linking))
